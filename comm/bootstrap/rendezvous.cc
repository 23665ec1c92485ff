#include "comm/bootstrap/rendezvous.h"

#include <algorithm>
#include <deque>
#include <thread>

#include "comm/bootstrap/frames.h"
#include "comm/bootstrap/hello.h"
#include "comm/bootstrap/rendezvous_address.h"
#include "comm/core/health.h"
#include "comm/core/numbers.h"
#include "comm/core/text.h"
#include "comm/core/wire.h"

namespace fusecomm {
namespace {

using std::chrono::milliseconds;

// After a failure, rank 0 stays this long to tell the ranks that are still on their way.
constexpr milliseconds kLinger(700);
// The others wait this much longer than rank 0, whose verdict names the rank at fault.
constexpr milliseconds kVerdictTime(1500);

absl::Status Gone(int rank) {
  return PeerLost("start-up: ", DescribeDeparture(rank, Departure::kVanished));
}

uint64_t AllocationHash(const RankInfo& rank_info) {
  return rank_info.allocation.empty() ? 0 : MixHash(0, rank_info.allocation);
}

class Hub final : public Bootstrap {
 public:
  Hub(const RankInfo& rank_info, SocketAddress address)
      : Bootstrap(0, rank_info.size),
        job_hash_(MixHash(0, rank_info.job)),
        allocation_hash_(AllocationHash(rank_info)),
        secret_(rank_info.secret),
        address_(std::move(address)),
        members_(rank_info.size) {}

 private:
  using Entry = std::optional<std::string>;
  struct Stranger {
    FramedSocket socket;
    std::string challenge;
  };

  absl::StatusOr<std::vector<std::string>> AllGather(std::string_view own, Time deadline) override {
    deadline_ = std::min(deadline_, deadline);
    if (joined_ < size()) {
      absl::StatusOr<Descriptor> listener = Listen(address_);
      if (!listener.ok()) {
        return Error(listener.status().code(), listener.status().message(),
                     "; is another process rank 0 too? Set FUSECOMM_RENDEZVOUS to a free port");
      }
      listener_ = *std::move(listener);
    }
    entries_.assign(size(), std::nullopt);
    entries_[0] = own;
    while (failure_.ok() && !std::ranges::all_of(entries_, &Entry::has_value)) {
      if (!Serve(deadline_)) failure_ = Timeout();
    }
    if (!failure_.ok()) {
      SpreadFailure();
      return failure_;
    }
    listener_ = {};
    strangers_.clear();
    std::vector<std::string> all;
    for (Entry& entry : entries_) all.push_back(*std::move(entry));
    const std::string table = EncodeTable(all);
    // A member that cannot be reached shows up in the next round, or as a dead peer.
    for (int rank = 1; rank < size(); ++rank) members_[rank].Send(table, deadline_).IgnoreError();
    return all;
  }

  // Handles whatever arrives next. Returns false if nothing does before `deadline`.
  bool Serve(Time deadline) {
    std::vector<pollfd> watched;
    watched.reserve(members_.size() + strangers_.size() + 1);
    for (const FramedSocket& member : members_) watched.push_back({member.fd(), POLLIN});
    for (const Stranger& stranger : strangers_) watched.push_back({stranger.socket.fd(), POLLIN});
    watched.push_back({listener_.get(), POLLIN});
    if (Now() >= deadline || !PollUntil(watched, deadline)) return false;
    for (int rank = 1; rank < size(); ++rank) {
      if (watched[rank].revents != 0) ReadEntry(rank);
    }
    for (size_t i = 0; i < strangers_.size(); ++i) {
      if (watched[size() + i].revents != 0) ReadHello(strangers_[i]);
    }
    std::erase_if(strangers_, [](const Stranger& stranger) { return !stranger.socket.valid(); });
    if (watched.back().revents != 0) AcceptOne();
    return true;
  }

