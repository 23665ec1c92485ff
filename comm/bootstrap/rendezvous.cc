#include "comm/bootstrap/rendezvous.h"

#include <algorithm>

#include "comm/bootstrap/hello.h"
#include "comm/bootstrap/rendezvous_address.h"
#include "comm/core/health.h"
#include "comm/core/numbers.h"
#include "comm/core/text.h"
#include "comm/core/wire.h"
#include "comm/membership/job_ids.h"
#include "comm/membership/secret.h"
#include "comm/os/interfaces.h"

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

// It makes the job's key, and gives it to each rank that it admits.
class Hub final : public Bootstrap {
 public:
  Hub(RankInfo rank_info, RendezvousAddress address)
      : Bootstrap(0, rank_info.size, {Key::Random()}),
        own_(std::move(rank_info)),
        address_(std::move(address)),
        members_(size()) {}

 private:
  using Entry = std::optional<std::string>;

  absl::StatusOr<std::vector<std::string>> AllGather(std::string_view own,
                                                     Deadline& deadline) override {
    if (joined_ < size()) FUSECOMM_RETURN_IF_ERROR(Listen());
    entries_.assign(size(), std::nullopt);
    entries_[0] = own;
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
    for (int rank = 1; rank < size(); ++rank) members_[rank].Send(table, deadline).IgnoreError();
    return all;
  }

  absl::Status Listen() {
    absl::StatusOr<Descriptor> listener = address_.Listen();
    if (!listener.ok()) {
      return Error(listener.status().code(), listener.status().message(),
                   "; is another process rank 0 too? Set FUSECOMM_RENDEZVOUS to a free port");
    }
    FUSECOMM_ASSIGN_OR_RETURN(acceptor_, AcceptorFor(*std::move(listener), own_.secret, size()));
    return absl::OkStatus();
  }

  // Handles whatever arrives next, if anything does soon.
  void Serve(Deadline& deadline) {
    std::vector<pollfd> watched(members_.size());
    std::ranges::transform(members_, watched.begin(), &FramedSocket::awaited);
    if (acceptor_) acceptor_->AddAwaited(watched);
    deadline.Poll(watched);
    for (int rank = 1; rank < size(); ++rank) {
      if (watched[rank].revents != 0) ReadEntry(rank);
    }
    if (!acceptor_) return;
    for (auto& [socket, hello] : acceptor_->Advance())
      Admit(std::move(socket), Hello::Decode(hello), deadline);
    if (acceptor_->trouble().ok()) return;
    failure_.Update(WithContext("rank 0", acceptor_->trouble()));
    acceptor_.reset();
  }

  void Admit(FramedSocket socket, const Hello& hello, Deadline& deadline) {
    if (hello.version == kProtocolVersion) {
      const std::string taken = "another job is using the rendezvous " + address_.text();
      if (const absl::Status same = CheckSameJob(OwnJobIds(), hello.job_ids); !same.ok())
        return Refuse(socket, WithContext(taken, same));
      if (hello.job_hash != MixHash(0, own_.job)) return Refuse(socket, Mismatch(taken));
    }
    failure_.Update(CheckPeer(hello.rank, hello.version, hello.size, 0, size()));
    if (failure_.ok() &&
        (hello.rank == 0 || hello.rank >= hello.size || members_[hello.rank].valid())) {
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
    const int refused = acceptor_ ? acceptor_->refused() : 0;
    return TimedOut("start-up timed out at ", address_.text(), ": ", NameRanks(missing),
                    missing.size() == 1 ? " has" : " have", " not arrived",
                    refused == 0 ? ""
                                 : absl::StrCat(" (", refused, " came with another key; ",
                                                kHowToShareASecret, ")"));
  }

  static void Refuse(const FramedSocket& socket, const absl::Status& reason) {
    socket.TrySend(WireWriter().Status(reason).bytes()).IgnoreError();
  }

  void SpreadFailure(Deadline& deadline) {
    for (FramedSocket& member : members_) {
      if (member.valid()) Refuse(std::exchange(member, {}), failure_);
    }
    deadline.Shorten(kLinger);
    while (joined_ < size() && acceptor_ && !deadline.passed()) Serve(deadline);
  }

  const RankInfo own_;
  const RendezvousAddress address_;
  std::optional<Acceptor> acceptor_;
  std::vector<FramedSocket> members_;
  std::vector<Entry> entries_;
  int joined_ = 1;
  absl::Status failure_;
};

class Spoke final : public Bootstrap {
 public:
  Spoke(RankInfo rank_info, RendezvousAddress address)
      : Bootstrap(rank_info.rank, rank_info.size),
        own_(std::move(rank_info)),
        address_(std::move(address)) {}

