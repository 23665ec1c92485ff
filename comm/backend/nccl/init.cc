#include "comm/backend/nccl/init.h"

#include <algorithm>

#include "comm/core/wire.h"
#include "comm/os/deadline.h"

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

// NCCL tells only the refused node, and the others then wait for that node.
absl::Status ExplainLateness(const Standing& standing, int size, Duration timeout, bool collnet) {
  if (!collnet) return TimedOut("NCCL has not started in time; NCCL_DEBUG=INFO tells where it is");
  return TimedOut(
      "NCCL has not started with SHARP in ", ToSeconds(timeout),
      " s, as happens when the switch refuses only some nodes",
      standing.first_done < size
          ? absl::StrCat("; it seems to have refused that of rank ", standing.first_done)
          : "",
      " (NCCL_DEBUG=WARN shows a refusal)");
}

absl::Status Join(ControlGroup& group, Session& session, const UniqueId& id, const Options& options,
                  bool collnet) {
  const Duration timeout = collnet ? TimeForSharp(options) : options.timeout;
  const sharp::PluginScope plugins;
  const absl::Status joining = session.Join(id, collnet, options.has_progress_thread);
  const absl::StatusOr<Standing> standing =
      AwaitAllRanks(group, timeout, [&] { return joining.ok() ? session.IsIdle() : joining; });
  if (standing.ok() && standing->all_are_done) return absl::OkStatus();
  // A start that is interrupted while it joins the switch leaves a connection half made, on which
  // NCCL's teardown crashes (sharedFree). The ranks that have finished do abort, which wakes the
  // rest.
  if (collnet && !standing.value_or(Standing()).is_done_here) {
    session.Abandon();
  } else {
    session.Refuse();
    session.Close();
  }
  return standing.ok() ? ExplainLateness(*standing, group.size(), timeout, collnet)
                       : standing.status();
}

}  // namespace

Duration TimeForSharp(const Options& options) {
  return std::min<Duration>(options.timeout / 2, std::chrono::seconds(120));
}

absl::StatusOr<Standing> AwaitAllRanks(ControlGroup& group, Duration timeout,
                                       absl::FunctionRef<absl::StatusOr<bool>()> is_done) {
  for (Deadline deadline(timeout);;) {
    deadline.Sleep(std::chrono::milliseconds(2));
    const absl::StatusOr<bool> done = is_done();
    FUSECOMM_RETURN_IF_ERROR(ShareStatus(group, done.status()));
    std::array<int32_t, 3> least = {*done, *done || !deadline.passed(),
                                    *done ? group.rank() : group.size()};
    FUSECOMM_RETURN_IF_ERROR(group.Run(Call{.collective = Collective::kAllReduce,
                                            .dtype = DType::kInt32,
                                            .op = Op::kMin,
                                            .in = least.data(),
                                            .out = least.data(),
                                            .count = least.size()}));
    const auto [all_are_done, all_are_in_time, first_done] = least;
    if (all_are_done != 0 || all_are_in_time == 0)
      return Standing{all_are_done != 0, *done, first_done};
  }
}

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
