#include "comm/bootstrap/hub.h"

#include <algorithm>

#include "comm/core/health.h"
#include "comm/core/text.h"
#include "comm/core/wire.h"
#include "comm/membership/job_ids.h"
#include "comm/membership/secret.h"
#include "comm/os/interfaces.h"

namespace fusecomm {
namespace {

// After a failure, the hub stays this long to tell the ranks that are still on their way.
constexpr std::chrono::milliseconds kLinger(700);

void Refuse(const FramedSocket& socket, const absl::Status& reason) {
  socket.TrySend(WireWriter().Status(reason).bytes()).IgnoreError();
}

}  // namespace

Hub::Hub(std::optional<Acceptor> acceptor, std::string place, std::string_view job, int size)
    : acceptor_(std::move(acceptor)),
      place_(std::move(place)),
      job_hash_(MixHash(0, job)),
      first_member_(1),
      members_(size) {}

Hub::Hub(Acceptor acceptor, std::string place, std::string_view job)
    : acceptor_(std::move(acceptor)),
      place_(std::move(place)),
      job_hash_(MixHash(0, job)),
      first_member_(0),
      members_(1) {}

absl::StatusOr<std::vector<std::string>> Hub::Round(std::string_view own, Deadline& deadline) {
  entries_.assign(size(), std::nullopt);
  if (first_member_ == 1) entries_[0] = own;
  while (failure_.ok() && !std::ranges::all_of(entries_, &Entry::has_value)) {
    if (deadline.passed()) failure_ = Timeout();
    if (failure_.ok()) Serve(deadline);
  }
  if (!failure_.ok()) {
    SpreadFailure(deadline);
    return failure_;
  }
  acceptor_.reset();
  std::vector<std::string> all;
  for (Entry& entry : entries_) all.push_back(*std::move(entry));
  const std::string table = EncodeTable(all);
  // A member that cannot be reached shows up in the next round, or as a dead peer.
  for (int rank = first_member_; rank < size(); ++rank)
    members_[rank].Send(table, deadline).IgnoreError();
  return all;
}

void Hub::Serve(Deadline& deadline) {
  std::vector<pollfd> watched(members_.size());
  std::ranges::transform(members_, watched.begin(), &FramedSocket::awaited);
  if (acceptor_) acceptor_->AddAwaited(watched);
  deadline.Poll(watched);
  for (int rank = first_member_; rank < size(); ++rank) {
    if (watched[rank].revents != 0) ReadEntry(rank);
  }
  if (!acceptor_) return;
  for (auto& [socket, hello] : acceptor_->Advance())
    Admit(std::move(socket), Hello::Decode(hello), deadline);
  if (acceptor_->trouble().ok()) return;
  failure_.Update(WithContext(first_member_ == 1 ? "rank 0" : place_, acceptor_->trouble()));
  acceptor_.reset();
}

void Hub::Admit(FramedSocket socket, const Hello& hello, Deadline& deadline) {
  if (hello.version == kProtocolVersion) {
    const std::string taken = "another job is using the rendezvous " + place_;
    if (const absl::Status same = CheckSameJob(OwnJobIds(), hello.job_ids); !same.ok())
      return Refuse(socket, WithContext(taken, same));
    if (hello.job_hash != job_hash_) return Refuse(socket, Mismatch(taken));
  }
  if (joined_ == 0 && hello.rank < hello.size && hello.size <= kMaxWorldSize) {
    first_to_arrive_ = static_cast<int>(hello.rank);
    members_.resize(hello.size);
    entries_.resize(hello.size);
  }
  failure_.Update(CheckPeer(hello.rank, hello.version, hello.size, first_to_arrive_, size()));
  if (failure_.ok() && (std::cmp_less(hello.rank, first_member_) || hello.rank >= hello.size ||
                        members_[hello.rank].valid())) {
    failure_ = Mismatch("two processes claim to be rank ", hello.rank);
  }
  ++joined_;
  if (!failure_.ok()) return Refuse(socket, failure_);
  // Whoever would give up first sets the deadline, so that it is not blamed for leaving.
  deadline.Shorten(FromSeconds(static_cast<double>(hello.milliseconds_left) / 1000));
  if (admission_.own_host.empty())
    admission_.own_host = PublicHostOf(OwnAddressOf(socket.stream().socket()));
  socket.TrySend(EncodeTable({admission_.job_key.bytes()})).IgnoreError();
  members_[hello.rank] = std::move(socket);
  ReadEntry(static_cast<int>(hello.rank));
}

void Hub::ReadEntry(int rank) {
  absl::StatusOr<std::optional<std::string>> entry = members_[rank].TryReceive(kMaxEntryBytes);
  if (!entry.ok()) {
    failure_.Update(PeerLost("start-up: ", DescribeDeparture(rank, Departure::kVanished)));
    members_[rank] = {};
  } else if (entry->has_value()) {
    entries_[rank] = *std::move(entry);
  }
}

absl::Status Hub::Timeout() const {
  std::vector<int> missing;
  for (int rank = first_member_; rank < size(); ++rank) {
    if (!entries_[rank]) missing.push_back(rank);
  }
  const int refused = acceptor_ ? acceptor_->refused() : 0;
  return TimedOut("start-up timed out at ", place_, ": ", NameRanks(missing),
                  missing.size() == 1 ? " has" : " have", " not arrived",
                  refused == 0 ? ""
                               : absl::StrCat(" (", refused, " came with another key; ",
                                              kHowToShareASecret, ")"));
}

void Hub::SpreadFailure(Deadline& deadline) {
  for (FramedSocket& member : members_) {
    if (member.valid()) Refuse(std::exchange(member, {}), failure_);
  }
  deadline.Shorten(kLinger);
  while (joined_ < size() && acceptor_ && !deadline.passed()) Serve(deadline);
}

}  // namespace fusecomm
