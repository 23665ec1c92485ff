#include "sharp/profiler.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <utility>

#include "absl/strings/str_cat.h"

extern "C" const unsigned char fusecomm_embedded_profiler[];  // NOLINT
extern "C" const size_t fusecomm_embedded_profiler_bytes;     // NOLINT

namespace fusecomm::sharp {
namespace {

constexpr const char* kVariable = "NCCL_PROFILER_PLUGIN";

struct Plugin {
  std::string path;
  WatchFunction* watch = nullptr;  // Null if it cannot be loaded.
  std::mutex mutex;
  int offers = 0;
  bool variable_is_ours = false;
};

// It is loaded from memory, and stays, so no file has to be installed or found.
Plugin& ThePlugin() {
  static Plugin& plugin = *[] {
    auto* const loaded = new Plugin;
    const int file = memfd_create("fusecomm-profiler", MFD_CLOEXEC);
    if (write(file, fusecomm_embedded_profiler, fusecomm_embedded_profiler_bytes) < 0)
      return loaded;
    loaded->path = absl::StrCat("/proc/self/fd/", file);
    if (void* const library = dlopen(loaded->path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
      loaded->watch = reinterpret_cast<WatchFunction*>(dlsym(library, kWatchSymbol));
    }
    return loaded;
  }();
  return plugin;
}

}  // namespace

ProfilerOffer::ProfilerOffer() {
  Plugin& plugin = ThePlugin();
  const std::scoped_lock lock(plugin.mutex);
  if (++plugin.offers > 1 || plugin.watch == nullptr || std::getenv(kVariable) != nullptr) return;
  plugin.variable_is_ours = setenv(kVariable, plugin.path.c_str(), 0) == 0;
}

ProfilerOffer::~ProfilerOffer() {
  Plugin& plugin = ThePlugin();
  const std::scoped_lock lock(plugin.mutex);
  if (--plugin.offers == 0 && std::exchange(plugin.variable_is_ours, false)) unsetenv(kVariable);
}

ProfilerSubscription::ProfilerSubscription() : name_(absl::StrCat("fusecomm-", absl::Hex(this))) {
  if (ThePlugin().watch != nullptr) ThePlugin().watch(name(), &counts_);
}

ProfilerSubscription::~ProfilerSubscription() {
  if (ThePlugin().watch != nullptr) ThePlugin().watch(nullptr, &counts_);
}

std::string WhyNoEvidence() {
  Plugin& plugin = ThePlugin();
  const std::scoped_lock lock(plugin.mutex);
  if (plugin.watch == nullptr)
    return "this system does not let fusecomm load its profiler plug-in from memory";
  if (!plugin.variable_is_ours && std::getenv(kVariable) != nullptr) {
    return "NCCL_PROFILER_PLUGIN is set, and NCCL takes only one profiler; unset it";
  }
  return "NCCL did not load fusecomm's profiler; create this group before the process's other NCCL "
         "communicators";
}

}  // namespace fusecomm::sharp
