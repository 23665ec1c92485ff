// Libraries loaded at run time, so that fusecomm works where they are missing.
#pragma once

#include <string>

#include "comm/os/status.h"

namespace fusecomm {

// Never unloaded: such libraries leave threads and hooks behind.
class SharedLibrary {
 public:
  // Loads the file that `override_variable` names if it is set, and `soname` otherwise.
  static absl::StatusOr<SharedLibrary> Open(const char* soname, const char* override_variable);

  // A missing symbol leaves `function` null, and is reported by status().
  template <typename Function>
  void Bind(const char* symbol, Function*& function) {
    function = reinterpret_cast<Function*>(Find(symbol));
  }

  const absl::Status& status() const { return status_; }
  std::string path() const;

 private:
  explicit SharedLibrary(void* handle) : handle_(handle) {}
  void* Find(const char* symbol);

  void* handle_;
  absl::Status status_;
};

}  // namespace fusecomm
