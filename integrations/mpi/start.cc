// What happens at the end of MPI_Init, and inside MPI_Finalize.
#include <dlfcn.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>

#include "integrations/mpi/collectives.h"
#include "integrations/mpi/requests.h"
#include "integrations/mpi/twins.h"

namespace fusecomm::mpi {
namespace {

// The command has checked the word. Without one, this is the first choice.
template <size_t kCount>
int64_t ReadChoice(const char* variable, const std::array<std::string_view, kCount>& words) {
  const char* const word = std::getenv(variable);
  return word == nullptr ? 0 : (std::ranges::find(words, word) - words.begin()) % kCount;
}

// An MPI that takes buffers on a GPU has loaded its driver by now.
bool MayHaveGpuBuffers() {
  if (std::getenv(kHostBuffersVariable) != nullptr) return false;
  return std::ranges::any_of(
      std::array{"libcuda.so.1", "libhsa-runtime64.so.1", "libze_loader.so.1"},
      [](const char* driver) { return dlopen(driver, RTLD_LAZY | RTLD_NOLOAD) != nullptr; });
}

// Collective.
Settings AgreeOnSettings() {
  std::array<int64_t, 3> votes{ReadChoice(kRouteVariable, kRouteWords),
                               ReadChoice(kCompareVariable, kCompareWords), MayHaveGpuBuffers()};
  Maximise(votes, pmpi.own_world);
  Settings settings{static_cast<RouteSetting>(votes[0]), static_cast<CompareSetting>(votes[1])};
  if (votes[2] == 0 || settings.route == RouteSetting::kMpi) return settings;
  settings.route = RouteSetting::kMpi;
  if (pmpi.world_rank == 0) {
    std::fputs(
        "fusecomm: a GPU's driver is loaded, so the MPI will move all data. If the program passes "
        "no GPU memory to collectives, add --host-buffers.\n",
        stderr);
  }
  return settings;
}

void Report(const Counters& counters) {
  std::fprintf(stderr, "%-26s %12s %20s %20s\n", "fusecomm: calls of rank 0", "on fusecomm",
               "MPI, compared first", "MPI, compared later");
  for (size_t collective = 0; collective < kCollectives; ++collective) {
    const auto& calls = counters.calls[collective];
    if (std::ranges::max(calls) == 0) continue;
    std::fprintf(stderr, "%-26s %12" PRIu64 " %20" PRIu64 " %20" PRIu64 "\n",
                 Name(static_cast<Collective>(collective)), calls[0], calls[1], calls[2]);
  }
  if (counters.fused_calls == 0) return;
  std::fprintf(stderr, "%" PRIu64 " calls of MPI_Iallreduce were fused into %" PRIu64 ".\n",
               counters.fused_calls, counters.fused_all_reduces);
}

// MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF, the oldest last. So this comes
// after the program's own callbacks, which may still call collectives.
int OnFinalize(Handle /*comm*/, int /*keyval*/, void* /*attribute*/, void* /*state*/) {
  const Counters counters = EndTwins();
  if (pmpi.world_rank == 0 && std::getenv(kReportVariable) != nullptr) Report(counters);
  pmpi.Comm_free(&pmpi.own_world);
  return 0;
}

void Start(void* mpi_library, fusecomm_mpi_redirect redirect) {
  if (!pmpi.Load(mpi_library)) {
    std::fputs("fusecomm: this MPI has an unknown ABI, so the program runs without fusecomm\n",
               stderr);
    return;
  }
  predefined.Load();
  pmpi.Comm_rank(pmpi.world, &pmpi.world_rank);
  pmpi.Comm_dup(pmpi.world, &pmpi.own_world);
  if (const std::string error = StartTwins(AgreeOnSettings()); !error.empty())
    std::fprintf(stderr, "fusecomm: the program runs without fusecomm: %s\n", error.c_str());
  int keyval = 0;
  pmpi.Comm_create_keyval(CopyNoAttribute, OnFinalize, &keyval, nullptr);
  pmpi.Comm_set_attr(pmpi.self, keyval, nullptr);
  InterceptCollectives(redirect);
  InterceptWaits(redirect);
}

}  // namespace
}  // namespace fusecomm::mpi

extern "C" [[gnu::visibility("default")]] void fusecomm_mpi_start(void* mpi_library,
                                                                  fusecomm_mpi_redirect redirect) {
  fusecomm::mpi::Start(mpi_library, redirect);
}
