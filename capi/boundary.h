// What every function of the C ABI does at the boundary: errors, null pointers and sized structs.
#pragma once

#include <algorithm>
#include <cstring>
#include <exception>
#include <memory>
#include <new>

#include "comm/communicator.h"
#include "fusecomm.h"

struct fusecomm_comm {
  std::shared_ptr<fusecomm::Communicator> comm;
};

struct fusecomm_request {
  // The operation may outlive its handle, but an event loop must not hear of it any more.
  ~fusecomm_request() {
    if (has_event) request->CloseEvent();
  }

  // A child of fork() that drove its parent's operation would spoil the parent's result.
  bool inherited() const { return fork_generation != fusecomm::ForkGeneration(); }

  fusecomm::RequestPtr request;
  bool has_event = false;
  uint32_t fork_generation = fusecomm::ForkGeneration();
};

// Refuses a null argument by its name.
#define FUSECOMM_REQUIRE(pointer) \
  if ((pointer) == nullptr) return ::fusecomm::Invalid(#pointer " is null")

namespace fusecomm::capi {

fusecomm_status CodeOf(const absl::Status& status);
absl::Status StatusOf(fusecomm_status code, std::string_view message);

// Records the message for fusecomm_last_error().
fusecomm_status Report(const absl::Status& failure) noexcept;

template <typename Body>
fusecomm_status Guarded(Body body) noexcept {
  try {
    const absl::Status status = body();
    return status.ok() ? FUSECOMM_OK : Report(status);
  } catch (const std::bad_alloc&) {
    return Report(Exhausted("out of memory"));
  } catch (const std::exception& error) {
    return Report(SystemFailure(error.what()));
  }
}

absl::Status CheckStructSize(size_t struct_size);
inline absl::Status UnknownOption() {
  return Invalid("an option is set that fusecomm " FUSECOMM_VERSION " does not know");
}

// A caller built against an earlier release has a shorter struct, and a later one a longer.
template <typename Struct>
absl::StatusOr<Struct> ReadSized(const Struct* given) {
  Struct known{};
  if (given == nullptr) return known;
  FUSECOMM_RETURN_IF_ERROR(CheckStructSize(given->struct_size));
  std::memcpy(&known, given, std::min(given->struct_size, sizeof(known)));
  bool unknown = false;
  for (size_t i = sizeof(known); i < given->struct_size; ++i) {
    unknown |= reinterpret_cast<const char*>(given)[i] != 0;
  }
  if constexpr (requires { known.reserved; }) unknown |= known.reserved != 0;
  if (unknown) return UnknownOption();
  return known;
}

template <typename Struct>
absl::Status WriteSized(Struct known, Struct* result) {
  FUSECOMM_REQUIRE(result);
  FUSECOMM_RETURN_IF_ERROR(CheckStructSize(result->struct_size));
  known.struct_size = result->struct_size;
  std::memset(result, 0, known.struct_size);
  std::memcpy(result, &known, std::min(known.struct_size, sizeof(known)));
  return absl::OkStatus();
}

absl::StatusOr<BufferLocation> LocationOf(fusecomm_memory memory, void* stream);
absl::StatusOr<sharp::Mode> SharpModeOf(fusecomm_sharp choice, const Settings& settings);

// Zero stays zero, for "the default".
absl::StatusOr<Duration> TimeoutOf(double seconds);

// Fills in the scale, label and displacements of `call`, and returns the rest.
absl::StatusOr<CallOptions> ReadCallOptions(const fusecomm_call_options* given, Call& call);

inline absl::Status HandOut(absl::StatusOr<RequestPtr> started, fusecomm_request** request) {
  if (started.ok() && *started != nullptr)
    *request = new fusecomm_request{std::exchange(*started, {})};
  return started.status();
}

// Destroys a handle whose `close` may report something. A forked child only forgets its copy.
template <typename Handle, typename Close>
fusecomm_status DestroyHandle(Handle* handle, bool inherited, Close close) {
  if (handle == nullptr || inherited) return FUSECOMM_OK;
  return Guarded([&] {
    const std::unique_ptr<Handle> owned(handle);
    return close();
  });
}

}  // namespace fusecomm::capi
