#include "comm/groups/grow.h"

#include "comm/core/wire.h"

namespace fusecomm {
namespace {

constexpr size_t kMaxTableBytes = 1024 * kMiB;

// A frame starts with the sponsor's status. Returns the rest.
absl::StatusOr<std::string> HearSponsor(FramedSocket& sponsor, Deadline& deadline) {
  FUSECOMM_ASSIGN_OR_RETURN(const std::string frame, sponsor.Receive(kMaxTableBytes, deadline));
  FUSECOMM_RETURN_IF_ERROR(WireReader(frame).Status());
  return frame.substr(WireWriter().Status(absl::OkStatus()).bytes().size());
}

class JoinerBootstrap final : public Bootstrap {
 public:
  JoinerBootstrap(FramedSocket& sponsor, int rank, int size, Admission admission)
      : Bootstrap(rank, size, std::move(admission)), sponsor_(sponsor) {}

 private:
  absl::StatusOr<std::vector<std::string>> AllGather(std::string_view own,
                                                     Deadline& deadline) override {
    sponsor_.Send(own, deadline).IgnoreError();  // A sponsor that has closed may have said why.
    FUSECOMM_ASSIGN_OR_RETURN(const std::string table, sponsor_.Receive(kMaxTableBytes, deadline));
    return DecodeTable(table, size());
  }

  FramedSocket& sponsor_;
};

absl::StatusOr<std::shared_ptr<Communicator>> JoinThrough(FramedSocket& sponsor,
                                                          const std::shared_ptr<Runtime>& runtime,
                                                          const Settings& settings,
                                                          Deadline& deadline) {
  FUSECOMM_ASSIGN_OR_RETURN(const std::string welcome, HearSponsor(sponsor, deadline));
  WireReader reader(welcome);
  const auto rank = static_cast<int>(reader.Number());
  const Numbering numbering = Numbering::Decode(reader.Text());
  const uint64_t agreements = reader.Number();
  Admission admission{.own_host = PublicHostOf(OwnAddressOf(sponsor.stream().socket()))};
  FUSECOMM_RETURN_IF_ERROR(admission.SetKey(reader.Text()));
  JoinerBootstrap bootstrap(sponsor, rank, static_cast<int>(numbering.originals.size()),
                            std::move(admission));
  FUSECOMM_ASSIGN_OR_RETURN(std::shared_ptr<Communicator> comm,
                            Communicator::Create(runtime, bootstrap, settings));
  comm->agreements = agreements;
  comm->numbering = numbering;
  sponsor.Send("", deadline).IgnoreError();
  Deadline for_the_verdict(settings.timeout);
  FUSECOMM_RETURN_IF_ERROR(HearSponsor(sponsor, for_the_verdict).status());
  return comm;
}

}  // namespace

absl::StatusOr<std::shared_ptr<Communicator>> Grow(Communicator& comm, JoinListener* listener,
                                                   const Regrouping& how) {
  FUSECOMM_RETURN_IF_ERROR(comm.CheckProcess());
  const bool has_joiner = listener != nullptr && listener->HasJoiner();
  int32_t sponsor = has_joiner ? comm.rank() : comm.size();
  FUSECOMM_RETURN_IF_ERROR(comm.Run(Call{.collective = Collective::kAllReduce,
                                         .dtype = DType::kInt32,
                                         .op = Op::kMin,
                                         .in = &sponsor,
                                         .out = &sponsor,
                                         .count = 1,
                                         .label = "fusecomm: grow"}));
  if (sponsor == comm.size()) return nullptr;
  return Regroup(comm, how, /*is_growing=*/true,
                 has_joiner && sponsor == comm.rank() ? listener->TakeJoiner() : Joiner());
}

absl::StatusOr<std::shared_ptr<Communicator>> Join(const std::shared_ptr<Runtime>& runtime,
                                                   const JoinTerms& terms,
                                                   const Settings& settings) {
  for (Deadline deadline(settings.timeout);;) {
    FUSECOMM_ASSIGN_OR_RETURN(FramedSocket sponsor, AskToJoin(terms, deadline));
    absl::StatusOr<std::shared_ptr<Communicator>> comm =
        JoinThrough(sponsor, runtime, settings, deadline);
    // After a death in the job, another rank may yet take it in.
    if (!absl::IsUnavailable(comm.status()))
      return comm.ok() ? comm : WithContext("join", comm.status());
  }
}

}  // namespace fusecomm
