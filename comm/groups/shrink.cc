#include "comm/groups/shrink.h"

#include <algorithm>

#include "comm/core/wire.h"
#include "comm/membership/survivors.h"

namespace fusecomm {
namespace {

// A joiner has nothing else to do, and the whole job waits for it.
constexpr std::chrono::seconds kJoinersTime(10);

// The sponsor passes on what its joiner says, and sends it every table.
class SurvivorsBootstrap final : public Bootstrap {
 public:
  SurvivorsBootstrap(Survivors& survivors, int rank, int size, Admission admission,
                     Duration patience, FramedSocket* joiner, int joiners_rank)
      : Bootstrap(rank, size, std::move(admission)),
        survivors_(survivors),
        patience_(patience),
        joiner_(joiner),
        joiners_rank_(joiners_rank) {}

  absl::StatusOr<std::string> HearJoiner() {
    absl::StatusOr<std::optional<std::string>> frame;
    Deadline deadline(kJoinersTime);
    FUSECOMM_RETURN_IF_ERROR(survivors_.Await(
        [&] {
          frame = joiner_->TryReceive(kMaxEntryBytes);
          return !frame.ok() || frame->has_value();
        },
        deadline));
    if (!frame.ok()) return frame.status();
    return frame->value_or("");
  }

 private:
  absl::StatusOr<std::vector<std::string>> AllGather(std::string_view own,
                                                     Deadline& /*deadline*/) override {
    ++exchanges_;
    FUSECOMM_RETURN_IF_ERROR(survivors_.Say(Topic(rank()), own));
    if (joiner_ != nullptr) {
      FUSECOMM_ASSIGN_OR_RETURN(const std::string theirs, HearJoiner());
      FUSECOMM_RETURN_IF_ERROR(survivors_.Say(Topic(joiners_rank_), theirs));
    }
    std::vector<std::string> all(size());
    Deadline deadline(patience_ + kJoinersTime);
    for (int member = 0; member < size(); ++member) {
      FUSECOMM_ASSIGN_OR_RETURN(all[member], survivors_.Hear(Topic(member), deadline));
    }
    if (Deadline to_send(kJoinersTime); joiner_ != nullptr)
      FUSECOMM_RETURN_IF_ERROR(joiner_->Send(EncodeTable(all), to_send));
    return all;
  }

  std::string Topic(int member) const { return absl::StrCat(exchanges_, "/", member); }

  Survivors& survivors_;
  const Duration patience_;
  FramedSocket* const joiner_;
  const int joiners_rank_;
  int exchanges_ = 0;
};

absl::StatusOr<std::shared_ptr<Communicator>> TryRound(Communicator& old, const Regrouping& how,
                                                       Survivors& survivors, const Roster& roster,
                                                       FramedSocket* joiner) {
  const std::vector<int>& originals = roster.numbering.originals;
  const auto rank = static_cast<int>(
      std::ranges::find(originals, old.numbering.originals[old.rank()]) - originals.begin());
  const auto size = static_cast<int>(originals.size());
  const Admission& admission = old.backends().admission();
  if (joiner != nullptr) {
    WireWriter welcome;
    welcome.Status(absl::OkStatus())
        .Number(roster.joiner)
        .Text(roster.numbering.Encode())
        .Number(roster.agreements);
    FUSECOMM_RETURN_IF_ERROR(joiner->TrySend(welcome.Text(admission.job_key.bytes()).bytes()));
  }
  SurvivorsBootstrap bootstrap(survivors, rank, size, admission, how.patience, joiner,
                               roster.joiner);
  FUSECOMM_ASSIGN_OR_RETURN(std::shared_ptr<Communicator> comm,
                            Communicator::Create(old.runtime(), bootstrap, how.settings));
  if (joiner != nullptr) FUSECOMM_RETURN_IF_ERROR(bootstrap.HearJoiner().status());
  if (Deadline deadline(how.patience + kJoinersTime); !survivors.Confirm(deadline)) {
    // Others may have gone on with it. They must not take its end here for a death without a vote.
    const auto channel = comm->backends().TakeOutOfBandChannel();
    const absl::Status recorded =
        channel.ok() ? (*channel)->RecordVote(kVotesElsewhere) : channel.status();
    return recorded.ok() ? PeerLost("shrink: another rank has begun again")
                         : SystemFailure("shrink: ", recorded.message());
  }
  comm->agreements = roster.agreements;
  comm->numbering = roster.numbering;
  return comm;
}

bool IsLossOfARank(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status) || absl::IsAborted(status);
}

}  // namespace

