#include "comm/os/shared_library.h"

#include <dlfcn.h>
#include <link.h>

#include "comm/os/machine.h"

namespace fusecomm {

absl::StatusOr<SharedLibrary> SharedLibrary::Open(const char* soname,
                                                  const char* override_variable) {
  const std::string file = EnvironmentVariable(override_variable).value_or(soname);
  void* handle = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  if (handle == nullptr) {
    return Unsupported(dlerror(), "; put ", soname, " on LD_LIBRARY_PATH, or set ",
                       override_variable, " to its path");
  }
  return SharedLibrary(handle);
}

std::string SharedLibrary::path() const {
  link_map* map = nullptr;
  return dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0 ? map->l_name : "";
}

void* SharedLibrary::Find(const char* symbol) {
  void* address = dlsym(handle_, symbol);
  if (address == nullptr) status_.Update(Unsupported(path(), " lacks ", symbol, ": it is too old"));
  return address;
}

}  // namespace fusecomm
