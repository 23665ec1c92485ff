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

constexpr const char* kKeepNetPlugin = "NCCL_NET_PLUGIN_REF_COUNT";

struct Profiler {
  WatchFunction* watch = nullptr;  // Null unless it is ours.
  const char* obstacle = nullptr;
};

// From memory, so that no file has to be found. Its soname is NCCL's default.
void* LoadEmbedded() {
  const int file = memfd_create("fusecomm-profiler", MFD_CLOEXEC);
  if (write(file, fusecomm_embedded_profiler, fusecomm_embedded_profiler_bytes) < 0) return nullptr;
  return dlopen(absl::StrCat("/proc/self/fd/", file).c_str(), RTLD_NOW);
}

// The one that NCCL will find.
Profiler Load() {
  const std::string named(absl::NullSafeStringView(std::getenv("NCCL_PROFILER_PLUGIN")));
  void* library = dlopen(named.empty() ? "libnccl-profiler.so" : named.c_str(), RTLD_NOW);
  if (library == nullptr && !named.empty())
    library = dlopen(absl::StrCat("libnccl-profiler-", named, ".so").c_str(), RTLD_NOW);
  if (library == nullptr && named.empty()) library = LoadEmbedded();
  if (library == nullptr && named.empty()) {
    return {.obstacle =
                "this system does not let fusecomm load its profiler from memory; set "
                "NCCL_PROFILER_PLUGIN to fusecomm's lib/libnccl-profiler-fusecomm.so"};
  }
  if (void* const watch = library == nullptr ? nullptr : dlsym(library, kWatchSymbol))
    return {reinterpret_cast<WatchFunction*>(watch)};
  return {.obstacle =
              named.empty()
                  ? "another libnccl-profiler.so is on the library path, and NCCL takes only one "
                    "profiler"
                  : "NCCL_PROFILER_PLUGIN is set, and NCCL takes only one profiler; unset it"};
}

const Profiler& ThePlugin() {
  static const Profiler kProfiler = Load();
  return kProfiler;
}

std::mutex scopes_mutex;
int scopes = 0;
bool variable_is_ours = false;

}  // namespace

void PreparePlugins() { [[maybe_unused]] static const auto* const kForGood = new PluginScope; }

PluginScope::PluginScope() {
  ThePlugin();
  const std::scoped_lock lock(scopes_mutex);
  ++scopes;
  if (std::getenv("NCCL_NET_PLUGIN") == nullptr || std::getenv(kKeepNetPlugin) != nullptr) return;
  variable_is_ours = setenv(kKeepNetPlugin, "1", 0) == 0;
}

PluginScope::~PluginScope() {
  const std::scoped_lock lock(scopes_mutex);
  if (--scopes == 0 && std::exchange(variable_is_ours, false)) unsetenv(kKeepNetPlugin);
}

ProfilerSubscription::ProfilerSubscription() : name_(absl::StrCat("fusecomm-", absl::Hex(this))) {
  if (ThePlugin().watch != nullptr) ThePlugin().watch(name(), &counts_);
}

ProfilerSubscription::~ProfilerSubscription() {
  if (ThePlugin().watch != nullptr) ThePlugin().watch(nullptr, &counts_);
}

std::string WhyNoEvidence() {
  if (ThePlugin().obstacle != nullptr) return ThePlugin().obstacle;
  return "NCCL started before fusecomm could offer its profiler; import fusecomm.torch or call "
         "fusecomm_offer_profiler first, or set NCCL_PROFILER_PLUGIN to fusecomm's "
         "lib/libnccl-profiler-fusecomm.so";
}

}  // namespace fusecomm::sharp
