#include "tests/fuzz/network.h"

#include "comm/backend/hierarchical/control_messages.h"
#include "comm/bootstrap/hello.h"
#include "comm/membership/job_ids.h"
#include "comm/membership/roster.h"
#include "comm/membership/witness_link.h"
#include "comm/queue/tag_matcher.h"
#include "comm/transport/tcp/address.h"
#include "comm/transport/tcp/receiver.h"

namespace fusecomm {
namespace {

// The receiving half of the TCP transport, on given bytes. What it sends is dropped.
class Replay final : public Transport {
 public:
  explicit Replay(std::string_view bytes) : rest_(bytes) {}

  bool Progress() override {
    const auto source = [this](std::span<std::byte> target) -> absl::StatusOr<size_t> {
      const size_t bytes =
          rest_.copy(reinterpret_cast<char*>(target.data()), std::min<size_t>(target.size(), 70));
      rest_.remove_prefix(bytes);
      return bytes;
    };
    return is_sound_ && receiver_
                            .Read(source,
                                  [this](std::vector<std::byte> message) {
                                    control_.push_back(std::move(message));
                                  })
                            .value_or(false);
  }
  void Recv(int /*peer*/, Channel channel, std::byte* data, size_t bytes,
            Outstanding& outstanding) override {
    is_sound_ &= receiver_.Post(channel, {data, bytes}, outstanding).ok();
  }
  std::optional<ControlMessage> NextControlMessage() override {
    if (taken_ == control_.size()) return std::nullopt;
    return ControlMessage{1, control_[taken_++]};
  }

  const char* name() const override { return "replay"; }
  void Connect(int) override {}
  bool IsUsed(int) const override { return true; }
  std::optional<Time> LostAt(int) const override { return std::nullopt; }
  std::string FaultOf(int) const override { return ""; }
  absl::Status CheckOwnResources() const override { return absl::OkStatus(); }
  void Send(int, Channel, const std::byte*, size_t, Outstanding&) override {}
  void SendJoined(int, Channel, std::span<const std::byte>, std::span<const std::byte>,
                  Outstanding*) override {}
  void Flush(int, Outstanding&) override {}
  bool CollectiveNeeds(int) const override { return false; }
  uint64_t sent_bytes() const override { return 0; }
  absl::StatusOr<Time> PrepareToSleep(std::vector<pollfd>&) override { return Time(); }
  void Close() override {}
  bool closed() const override { return false; }

 private:
  std::string_view rest_;
  tcp::Receiver receiver_;
  bool is_sound_ = true;
  std::vector<std::vector<std::byte>> control_;
  size_t taken_ = 0;
};

// The tag matcher asks a channel only for its link.
struct OneLink final : ControlChannel {
  explicit OneLink(Link& its_link) : link(its_link) {}
  Link& LinkTo(int) override { return link; }

  bool Progress(bool) override { return false; }
  void NoteFinished(uint64_t) override {}
  void Notify() override {}
  void Awaken() override {}

  Link& link;
};

}  // namespace

void FuzzAcceptor(std::string_view bytes) {
  static const SocketAddress kAddress = LocalAddress(absl::StrCat("fusecomm-fuzz-", getpid()));
  static Acceptor acceptor(
      Listen(kAddress).value(), [key = Key::Random()](std::string_view) { return key; }, "", 0);
  const Descriptor stranger = Connect(kAddress, Time::max()).value();
  SendAll(stranger, bytes, Now()).IgnoreError();
  Require(acceptor.Advance().empty());
}

void FuzzFrames(std::string_view bytes) {
  constexpr size_t kLimit = 256;
  std::string buffer(bytes);
  for (auto next = TakeFrame(buffer, kLimit); next.ok() && next->has_value();
       next = TakeFrame(buffer, kLimit)) {
    const std::string& frame = **next;
    Require(frame.size() <= kLimit);
    CheckSameJob(frame, Hello::Decode(frame).job_ids).IgnoreError();
    DecodeTable(frame, 3).IgnoreError();
    if (const std::optional<tcp::Hello> hello = tcp::Hello::Decode(frame))
      Require(hello->Encode() == frame);
    if (const std::optional<Enlistment> enlistment = Enlistment::Decode(frame))
      Require(enlistment->Encode().size() == frame.size());
    Require(!tcp::HostsToTry(tcp::Address::Decode(frame), {}, {}).empty());
    const Roster roster = Roster::Decode(frame);
    HasQuorum(roster.members, {}, roster.history);
    const std::map<int, Presence> present = {{0, Presence::Decode(frame)}, {1, Presence()}};
    Require(Roster::Of(present, Numbering::Fresh(2)).members.size() <= 2);
  }
}

void FuzzConnection(std::string_view bytes) {
  constexpr size_t kLongBytes = 40'000;
  constexpr uint64_t kTag = 7;
  Health health;
  Replay transport(bytes);
  TagMatcher matcher(0, health);
  hierarchical::ControlMessages control(transport, 2, matcher, health);
  OneLink channel(control);
  matcher.Connect(&channel);
  std::vector<std::byte> longer(kLongBytes);
  std::vector<std::byte> shorter(16);
  std::vector<std::byte> of_collective(32);
  std::array<Operation::Transfer, 3> transfers = {
      {{Message::Send(longer.data(), longer.size(), 1, kTag)},
       {Message::Recv(longer.data(), longer.size(), 1, kTag)},
       {Message::Recv(shorter.data(), shorter.size(), kAnySource, 0)}}};
  const CallOptions options;
  Operation batch;
  batch.options = &options;
  batch.transfers = transfers;
  matcher.Post(batch);
  Outstanding outstanding;
  for (int turn = 0; transport.Progress() && health.ok(); ++turn) {
    control.Progress();
    if (turn == 3)
      transport.Recv(1, kSignatureChannel, of_collective.data(), of_collective.size(), outstanding);
  }
  Require(outstanding.count <= 1 && batch.unfinished_transfers <= transfers.size());
}

}  // namespace fusecomm
