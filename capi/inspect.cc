#include <algorithm>

#include <unistd.h>

#include <climits>

#include "capi/boundary.h"
#include "comm/memory/cuda/gpu.h"

using namespace fusecomm;
using namespace fusecomm::capi;

namespace {

template <typename Body>
fusecomm_status Inspect(const fusecomm_comm* comm, Body body) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(comm);
    FUSECOMM_RETURN_IF_ERROR(comm->comm->CheckProcess());
    return body(*comm->comm);
  });
}

}  // namespace

fusecomm_status fusecomm_comm_last_calls(const fusecomm_comm* comm, const char** text) {
  return Inspect(comm, [&](const Communicator& self) {
    FUSECOMM_REQUIRE(text);
    thread_local std::string calls;
    calls = self.monitor().LastCalls();
    *text = calls.c_str();
    return absl::OkStatus();
  });
}

fusecomm_status fusecomm_comm_get_counters(const fusecomm_comm* comm, fusecomm_counters* counters) {
  return Inspect(comm, [&](const Communicator& self) {
    const Counters now = self.monitor().counters();
    const auto slowest = std::ranges::max_element(now.waited_for);
    const double ratio = static_cast<double>(now.fused_tensors) /
                         static_cast<double>(std::max<uint64_t>(now.fused_collectives, 1));
    return WriteSized(
        {0, now.collectives, now.collective_bytes, now.messages, now.message_bytes,
         now.fused_collectives, now.fused_tensors, ratio, ToSeconds(*slowest),
         *slowest > Duration::zero() ? static_cast<int32_t>(slowest - now.waited_for.begin()) : -1,
         0, self.network_bytes()},
        counters);
  });
}

fusecomm_status fusecomm_comm_get_sharp(const fusecomm_comm* comm, fusecomm_sharp_status* status) {
  return Inspect(comm, [&](const Communicator& self) {
    thread_local sharp::Report report;
    report = self.backends().sharp();
    return WriteSized(
        {.requested = FUSECOMM_SHARP_OFF + static_cast<fusecomm_sharp>(self.settings().sharp),
         .active = static_cast<fusecomm_evidence>(report.verdict.state),
         .nvls = static_cast<fusecomm_evidence>(report.nvls),
         .in_switch = report.in_switch,
         .fallbacks = report.fallbacks,
         .reason = report.verdict.reason.c_str(),
         .reduce_scatter = static_cast<fusecomm_evidence>(report.verdict.reduce_scatter),
         .all_gather = static_cast<fusecomm_evidence>(report.verdict.all_gather),
         .smallest_bytes = report.verdict.smallest_bytes,
         .largest_bytes = report.verdict.largest_bytes},
        status);
  });
}

void fusecomm_offer_profiler(void) { sharp::PreparePlugins(); }

fusecomm_status fusecomm_gpu_check(int ordinal, const float** failed) {
  return Guarded([&] {
    cuda::Gpu* const gpu = cuda::Gpu::Find(ordinal);
    if (failed != nullptr) *failed = gpu != nullptr ? gpu->failure_flag().on_device() : nullptr;
    return gpu != nullptr ? gpu->failure_flag().status() : absl::OkStatus();
  });
}

void fusecomm_log_to_descriptor(fusecomm_log_level level, const char* message, void* context) {
  // Up to this length a pipe takes it whole.
  const std::string record = absl::StrCat(level, message).substr(0, PIPE_BUF - 1);
  std::ignore = write(static_cast<int>(reinterpret_cast<intptr_t>(context)), record.c_str(),
                      record.size() + 1);
}
