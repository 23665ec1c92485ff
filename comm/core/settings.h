// A communicator's settings, read once at its creation.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "comm/os/clock.h"
#include "comm/os/status.h"
#include "sharp/verdict.h"

namespace fusecomm {

class Tracer;

enum class BackendChoice : uint8_t { kAuto, kShm, kUcx };
std::string_view Name(BackendChoice choice);

// The numbers are those of the C ABI.
enum class LogLevel : uint8_t { kError, kWarning, kInfo };

struct Settings {
  BackendChoice backend = BackendChoice::kAuto;
  Duration timeout = std::chrono::seconds(1800);
  bool progress_thread = true;
  // Ranks with different names count as being on different hosts.
  std::string host_name;
  bool is_group = false;

  int gpu = -1;         // Negative: the local rank's.
  int local_rank = -1;  // In the whole job. Negative until it is known.
  bool reproducible = false;
  bool compare_gpu_calls = false;
  sharp::Mode sharp = sharp::Mode::kOff;
  sharp::Mode data_parallel_sharp = sharp::Mode::kOff;  // FUSECOMM_SHARP.

  std::function<void(LogLevel level, const std::string& message)> log;
  Tracer* tracer = nullptr;

  // The defaults, changed by the FUSECOMM_* variables.
  static absl::StatusOr<Settings> FromEnvironment();

  absl::Status Validate() const;
  void Log(LogLevel level, int rank, std::string_view message) const;
};

}  // namespace fusecomm
