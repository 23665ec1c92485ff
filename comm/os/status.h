// The error channel: which absl::StatusCode means what, and how to pass one on.
#pragma once

#include <cerrno>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#define FUSECOMM_RETURN_IF_ERROR(expression)                      \
  do {                                                            \
    if (absl::Status passed_on = (expression); !passed_on.ok()) { \
      return passed_on;                                           \
    }                                                             \
  } while (false)

#define FUSECOMM_JOIN_EXPANDED(a, b) a##b
#define FUSECOMM_JOIN(a, b) FUSECOMM_JOIN_EXPANDED(a, b)
// NOLINTBEGIN(bugprone-macro-parentheses): the target may be a declaration.
#define FUSECOMM_ASSIGN_OR_RETURN(target, expression)   \
  auto FUSECOMM_JOIN(result_, __LINE__) = (expression); \
  if (!FUSECOMM_JOIN(result_, __LINE__).ok()) {         \
    return FUSECOMM_JOIN(result_, __LINE__).status();   \
  }                                                     \
  target = *std::move(FUSECOMM_JOIN(result_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

namespace fusecomm {

template <typename... Words>
[[gnu::cold, gnu::noinline]] absl::Status Error(absl::StatusCode code, const Words&... words) {
  return {code, absl::StrCat(words...)};
}

// The caller's arguments or settings cannot be used. Nothing has happened.
template <typename... Words>
absl::Status Invalid(const Words&... words) {
  return Error(absl::StatusCode::kInvalidArgument, words...);
}

// Ranks disagree.
template <typename... Words>
absl::Status Mismatch(const Words&... words) {
  return Error(absl::StatusCode::kFailedPrecondition, words...);
}

// A rank that is needed has gone.
template <typename... Words>
absl::Status PeerLost(const Words&... words) {
  return Error(absl::StatusCode::kUnavailable, words...);
}

template <typename... Words>
absl::Status TimedOut(const Words&... words) {
  return Error(absl::StatusCode::kDeadlineExceeded, words...);
}

template <typename... Words>
absl::Status Exhausted(const Words&... words) {
  return Error(absl::StatusCode::kResourceExhausted, words...);
}

// This machine or back end cannot do it.
template <typename... Words>
absl::Status Unsupported(const Words&... words) {
  return Error(absl::StatusCode::kUnimplemented, words...);
}

// The operating system or an outside library failed.
template <typename... Words>
absl::Status SystemFailure(const Words&... words) {
  return Error(absl::StatusCode::kUnknown, words...);
}

// "cannot <attempt>: <reason>", with the limit to raise where one was hit.
absl::Status ErrnoError(std::string_view attempt, int error = errno);

// `status` with "<context>: " before its message.
absl::Status WithContext(std::string_view context, const absl::Status& status);

}  // namespace fusecomm