 private:
  absl::StatusOr<std::vector<std::string>> AllGather(std::string_view own,
                                                     Deadline& deadline) override {
    const bool is_new = !hub_.valid();
    if (is_new) FUSECOMM_RETURN_IF_ERROR(Join(deadline));
    hub_.Send(own, deadline).IgnoreError();  // A hub that has closed may have said why.
    if (is_new) {
      FUSECOMM_ASSIGN_OR_RETURN(const std::vector<std::string> key, HearHub(1, deadline));
      FUSECOMM_RETURN_IF_ERROR(admission_.SetKey(key[0]));
    }
    return HearHub(size(), deadline);
  }

  absl::StatusOr<std::vector<std::string>> HearHub(int entries, Deadline& deadline) {
    absl::StatusOr<std::string> table = hub_.Receive(size() * kMaxEntryBytes, deadline);
    if (Deadline verdict(kVerdictTime); absl::IsDeadlineExceeded(table.status()))
      table = hub_.Receive(size() * kMaxEntryBytes, verdict);
    if (table.ok()) return DecodeTable(*table, entries);
    return absl::IsUnavailable(table.status())
               ? Gone(0)
               : WithContext("start-up: rank 0 at " + address_.text(), table.status());
  }

  absl::StatusOr<FramedSocket> TryToConnect(size_t attempt, Deadline& deadline) {
    constexpr std::chrono::seconds kLongestAttempt(5);
    const absl::StatusOr<std::vector<SocketAddress>> addresses = address_.Resolve();
    if (!addresses.ok()) return PeerLost(addresses.status().message());
    const SocketAddress& address = (*addresses)[attempt % addresses->size()];
    FUSECOMM_ASSIGN_OR_RETURN(Descriptor socket,
                              Connect(address, std::min(deadline.at(), Now() + kLongestAttempt)));
    return ProveSecret(std::move(socket), address, own_.secret, deadline);
  }

  // Rank 0 may start later than we do. Until then its name may not resolve, and a proxy before it
  // may take our connection only to close it.
  absl::Status Join(Deadline& deadline) {
    constexpr milliseconds kLongestPause(50);
    Duration pause = milliseconds(1);
    for (size_t attempt = 0;; ++attempt) {
      absl::StatusOr<FramedSocket> socket = TryToConnect(attempt, deadline);
      if (socket.ok()) {
        hub_ = *std::move(socket);
        break;
      }
      const absl::Status& failure = socket.status();
      if (absl::IsResourceExhausted(failure) || absl::IsFailedPrecondition(failure)) return failure;
      if (deadline.passed())
        return TimedOut("start-up timed out: rank 0 has not arrived at ", address_.text(), " (",
                        failure.message(), ")");
      deadline.Sleep(pause);
      pause = std::min<Duration>(pause * 5 / 4, kLongestPause);
    }
    admission_.own_host = PublicHostOf(OwnAddressOf(hub_.stream().socket()));
    const Hello hello{.rank = static_cast<uint64_t>(rank()),
                      .size = static_cast<uint64_t>(size()),
                      .job_hash = MixHash(0, own_.job),
                      .milliseconds_left = static_cast<uint64_t>(
                          std::chrono::ceil<milliseconds>(deadline.left()).count()),
                      .job_ids = OwnJobIds()};
    hub_.Send(hello.Encode(), deadline).IgnoreError();  // Receiving reports it.
    return absl::OkStatus();
  }

  const RankInfo own_;
  const RendezvousAddress address_;
  FramedSocket hub_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Bootstrap>> MakeRendezvous(RankInfo rank_info) {
  FUSECOMM_RETURN_IF_ERROR(Validate(rank_info));
  if (rank_info.size == 1) return std::make_unique<Hub>(rank_info, RendezvousAddress());
  FUSECOMM_ASSIGN_OR_RETURN(RendezvousAddress address, RendezvousAddress::Of(rank_info));
  if (IsBlank(rank_info.secret) && !address.is_local_socket()) {
    const absl::StatusOr<std::string> secret = SecretOfUser();
    const std::string why = absl::StrCat(
        secret.status().message(), "; a job on several hosts needs that key, or FUSECOMM_SECRET");
    if (secret.ok()) {
      rank_info.secret = *secret;
    } else if (!absl::IsInvalidArgument(secret.status()) && address.IsOnThisHost()) {
      address = address.ForThisHostOnly(why);  // Such a job can do without a home folder.
    } else {
      return Error(secret.status().code(), why);
    }
  }
  if (rank_info.rank == 0) return std::make_unique<Hub>(std::move(rank_info), std::move(address));
  return std::make_unique<Spoke>(std::move(rank_info), std::move(address));
}

}  // namespace fusecomm
