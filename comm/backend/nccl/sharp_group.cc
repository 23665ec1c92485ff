#include "comm/backend/nccl/sharp_group.h"

#include <future>
#include <thread>

#include "absl/strings/match.h"
#include "comm/backend/nccl/registered_memory.h"

namespace fusecomm::nccl {
namespace {

// NCCL keeps the process's last warning, whatever NCCL_DEBUG is. This is
// ncclTransportCollNetCheck's.
bool LastWarningIsRefusal() {
  const absl::StatusOr<const Api*> api = Api::Get();
  return api.ok() && absl::StrContains((*api)->last_error(nullptr), "Cannot initialize CollNet");
}

// In place, in memory like a bucket's.
absl::Status RunHere(Session& session, std::span<const sharp::Probe> probes) {
  const cuda::Gpu::Scope scope(session.gpu());
  FUSECOMM_ASSIGN_OR_RETURN(const std::unique_ptr<Allocation> bucket,
                            AllocateRegistered(session, sharp::kLargestProbeBytes));
  const Api& api = session.api();
  const int floats = TypeOf(DType::kFloat32).value_or(0);
  const int sum = OpOf(Op::kSum, DType::kFloat32).value_or(0);
  std::byte* const whole = bucket->memory.data();
  for (const sharp::Probe& probe : probes) {
    const auto launch = [&](Comm comm, cuda::Stream stream) {
      if (probe.function == sharp::Function::kAllReduce)
        return api.ncclAllReduce(whole, whole, probe.count, floats, sum, comm, stream);
      if (probe.function == sharp::Function::kAllGather)
        return api.ncclAllGather(whole + session.rank() * probe.count, whole, probe.count, kBytes,
                                 comm, stream);
      return api.ncclReduceScatter(whole, whole + session.rank() * probe.count * sizeof(float),
                                   probe.count, floats, sum, comm, stream);
    };
    FUSECOMM_RETURN_IF_ERROR(
        session.Group([&](Session::Note note) { note(launch(session.comm(), session.stream())); },
                      absl::OkStatus));
  }
  const cuda::Driver& driver = session.gpu().driver();
  return driver.Check("run the probe", driver.cuStreamSynchronize(session.stream()));
}

}  // namespace

absl::Status SharpGroup::Start() {
  const bool was_refused_before = LastWarningIsRefusal();
  FUSECOMM_ASSIGN_OR_RETURN(session_, StartSession(group_, options_, /*collnet=*/true));
  if (LastWarningIsRefusal())
    refusal_ = was_refused_before ? sharp::Refusal::kNowOrEarlier : sharp::Refusal::kNow;
  return absl::OkStatus();
}

absl::Status SharpGroup::Run(std::vector<sharp::Probe> probes) {
  std::packaged_task<absl::Status()> task(
      [session = session_, probes = std::move(probes)] { return RunHere(*session, probes); });
  const std::shared_future<absl::Status> result = task.get_future();
  std::thread(std::move(task)).detach();
  const Duration timeout = TimeForSharp(options_);
  const absl::StatusOr<Standing> standing =
      AwaitAllRanks(group_, timeout, [&]() -> absl::StatusOr<bool> {
        const bool has_ended = result.wait_for(Duration()) == std::future_status::ready;
        if (has_ended) FUSECOMM_RETURN_IF_ERROR(result.get());
        FUSECOMM_RETURN_IF_ERROR(session_->IsIdle().status());
        return has_ended;
      });
  if (standing.ok() && standing->all_are_done) return absl::OkStatus();
  session_->Refuse();
  return standing.ok() ? TimedOut("it has not ended in ", ToSeconds(timeout), " s")
                       : standing.status();
}

void SharpGroup::Discard() {
  if (session_ != nullptr) TakeSession()->Close();
}

sharp::GroupInfo SharpGroup::info() const {
  return {session_->api().version_code, group_.size(),        topology_.host_count(),
          topology_.most_on_a_host(),   /*has_started=*/true, refusal_};
}

}  // namespace fusecomm::nccl