absl::StatusOr<std::shared_ptr<Communicator>> Regroup(Communicator& old, const Regrouping& how,
                                                      bool is_growing, Joiner joiner) {
  FUSECOMM_ASSIGN_OR_RETURN(std::unique_ptr<OutOfBandChannel> channel,
                            old.backends().TakeOutOfBandChannel());
  const std::vector<std::shared_ptr<Communicator>> dependents = old.dependents();
  for (const auto& group : dependents) group->Close().IgnoreError();
  old.Close().IgnoreError();
  Survivors survivors(*channel, old.rank(), old.numbering, how.excluded);
  // A round fails through the loss of a rank or a joiner, or follows one that did.
  for (int rounds_left = 2 * old.size() + 2;; --rounds_left) {
    FUSECOMM_ASSIGN_OR_RETURN(
        const Roster roster,
        survivors.Meet({old.agreements, is_growing, joiner.socket.valid(), joiner.replaces},
                       how.patience));
    const bool is_sponsor = roster.sponsor == old.rank();
    absl::StatusOr<std::shared_ptr<Communicator>> comm =
        TryRound(old, how, survivors, roster, is_sponsor ? &joiner.socket : nullptr);
    if (is_sponsor)
      std::exchange(joiner, {})
          .socket.TrySend(WireWriter().Status(comm.status()).bytes())
          .IgnoreError();
    is_growing = false;
    if (!comm.ok() && rounds_left > 0 && (roster.sponsor >= 0 || IsLossOfARank(comm.status())))
      continue;
    if (!comm.ok()) return comm;
    const Engine::Lock lock(old.runtime()->engine());
    for (const auto& group : dependents) group->backends().NoteReplaced();
    old.backends().NoteReplaced();
    old.monitor().board().Withdraw();
    return comm;
  }
}

absl::StatusOr<std::shared_ptr<Communicator>> Shrink(Communicator& failed, const Regrouping& how) {
  FUSECOMM_RETURN_IF_ERROR(failed.CheckProcess());
  for (const int rank : how.excluded) {
    if (rank < 0 || rank >= failed.size() || rank == failed.rank())
      return Invalid("shrink: ", rank, " is not one of the other ranks, of 0 to ",
                     failed.size() - 1);
  }
  failed.Abort("it is shrinking");
  for (const auto& group : failed.dependents()) group->Abort("it is shrinking");
  return Regroup(failed, how, /*is_growing=*/false, {});
}

// A rank that has finished the all-reduce knows that all have voted yes, and shows that by its
// count when it comes to shrink. If no survivor has, none has acted on it.
absl::StatusOr<Agreement> Agree(Communicator& comm, bool vote, const Regrouping& how) {
  uint8_t all = vote ? 1 : 0;
  const absl::Status status = comm.Run(Call{.collective = Collective::kAllReduce,
                                            .op = Op::kAnd,
                                            .in = &all,
                                            .out = &all,
                                            .count = 1,
                                            .label = "fusecomm: agree"});
  if (status.ok()) {
    comm.agreements += all;
    return Agreement{all != 0};
  }
  if (!IsLossOfARank(status)) return status;
  FUSECOMM_ASSIGN_OR_RETURN(std::shared_ptr<Communicator> shrunk, Shrink(comm, how));
  return Agreement{shrunk->agreements > comm.agreements, shrunk};
}

}  // namespace fusecomm