  void AcceptOne() {
    absl::StatusOr<Descriptor> accepted = Accept(listener_);
    if (!accepted.ok()) {
      failure_.Update(WithContext("rank 0", accepted.status()));
      listener_ = {};
    } else if (accepted->valid()) {
      const Stranger& stranger =
          strangers_.emplace_back(FramedSocket(*std::move(accepted)), NewChallenge());
      stranger.socket.Send(stranger.challenge, Now()).IgnoreError();
      if (strangers_.size() > kMaxStrangers + size() - joined_) strangers_.pop_front();
    }
  }

  void ReadHello(Stranger& stranger) {
    const absl::StatusOr<std::optional<std::string>> frame =
        stranger.socket.TryReceive(kMaxHelloBytes);
    if (frame.ok() && !frame->has_value()) return;
    FramedSocket socket = std::exchange(stranger.socket, {});
    const std::optional<Hello> hello =
        frame.ok() ? Hello::Decode(**frame, secret_, stranger.challenge) : std::nullopt;
    if (!hello) return;
    if (!hello->knows_secret) {
      ++refused_;
      return Refuse(socket, Mismatch("the rendezvous ", address_.text,
                                     " has refused this rank: it is another job's, or "
                                     "FUSECOMM_SECRET differs from rank 0's"));
    }
    if (hello->version == kProtocolVersion && hello->job_hash != job_hash_) {
      return Refuse(socket, Mismatch("another job is using the rendezvous ", address_.text));
    }
    if (hello->allocation_hash != 0 && allocation_hash_ != 0 &&
        hello->allocation_hash != allocation_hash_) {
      return Refuse(
          socket,
          Mismatch(
              "another job is using the rendezvous ", address_.text,
              "; if two of a scheduler's jobs are meant to join, give both one FUSECOMM_SECRET"));
    }
    failure_.Update(CheckPeer(hello->rank, hello->version, hello->size));
    if (failure_.ok() &&
        (hello->rank == 0 || hello->rank >= hello->size || members_[hello->rank].valid())) {
      failure_ = Mismatch("two processes claim to be rank ", hello->rank);
    }
    ++joined_;
    if (!failure_.ok()) return Refuse(socket, failure_);
    // Whoever would give up first sets the deadline, so that it is not blamed for leaving.
    deadline_ = std::min(deadline_,
                         Now() + FromSeconds(static_cast<double>(hello->milliseconds_left) / 1000));
    members_[hello->rank] = std::move(socket);
    ReadEntry(static_cast<int>(hello->rank));
  }

  void ReadEntry(int rank) {
    absl::StatusOr<std::optional<std::string>> entry = members_[rank].TryReceive(kMaxEntryBytes);
    if (!entry.ok()) {
      failure_.Update(Gone(rank));
      members_[rank] = {};
    } else if (entry->has_value()) {
      entries_[rank] = *std::move(entry);
    }
  }

  absl::Status Timeout() const {
    std::vector<int> missing;
    for (int rank = 1; rank < size(); ++rank) {
      if (!entries_[rank]) missing.push_back(rank);
    }
    return TimedOut(
        "start-up timed out at ", address_.text, ": ", NameRanks(missing),
        missing.size() == 1 ? " has" : " have", " not arrived",
        refused_ == 0 ? ""
                      : absl::StrCat(" (", refused_, " were refused for another FUSECOMM_SECRET)"));
  }

  static void Refuse(const FramedSocket& socket, const absl::Status& reason) {
    socket.Send(WireWriter().Status(reason).bytes(), Now()).IgnoreError();
  }

  void SpreadFailure() {
    for (FramedSocket& member : members_) {
      if (member.valid()) Refuse(std::exchange(member, {}), failure_);
    }
    const Time until = std::min(deadline_, Now() + kLinger);
    while (joined_ < size() && listener_.valid() && Serve(until)) {
    }
  }

