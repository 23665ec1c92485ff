// UCX's warnings. It would print them; we keep the last few, to quote where they explain something.
#pragma once

#include <ucs/debug/log_def.h>

#include <string>

namespace fusecomm::ucx {

// For ucs_log_push_handler().
ucs_log_func_rc_t KeepNotice(const char* file, unsigned line, const char* function,
                             ucs_log_level_t level, const ucs_log_component_config_t* component,
                             const char* format, va_list arguments);

// Those since the last call, with semicolons between.
std::string TakeNotices();

// Whether UCX has lacked memory on this thread since the last call. When that is for incoming data,
// it only logs it, and the transfer never ends.
bool TakeLackOfMemory();

}  // namespace fusecomm::ucx
