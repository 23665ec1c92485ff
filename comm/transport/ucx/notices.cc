#include "comm/transport/ucx/notices.h"

#include <array>
#include <cstdio>
#include <deque>

#include "absl/strings/str_join.h"
#include "comm/os/mutex.h"

namespace fusecomm::ucx {
namespace {

struct Notices {
  Mutex mutex;
  std::deque<std::string> texts ABSL_GUARDED_BY(mutex);
};

Notices& NoticesOfThisProcess() {
  static Notices& notices = *new Notices;
  return notices;
}

thread_local bool has_lacked_memory = false;

}  // namespace

ucs_log_func_rc_t KeepNotice(const char* /*file*/, unsigned /*line*/, const char* /*function*/,
                             ucs_log_level_t level, const ucs_log_component_config_t* /*component*/,
                             const char* format, va_list arguments) {
  constexpr size_t kMostKept = 3;
  if (level != UCS_LOG_LEVEL_ERROR && level != UCS_LOG_LEVEL_WARN) return UCS_LOG_FUNC_RC_CONTINUE;
  std::array<char, 300> buffer{};
  std::vsnprintf(buffer.data(), buffer.size(), format, arguments);
  const std::string_view text = buffer.data();
  has_lacked_memory |= text.starts_with("Failed to allocate memory pool");
  Notices& notices = NoticesOfThisProcess();
  const MutexLock lock(notices.mutex);
  // The first is what UCX says of our defaults for transports that are not in use.
  if (!text.starts_with("invalid configuration") && std::ranges::count(notices.texts, text) == 0)
    notices.texts.emplace_back(text);
  if (notices.texts.size() > kMostKept) notices.texts.pop_front();
  return UCS_LOG_FUNC_RC_STOP;
}

bool TakeLackOfMemory() { return std::exchange(has_lacked_memory, false); }

std::string TakeNotices() {
  Notices& notices = NoticesOfThisProcess();
  const MutexLock lock(notices.mutex);
  return absl::StrJoin(std::exchange(notices.texts, {}), "; ");
}

}  // namespace fusecomm::ucx
