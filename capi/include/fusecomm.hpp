/// @file
/// A header-only C++17 wrapper of fusecomm.h: handles that own, errors that throw, and calls that
/// take the type and the count from a vector, an array or a span.
///
/// @code{.cpp}
/// const auto comm = fusecomm::cpp::Create(fusecomm_comm_create, nullptr);
/// std::vector<float> gradients(1000);
/// auto request = fusecomm::cpp::AllReduce(comm.get(), gradients, gradients, FUSECOMM_SUM);
/// fusecomm::cpp::Wait(std::move(request));
/// @endcode
#pragma once

#include <complex>
#include <exception>
#include <iterator>
#include <memory>
#include <stdexcept>
#include <tuple>
#include <type_traits>

#include "fusecomm.h"

namespace fusecomm::cpp {

/// The failure of a call. what() is the message of fusecomm_last_error().
class Error : public std::runtime_error {
 public:
  /// Makes an error.
  /// @param status,message What status() and what() will return.
  Error(fusecomm_status status, const char* message)
      : std::runtime_error(message), status_(status) {}
  /// Returns the status of the call.
  fusecomm_status status() const { return status_; }

 private:
  fusecomm_status status_;
};

/// Throws an Error unless a call has succeeded.
/// @param status What a C function has just returned on this thread.
inline void Check(fusecomm_status status) {
  if (status != FUSECOMM_OK) throw Error(status, fusecomm_last_error());
}

/// Returns a zeroed struct of the C ABI with its `struct_size` set.
template <typename Struct>
Struct Sized() {
  Struct sized{};
  sized.struct_size = sizeof(sized);
  return sized;
}

/// The deleter of a Handle. It waits for pending work, whose buffers usually go out of scope too.
/// While an exception unwinds, the peers may be waiting for this rank. So after a second of that,
/// all of its communicators with pending work are aborted.
class Destroy {
 public:
  /// Destroys a handle, or waits for it if it is a request. A failure is ignored.
  /// @param handle Any handle of the C ABI.
  template <typename Opaque>
  void operator()(Opaque* handle) const {
    if (std::uncaught_exceptions() <= exceptions_) return End(handle);
    int (*check)(void*) = nullptr;
    void* context = nullptr;
    fusecomm_get_interrupt_check(&check, &context);
    int checks_left = 10;
    fusecomm_set_interrupt_check([](void* left) { return --*static_cast<int*>(left) <= 0 ? 1 : 0; },
                                 &checks_left);
    End(handle);
    fusecomm_set_interrupt_check(check, context);
  }

 private:
  static void End(fusecomm_comm* comm) { fusecomm_comm_destroy(comm); }
  static void End(fusecomm_exchange* exchange) { fusecomm_exchange_destroy(exchange); }
  static void End(fusecomm_grid* grid) { fusecomm_grid_destroy(grid); }
  static void End(fusecomm_listener* listener) { fusecomm_listener_destroy(listener); }
  static void End(fusecomm_pipeline* pipeline) { fusecomm_pipeline_destroy(pipeline); }
  static void End(fusecomm_plan* plan) { fusecomm_plan_destroy(plan); }
  static void End(fusecomm_queue* queue) { fusecomm_queue_destroy(queue); }
  static void End(fusecomm_request* request) { fusecomm_wait(request); }
  static void End(fusecomm_snapshots* snapshots) { fusecomm_snapshots_destroy(snapshots); }
  static void End(fusecomm_sync* sync) { fusecomm_sync_destroy(sync); }