  const uint64_t job_hash_;
  const uint64_t allocation_hash_;
  const std::string secret_;
  const SocketAddress address_;
  Descriptor listener_;
  std::deque<Stranger> strangers_;
  std::vector<FramedSocket> members_;
  std::vector<Entry> entries_;
  int joined_ = 1;
  int refused_ = 0;
  Time deadline_ = Time::max();
  absl::Status failure_;
};

class Spoke final : public Bootstrap {
 public:
  Spoke(const RankInfo& rank_info, std::vector<SocketAddress> addresses)
      : Bootstrap(rank_info.rank, rank_info.size),
        job_hash_(MixHash(0, rank_info.job)),
        allocation_hash_(AllocationHash(rank_info)),
        secret_(rank_info.secret),
        addresses_(std::move(addresses)) {}

 private:
  absl::StatusOr<std::vector<std::string>> AllGather(std::string_view own, Time deadline) override {
    if (!hub_.valid()) FUSECOMM_RETURN_IF_ERROR(Join(deadline));
    hub_.Send(own, deadline).IgnoreError();  // A hub that has closed may have said why.
    const absl::StatusOr<std::string> table =
        hub_.Receive(size() * kMaxEntryBytes, deadline + kVerdictTime);
    return table.ok() ? DecodeTable(*table, size()) : Explain(table.status());
  }

  absl::Status Explain(const absl::Status& failure) const {
    return absl::IsUnavailable(failure)
               ? Gone(0)
               : WithContext(absl::StrCat("start-up: rank 0 at ", addresses_[0].text), failure);
  }

  // Rank 0 may start later than we do.
  absl::Status Join(Time deadline) {
    constexpr std::chrono::seconds kLongestAttempt(5);
    constexpr milliseconds kLongestPause(50);
    Duration pause = milliseconds(1);
    for (size_t attempt = 0; !hub_.valid(); ++attempt) {
      absl::StatusOr<Descriptor> socket = Connect(addresses_[attempt % addresses_.size()],
                                                  std::min(deadline, Now() + kLongestAttempt));
      if (socket.ok()) {
        hub_ = FramedSocket(*std::move(socket));
      } else if (absl::IsResourceExhausted(socket.status())) {
        return socket.status();
      } else if (Now() >= deadline) {
        return TimedOut("start-up timed out: rank 0 has not arrived (", socket.status().message(),
                        ")");
      } else {
        std::this_thread::sleep_for(pause);
        pause = std::min<Duration>(pause * 5 / 4, kLongestPause);
      }
    }
    const absl::StatusOr<std::string> challenge = hub_.Receive(kMaxHelloBytes, deadline);
    if (!challenge.ok()) return Explain(challenge.status());
    const auto left = std::chrono::ceil<milliseconds>(std::max(deadline - Now(), Duration::zero()));
    const Hello hello{.rank = static_cast<uint64_t>(rank()),
                      .size = static_cast<uint64_t>(size()),
                      .job_hash = job_hash_,
                      .milliseconds_left = static_cast<uint64_t>(left.count()),
                      .allocation_hash = allocation_hash_};
    hub_.Send(hello.Encode(secret_, *challenge), deadline).IgnoreError();  // Receiving reports it.
    return absl::OkStatus();
  }

  const uint64_t job_hash_;
  const uint64_t allocation_hash_;
  const std::string secret_;
  const std::vector<SocketAddress> addresses_;
  FramedSocket hub_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Bootstrap>> MakeRendezvous(const RankInfo& rank_info) {
  FUSECOMM_RETURN_IF_ERROR(Validate(rank_info));
  if (rank_info.size == 1) return std::make_unique<Hub>(rank_info, SocketAddress());
  FUSECOMM_ASSIGN_OR_RETURN(RendezvousAddress address, RendezvousAddressOf(rank_info));
  if (rank_info.rank == 0) return std::make_unique<Hub>(rank_info, std::move(address.listen));
  return std::make_unique<Spoke>(rank_info, std::move(address.connect));
}

}  // namespace fusecomm
