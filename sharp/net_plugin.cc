#include "sharp/net_plugin.h"

#include <dlfcn.h>

#include <array>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "comm/os/machine.h"

namespace fusecomm::sharp {
namespace {

// How every version of NCCL's interface begins. Those before 8 have other functions in the last two
// places.
struct CollNet {
  const char* name;
  void* init;
  int (*devices)(int* count);
  std::array<void*, 8> others;
  void* all_gather;
  void* reduce_scatter;
};

std::optional<NetPlugin> Inspect(const std::string& file) {
  void* const loaded = dlopen(file.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  void* const library = loaded != nullptr ? loaded : dlopen(file.c_str(), RTLD_LAZY);
  if (library == nullptr) return std::nullopt;
  const absl::Cleanup close = [library] { dlclose(library); };
  for (int version = 32; version >= 6; --version) {
    const auto* const table = static_cast<const CollNet*>(
        dlsym(library, absl::StrCat("ncclCollNetPlugin_v", version).c_str()));
    if (table == nullptr) continue;
    int devices = 0;
    return NetPlugin{
        loaded != nullptr, loaded != nullptr && table->devices(&devices) == 0 && devices > 0,
        version >= 8 && table->all_gather != nullptr && table->reduce_scatter != nullptr};
  }
  return std::nullopt;
}

}  // namespace

std::optional<NetPlugin> FindNetPlugin() {
  const std::string names = EnvironmentVariable("NCCL_NET_PLUGIN").value_or("libnccl-net.so");
  for (const std::string_view name : absl::StrSplit(names, ',', absl::SkipEmpty())) {
    for (const std::string& file : {std::string(name), absl::StrCat("libnccl-net-", name, ".so")}) {
      if (const std::optional<NetPlugin> plugin = Inspect(file)) return plugin;
    }
  }
  return std::nullopt;
}

}  // namespace fusecomm::sharp
