#include "comm/backend/nccl/init.h"

#include <algorithm>
#include <thread>

#include "comm/core/wire.h"

namespace fusecomm::nccl {
namespace {

absl::StatusOr<std::shared_ptr<Session>> OpenLocally(const ControlGroup& group,
                                                     const Options& options) {
  FUSECOMM_ASSIGN_OR_RETURN(const cuda::Driver* driver, cuda::Driver::Get());
  FUSECOMM_ASSIGN_OR_RETURN(const Api* api, Api::Get());
  // Launchers that show each rank only its own GPU number them all 0.
  FUSECOMM_ASSIGN_OR_RETURN(
      cuda::Gpu* const gpu,
      cuda::Gpu::Get(options.gpu >= 0 ? options.gpu : options.local_rank % driver->gpus));
  return std::make_shared<Session>(*api, *gpu, group.rank(), group.size(), options.meanwhile);
}

absl::StatusOr<UniqueId> AgreeOnId(ControlGroup& group, const Api& api) {
  UniqueId id{};
  FUSECOMM_RETURN_IF_ERROR(
      ShareStatus(group, group.rank() == 0 ? api.Check("make a unique id", api.ncclGetUniqueId(&id))
                                           : absl::OkStatus()));
  FUSECOMM_ASSIGN_OR_RETURN(
      const std::string first,
      BroadcastText(group, WireWriter().Text(api.version).Text({id.data(), id.size()}).bytes(), 0));
  WireReader reader(first);
  const std::string_view version = reader.Text();
  reader.Text().copy(id.data(), id.size());
  FUSECOMM_RETURN_IF_ERROR(ShareStatus(
      group, version == api.version
                 ? absl::OkStatus()
                 : Mismatch("its NCCL is ", api.version, ", but rank 0's is ", version)));
  return id;
}

// The ranks compare their states while NCCL works, since one that fails or dies leaves the others
// waiting.
absl::Status Join(ControlGroup& group, Session& session, const UniqueId& id, const Options& options,
                  bool collnet) {
  // NCCL tells only one node of the switch's refusal, and the others then wait for that node.
  constexpr std::chrono::seconds kLongestWithSharp(120);
  const Duration timeout =
      collnet ? std::min<Duration>(options.timeout / 2, kLongestWithSharp) : options.timeout;
  const Time deadline = Now() + timeout;
  const absl::Status late =
      collnet ? TimedOut("NCCL has not started with SHARP in ", ToSeconds(timeout),
                         " s, as happens when the switch refuses only some nodes (NCCL_DEBUG=WARN "
                         "shows a refusal)")
              : TimedOut("NCCL has not started in time; NCCL_DEBUG=INFO tells where it is");
  const sharp::PluginScope plugins;
  const cuda::Gpu::Scope scope(session.gpu());
  absl::Status status = session.Join(id, collnet, options.blocking);
  for (int32_t busy = 1; busy != 0;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    const absl::StatusOr<bool> idle = status.ok() ? session.IsIdle() : status;
    status = idle.status();
    busy = idle.value_or(true) ? 0 : 1;
    if (busy != 0 && Now() > deadline) status = late;
    status = ShareStatus(group, status);
    if (status.ok())
      status = group.Run(Call{.collective = Collective::kAllReduce,
                              .dtype = DType::kInt32,
                              .op = Op::kMax,
                              .in = &busy,
                              .out = &busy,
                              .count = 1});
    if (!status.ok()) break;
  }
  if (!status.ok()) {
    session.Refuse();
    session.Close();
  }
  return status;
}

}  // namespace

absl::StatusOr<std::shared_ptr<Session>> StartSession(ControlGroup& group, const Options& options,
                                                      bool collnet) {
  FUSECOMM_RETURN_IF_ERROR(
      group.Run(Call{.label = "fusecomm: first use of the GPU, which needs all ranks"}));
  absl::StatusOr<std::shared_ptr<Session>> session = OpenLocally(group, options);
  FUSECOMM_RETURN_IF_ERROR(ShareStatus(group, session.status()));
  FUSECOMM_ASSIGN_OR_RETURN(const UniqueId id, AgreeOnId(group, (*session)->api()));
  FUSECOMM_RETURN_IF_ERROR(Join(group, **session, id, options, collnet));
  return session;
}

}  // namespace fusecomm::nccl
