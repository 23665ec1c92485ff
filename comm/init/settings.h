// A communicator's settings, read once at its creation.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "comm/monitor/logger.h"
#include "comm/os/clock.h"
#include "comm/os/status.h"
#include "comm/transport/tcp/listener.h"
#include "sharp/policy.h"

namespace fusecomm {

class Tracer;

enum class BackendChoice : uint8_t { kAuto, kShm, kUcx, kTcp };
std::string_view Name(BackendChoice choice);

struct Settings {
  BackendChoice backend = BackendChoice::kAuto;
  Duration timeout = std::chrono::seconds(1800);
  bool progress_thread = true;
  // Ranks with different names count as being on different hosts.
  std::string host_name;
  bool is_group = false;
  bool urgent_lane = false;

  bool encrypt = true;
  std::vector<std::string> interfaces;  // The only ones that other hosts may use; empty for all.
  tcp::PortRange ports;
  bool ucx_wakeup = true;

  int gpu = -1;         // Negative: the local rank's.
  int local_rank = -1;  // In the whole job. Negative until it is known.
  bool reproducible = false;
  bool compare_gpu_calls = true;
  bool find_non_finite = false;  // In every sync.
  sharp::Mode sharp = sharp::Mode::kOff;
  sharp::Use sharp_use = sharp::Use::kAllReduce;
  sharp::Mode data_parallel_sharp = sharp::Mode::kOff;  // FUSECOMM_SHARP.

  LogFunction log;
  Tracer* tracer = nullptr;

  // The defaults, changed by the FUSECOMM_* variables.
  static absl::StatusOr<Settings> FromEnvironment();
};

}  // namespace fusecomm