  int exceptions_ = std::uncaught_exceptions();
};

/// Owns a handle of the C ABI.
template <typename Opaque>
using Handle = std::unique_ptr<Opaque, Destroy>;
using Comm = Handle<fusecomm_comm>;            ///< Owns a fusecomm_comm.
using Exchange = Handle<fusecomm_exchange>;    ///< Owns a fusecomm_exchange.
using Grid = Handle<fusecomm_grid>;            ///< Owns a fusecomm_grid.
using Listener = Handle<fusecomm_listener>;    ///< Owns a fusecomm_listener.
using Pipeline = Handle<fusecomm_pipeline>;    ///< Owns a fusecomm_pipeline.
using Plan = Handle<fusecomm_plan>;            ///< Owns a fusecomm_plan.
using Queue = Handle<fusecomm_queue>;          ///< Owns a fusecomm_queue.
using Request = Handle<fusecomm_request>;      ///< Owns a fusecomm_request.
using Snapshots = Handle<fusecomm_snapshots>;  ///< Owns a fusecomm_snapshots.
using Sync = Handle<fusecomm_sync>;            ///< Owns a fusecomm_sync.

/// Calls a function whose last parameter is its result, and returns that. Throws if it fails.
/// @param function A function of the C ABI, such as fusecomm_comm_get_info().
/// @param arguments All its arguments but the last.
template <typename... Parameters, typename... Arguments>
auto Get(fusecomm_status (*function)(Parameters...), Arguments... arguments) {
  using Last = std::tuple_element_t<sizeof...(Parameters) - 1, std::tuple<Parameters...>>;
  using Result = std::remove_pointer_t<Last>;
  Result result{};
  if constexpr (std::is_class_v<Result>) result.struct_size = sizeof(result);
  Check(function(arguments..., &result));
  return result;
}

/// Like Get(), for a function whose result is a new handle. Returns a Handle that owns it.
/// @param function A function of the C ABI, such as fusecomm_comm_create().
/// @param arguments All its arguments but the last.
template <typename Function, typename... Arguments>
auto Create(Function function, Arguments... arguments) {
  auto* created = Get(function, arguments...);
  return Handle<std::remove_pointer_t<decltype(created)>>(created);
}

/// Waits for an operation, and throws if it has failed.
/// @param request Its request, which is used up.
inline void Wait(Request request) { Check(fusecomm_wait(request.release())); }

/// Returns whether an operation is complete, and throws if it has failed.
/// @param request Its request.
inline bool Test(const Request& request) { return Get(fusecomm_test, request.get()) != 0; }

/// Withdraws recvs, and returns whether that was in time. Waiting for them then throws.
/// @param request Their request.
inline bool Cancel(const Request& request) { return Get(fusecomm_cancel, request.get()) != 0; }

/// The deleter of an Allocation.
struct Free {
  /// Frees bucket memory.
  /// @param data Its address.
  void operator()(void* data) const { fusecomm_free(comm, data); }
  fusecomm_comm* comm;  ///< The communicator that allocated it.
};
/// Owns bucket memory, which must go before its communicator does.
using Allocation = std::unique_ptr<void, Free>;

/// Allocates bucket memory. Collective.
/// @param comm,bytes As for fusecomm_alloc().
/// @param memory Where to allocate it.
inline Allocation Allocate(fusecomm_comm* comm, size_t bytes,
                           fusecomm_memory memory = FUSECOMM_HOST) {
  auto options = Sized<fusecomm_alloc_options>();
  options.memory = memory;
  return {Get(fusecomm_alloc, comm, bytes, &options), Free{comm}};
}

// ---- Typed calls. Each starts, and returns its request. collectives.h has the rules. ----

/// Returns the dtype of the element type `T`.
template <typename T>
constexpr fusecomm_dtype DTypeOf() {
  if constexpr (std::is_same_v<T, float>) {
    return FUSECOMM_FLOAT32;
  } else if constexpr (std::is_same_v<T, double>) {
    return FUSECOMM_FLOAT64;
  } else if constexpr (std::is_same_v<T, std::complex<float>>) {
    return FUSECOMM_COMPLEX64;
  } else if constexpr (std::is_same_v<T, std::complex<double>>) {
    return FUSECOMM_COMPLEX128;
  } else if constexpr (std::is_same_v<T, bool>) {
    return FUSECOMM_BOOL;
  } else {
    static_assert((std::is_integral_v<T> || std::is_enum_v<T>) && sizeof(T) <= 8, "no dtype");
    constexpr bool kSigned = std::is_signed_v<T>;
    if (sizeof(T) == 1) return kSigned ? FUSECOMM_INT8 : FUSECOMM_UINT8;
    if (sizeof(T) == 2) return kSigned ? FUSECOMM_INT16 : FUSECOMM_UINT16;
    if (sizeof(T) == 4) return kSigned ? FUSECOMM_INT32 : FUSECOMM_UINT32;
    return kSigned ? FUSECOMM_INT64 : FUSECOMM_UINT64;
  }
}

namespace detail {

template <typename Range>
using Element = std::decay_t<decltype(*std::data(std::declval<Range&>()))>;

// Calls `function` with the count of one part. `in` has `in_parts` of those, and `out` `out_parts`.
template <typename Function, typename In, typename Out, typename... Rest>
Request Start(Function function, fusecomm_comm* comm, const In& in, size_t in_parts, Out& out,
              size_t out_parts, Rest... rest) {
  static_assert(std::is_same_v<Element<const In>, Element<Out>>, "in and out differ in type");
  const size_t count = in_parts > 0 ? std::size(in) / in_parts : std::size(out) / out_parts;
  if (std::size(in) != count * in_parts || std::size(out) != count * out_parts)
    throw Error(FUSECOMM_INVALID_ARGUMENT,
                "the sizes of in and out do not fit each other and the ranks");
  return Create(function, comm, std::data(in), std::data(out), count, DTypeOf<Element<Out>>(),
                rest...);
}

inline size_t Ranks(fusecomm_comm* comm) { return comm != nullptr ? fusecomm_comm_size(comm) : 1; }

template <typename Range>
size_t RootsParts(fusecomm_comm* comm, const Range& range, int root) {
  return fusecomm_comm_rank(comm) == root || std::size(range) > 0 ? Ranks(comm) : 0;
}

}  // namespace detail

/// A call's options, or nullptr.
using CallOptions = const fusecomm_call_options*;

/// Starts fusecomm_all_reduce().
/// @param comm The communicator.
/// @param in This rank's elements, in a vector, an array or a span.
/// @param out Receives the result. It has the size of `in`, and may be `in`.
/// @param op How to combine the elements.
/// @param options The call's options.
template <typename In, typename Out>
Request AllReduce(fusecomm_comm* comm, const In& in, Out&& out, fusecomm_op op,
                  CallOptions options = nullptr) {
  return detail::Start(fusecomm_all_reduce, comm, in, 1, out, 1, op, options);
}

/// Starts fusecomm_reduce().
/// @param out Receives the result on the root. On the other ranks it may be empty.
/// @param root The rank that gets the result.
/// @param comm,in,op,options As for AllReduce().
template <typename In, typename Out>
Request Reduce(fusecomm_comm* comm, const In& in, Out&& out, fusecomm_op op, int root,
               CallOptions options = nullptr) {
  return detail::Start(fusecomm_reduce, comm, in, 1, out,
                       fusecomm_comm_rank(comm) == root || std::size(out) > 0 ? 1 : 0, op, root,
                       options);
}

/// Starts fusecomm_reduce_scatter().
/// @param in A part for each rank, each of the size of `out`.
/// @param out Receives this rank's part of the result.
/// @param comm,op,options As for AllReduce().
template <typename In, typename Out>
Request ReduceScatter(fusecomm_comm* comm, const In& in, Out&& out, fusecomm_op op,
                      CallOptions options = nullptr) {
  return detail::Start(fusecomm_reduce_scatter, comm, in, detail::Ranks(comm), out, 1, op, options);
}

/// Starts fusecomm_all_gather().
/// @param in This rank's part.
/// @param out Receives every rank's part, in rank order.
/// @param comm,options As for AllReduce().
template <typename In, typename Out>
Request AllGather(fusecomm_comm* comm, const In& in, Out&& out, CallOptions options = nullptr) {
  return detail::Start(fusecomm_all_gather, comm, in, 1, out, detail::Ranks(comm), options);
}

/// Starts fusecomm_gather().
/// @param in This rank's part.
/// @param out Receives every rank's part on the root. On the other ranks it may be empty.
/// @param root The rank that gets the parts.
/// @param comm,options As for AllReduce().
template <typename In, typename Out>
Request Gather(fusecomm_comm* comm, const In& in, Out&& out, int root,
               CallOptions options = nullptr) {
  return detail::Start(fusecomm_gather, comm, in, 1, out, detail::RootsParts(comm, out, root), root,
                       options);
}

/// Starts fusecomm_scatter().
/// @param in A part for each rank, on the root. On the other ranks it may be empty.
/// @param out Receives this rank's part.
/// @param root The rank that has the parts.
/// @param comm,options As for AllReduce().
template <typename In, typename Out>
Request Scatter(fusecomm_comm* comm, const In& in, Out&& out, int root,
                CallOptions options = nullptr) {
  return detail::Start(fusecomm_scatter, comm, in, detail::RootsParts(comm, in, root), out, 1, root,
                       options);
}

/// Starts fusecomm_alltoall().
/// @param in An equal part for each rank.
/// @param out Receives a part from each rank.
/// @param comm,options As for AllReduce().
template <typename In, typename Out>
Request AllToAll(fusecomm_comm* comm, const In& in, Out&& out, CallOptions options = nullptr) {
  return detail::Start(fusecomm_alltoall, comm, in, detail::Ranks(comm), out, detail::Ranks(comm),
                       options);
}

/// Starts fusecomm_broadcast().
/// @param data The root's elements, which overwrite those of the other ranks.
/// @param root The rank that has them.
/// @param comm,options As for AllReduce().
template <typename Data>
Request Broadcast(fusecomm_comm* comm, Data&& data, int root, CallOptions options = nullptr) {
  return detail::Start(fusecomm_broadcast, comm, data, 1, data, 1, root, options);
}

/// Starts fusecomm_send().
/// @param data The elements to send.
/// @param comm,peer,tag,options As for fusecomm_send().
template <typename Data>
Request Send(fusecomm_comm* comm, const Data& data, int peer, int64_t tag,
             CallOptions options = nullptr) {
  return Create(fusecomm_send, comm, std::data(data), std::size(data),
                DTypeOf<detail::Element<const Data>>(), peer, tag, options);
}

/// Starts fusecomm_recv().
/// @param data Receives the elements.
/// @param comm,peer,tag,receipt,options As for fusecomm_recv().
template <typename Data>
Request Recv(fusecomm_comm* comm, Data&& data, int peer, int64_t tag,
             fusecomm_receipt* receipt = nullptr, CallOptions options = nullptr) {
  return Create(fusecomm_recv, comm, std::data(data), std::size(data),
                DTypeOf<detail::Element<Data>>(), peer, tag, receipt, options);
}

}  // namespace fusecomm::cpp
