// A header-only C++17 wrapper of fusecomm.h: handles that own, and errors that throw.
//
//   const auto comm = fusecomm::cpp::Create(fusecomm_comm_create, nullptr);
//   auto request = fusecomm::cpp::Create(fusecomm_all_reduce, comm.get(), data, data, count,
//                                        FUSECOMM_FLOAT32, FUSECOMM_SUM, nullptr);
//   fusecomm::cpp::Wait(std::move(request));
#pragma once

#include <memory>
#include <stdexcept>
#include <tuple>
#include <type_traits>

#include "fusecomm.h"

namespace fusecomm::cpp {

class Error : public std::runtime_error {
 public:
  Error(fusecomm_status status, const char* message)
      : std::runtime_error(message), status_(status) {}
  fusecomm_status status() const { return status_; }

 private:
  fusecomm_status status_;
};

inline void Check(fusecomm_status status) {
  if (status != FUSECOMM_OK) throw Error(status, fusecomm_last_error());
}

// A zeroed struct of the C ABI with its `struct_size` set.
template <typename Struct>
Struct Sized() {
  Struct sized{};
  sized.struct_size = sizeof(sized);
  return sized;
}

struct Destroy {
  void operator()(fusecomm_comm* comm) const { fusecomm_comm_destroy(comm); }
  void operator()(fusecomm_exchange* exchange) const { fusecomm_exchange_destroy(exchange); }
  void operator()(fusecomm_pipeline* pipeline) const { fusecomm_pipeline_destroy(pipeline); }
  void operator()(fusecomm_grid* grid) const { fusecomm_grid_destroy(grid); }
  void operator()(fusecomm_listener* listener) const { fusecomm_listener_destroy(listener); }
  void operator()(fusecomm_snapshots* snapshots) const { fusecomm_snapshots_destroy(snapshots); }
  void operator()(fusecomm_plan* plan) const { fusecomm_plan_destroy(plan); }
  void operator()(fusecomm_queue* queue) const { fusecomm_queue_destroy(queue); }
  void operator()(fusecomm_sync* sync) const { fusecomm_sync_destroy(sync); }
  // Waits, because the buffers that it uses are usually about to go out of scope too.
  void operator()(fusecomm_request* request) const { fusecomm_wait(request); }
};

template <typename Opaque>
using Handle = std::unique_ptr<Opaque, Destroy>;
using Comm = Handle<fusecomm_comm>;
using Request = Handle<fusecomm_request>;
using Sync = Handle<fusecomm_sync>;

// Calls a function whose last parameter is its result, and returns that.
template <typename... Parameters, typename... Arguments>
auto Get(fusecomm_status (*function)(Parameters...), Arguments... arguments) {
  using Last = std::tuple_element_t<sizeof...(Parameters) - 1, std::tuple<Parameters...>>;
  using Result = std::remove_pointer_t<Last>;
  Result result{};
  if constexpr (std::is_class_v<Result>) result.struct_size = sizeof(result);
  Check(function(arguments..., &result));
  return result;
}

// The same for a function whose result is a new handle.
template <typename Function, typename... Arguments>
auto Create(Function function, Arguments... arguments) {
  auto* created = Get(function, arguments...);
  return Handle<std::remove_pointer_t<decltype(created)>>(created);
}

inline void Wait(Request request) { Check(fusecomm_wait(request.release())); }

inline bool Test(const Request& request) { return Get(fusecomm_test, request.get()) != 0; }

// Bucket memory, which must go before its communicator does.
struct Free {
  void operator()(void* data) const { fusecomm_free(comm, data); }
  fusecomm_comm* comm;
};
using Allocation = std::unique_ptr<void, Free>;

inline Allocation Allocate(fusecomm_comm* comm, size_t bytes,
                           fusecomm_memory memory = FUSECOMM_HOST) {
  auto options = Sized<fusecomm_alloc_options>();
  options.memory = memory;
  return {Get(fusecomm_alloc, comm, bytes, &options), Free{comm}};
}

}  // namespace fusecomm::cpp
