#include "comm/device_setup.h"

#include <algorithm>
#include <thread>

#include "comm/control_collectives.h"
#include "comm/core/wire.h"
#include "comm/device.h"

namespace fusecomm {
namespace {

// `gpu` may be negative, for the default.
absl::StatusOr<std::unique_ptr<Device>> OpenLocally(
    const Communicator& comm, int gpu, const std::function<absl::Status()>& meanwhile) {
  FUSECOMM_ASSIGN_OR_RETURN(const cuda::Driver* driver, cuda::Driver::Get());
  FUSECOMM_ASSIGN_OR_RETURN(const nccl::Api* api, nccl::Api::Get());
  // Launchers that show each rank only its own GPU number them all 0.
  FUSECOMM_ASSIGN_OR_RETURN(
      cuda::Gpu* const opened,
      cuda::Gpu::Get(gpu >= 0 ? gpu : comm.settings().local_rank % driver->gpus));
  return std::make_unique<Device>(*api, *opened, comm.rank(), comm.size(),
                                  comm.settings().reproducible, meanwhile);
}

absl::StatusOr<nccl::UniqueId> AgreeOnId(Communicator& comm, const nccl::Api& api) {
  nccl::UniqueId id{};
  FUSECOMM_RETURN_IF_ERROR(
      ShareStatus(comm, comm.rank() == 0 ? api.Check("make a unique id", api.ncclGetUniqueId(&id))
                                         : absl::OkStatus()));
  FUSECOMM_ASSIGN_OR_RETURN(
      const std::string first,
      BroadcastText(comm, WireWriter().Text(api.version).Text({id.data(), id.size()}).bytes(), 0));
  WireReader reader(first);
  const std::string_view version = reader.Text();
  reader.Text().copy(id.data(), id.size());
  FUSECOMM_RETURN_IF_ERROR(ShareStatus(
      comm, version == api.version
                ? absl::OkStatus()
                : Mismatch("its NCCL is ", api.version, ", but rank 0's is ", version)));
  return id;
}

// The ranks compare their states while NCCL works, since one that fails or dies leaves the others
// waiting.
absl::Status Join(Communicator& comm, nccl::Session& session, const nccl::UniqueId& id,
                  bool collnet) {
  const sharp::ProfilerOffer offer;
  const nccl::Session::Entry entry(session);
  const Time deadline = Now() + comm.settings().timeout;
  absl::Status status = session.Join(id, collnet);
  for (int32_t busy = 1; busy != 0;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    const absl::StatusOr<bool> idle = status.ok() ? session.IsIdle() : status;
    status = idle.status();
    busy = idle.value_or(true) ? 0 : 1;
    if (busy != 0 && Now() > deadline)
      status = TimedOut("NCCL has not started in time; NCCL_DEBUG=INFO tells where it is");
    status = ShareStatus(comm, status);
    if (status.ok())
      status = comm.Run(Call{.collective = Collective::kAllReduce,
                             .dtype = DType::kInt32,
                             .op = Op::kMax,
                             .in = &busy,
                             .out = &busy,
                             .count = 1});
    if (!status.ok()) break;
  }
  if (!status.ok()) session.TryAbort();
  return status;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> StartDevice(
    Communicator& comm, int gpu, bool collnet, const std::function<absl::Status()>& meanwhile) {
  FUSECOMM_RETURN_IF_ERROR(
      comm.Run(Call{.label = "fusecomm: first use of the GPU, which needs all ranks"}));
  absl::StatusOr<std::unique_ptr<Device>> device = OpenLocally(comm, gpu, meanwhile);
  FUSECOMM_RETURN_IF_ERROR(ShareStatus(comm, device.status()));
  nccl::Session& session = (*device)->session();
  FUSECOMM_ASSIGN_OR_RETURN(const nccl::UniqueId id, AgreeOnId(comm, session.api()));
  FUSECOMM_RETURN_IF_ERROR(Join(comm, session, id, collnet));
  return device;
}

absl::StatusOr<Probed> ProbeSharp(Communicator& comm, Device& device) {
  constexpr size_t kProbeBytes = 32 * kMiB;
  FUSECOMM_ASSIGN_OR_RETURN(std::byte* const data, comm.Allocate(kProbeBytes, MemoryKind::kDevice));
  FUSECOMM_RETURN_IF_ERROR(comm.Run(Call{.collective = Collective::kAllReduce,
                                         .dtype = DType::kFloat32,
                                         .in = data,
                                         .out = data,
                                         .count = kProbeBytes / sizeof(float),
                                         .label = "fusecomm: SHARP probe"},
                                    {.location = {MemoryKind::kDevice}}));
  FUSECOMM_RETURN_IF_ERROR(comm.Free(data));
  device.EndProbe();

  const sharp::Verdict own = sharp::VerdictFrom(
      device.session().counts(), {device.session().api().version_code, comm.size(),
                                  comm.topology().host_count(), comm.topology().most_on_a_host()});
  FUSECOMM_ASSIGN_OR_RETURN(const std::vector<std::string> all,
                            GatherText(comm, static_cast<char>(own.state) + own.reason));
  const auto is_active = [](const std::string& verdict) {
    return verdict[0] == static_cast<char>(sharp::State::kActive);
  };
  const auto lacking = std::ranges::find_if_not(all, is_active);
  if (lacking == all.end()) return Probed{own, true};
  const bool unanimous = std::ranges::none_of(all, is_active);
  const std::string who = unanimous ? "" : absl::StrCat("rank ", lacking - all.begin(), ": ");
  return Probed{{static_cast<sharp::State>(lacking->front()), who + lacking->substr(1)}, unanimous};
}

}  // namespace fusecomm
