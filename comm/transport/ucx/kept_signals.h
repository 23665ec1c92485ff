// Each copy of UCX takes over some signals when it is loaded, which starting it may do too. After
// that, SIGHUP would neither end the process nor reach its handler.
#pragma once

#include <array>
#include <csignal>

#include "comm/transport/ucx/user_settings.h"

namespace fusecomm::ucx {

// Puts them back as it found them.
class KeptSignals {
 public:
  KeptSignals() {
    for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], nullptr, &actions_[i]);
    sigaltstack(nullptr, &stack_);
  }
  ~KeptSignals() {
    const bool handles_errors = UserSetting("UCX_HANDLE_ERRORS").has_value();
    for (size_t i = 0; i < kSignals.size(); ++i) {
      if (kSignals[i] == SIGHUP ? !UserSetting("UCX_DEBUG_SIGNO") : !handles_errors)
        sigaction(kSignals[i], &actions_[i], nullptr);
    }
    if (!handles_errors) sigaltstack(&stack_, nullptr);
  }

 private:
  static constexpr std::array kSignals = {SIGHUP, SIGILL, SIGSEGV, SIGBUS, SIGFPE};
  std::array<struct sigaction, kSignals.size()> actions_{};
  stack_t stack_{};
};

}  // namespace fusecomm::ucx
