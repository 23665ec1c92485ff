// What every binding needs at the boundary: errors, the GIL, and numbers that must fit.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>

#include "fusecomm.hpp"

namespace fusecomm::python {

namespace nb = nanobind;
using namespace nb::literals;

enum class DType : fusecomm_dtype {};
enum class Op : fusecomm_op {};

// Raises what a signal handler has raised during a wait, or else the library's error.
void Check(fusecomm_status status);

template <typename Function, typename... Arguments>
auto WithoutGil(Function function, Arguments... arguments) {
  const nb::gil_scoped_release released;
  return function(arguments...);
}

template <typename Function, typename... Arguments>
void Call(Function function, Arguments... arguments) {
  Check(WithoutGil(function, arguments...));
}

// Calls a function whose last parameter is its result, and returns that.
template <typename Result, typename Function, typename... Arguments>
Result Get(Function function, Arguments... arguments) {
  Result result{};
  if constexpr (std::is_class_v<Result>) result.struct_size = sizeof(result);
  Call(function, arguments..., &result);
  return result;
}

// Ending a handle may wait for peers, or for a callback that needs the GIL.
template <auto kDestroy>
struct DestroyWithoutGil {
  void operator()(auto* handle) const { WithoutGil(kDestroy, handle); }
};
template <typename Opaque, auto kDestroy>
using Handle = std::unique_ptr<Opaque, DestroyWithoutGil<kDestroy>>;

// Of memory or of a stream, as Tensor.data_ptr() and Stream.cuda_stream give it.
using Address = uintptr_t;
inline void* PointerOf(Address address) { return std::bit_cast<void*>(address); }
inline Address AddressOf(const void* pointer) { return std::bit_cast<Address>(pointer); }

// With a stream, the buffers are on a GPU.
using Stream = std::optional<Address>;
template <typename Options>
void Locate(Options& options, Stream stream) {
  options.memory = stream ? FUSECOMM_DEVICE : FUSECOMM_HOST;
  options.stream = PointerOf(stream.value_or(0));
}
inline int GpuOption(std::optional<int> ordinal) { return ordinal ? FUSECOMM_GPU(*ordinal) : 0; }

// The library's messages may quote bytes that are not UTF-8.
nb::str TextOf(const char* text);

// A user's integer, which is refused by its name if it does not fit.
struct Integer {
  template <typename Number>
  Number As(const char* name) const {
    Number number{};
    if (nb::try_cast(value, number)) return number;
    throw nb::value_error(nb::str("{} is {}, which is out of range").format(name, value).c_str());
  }

  nb::object value;
};

void BindBoundary(nb::module_& module);

}  // namespace fusecomm::python

// NOLINTBEGIN(readability-identifier-naming): nanobind names them.
template <>
struct nanobind::detail::type_caster<fusecomm::python::Integer> {
  NB_TYPE_CASTER(fusecomm::python::Integer, const_name("int"))

  bool from_python(handle given, uint8_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    value.value = steal(PyNumber_Index(given.ptr()));
    PyErr_Clear();
    return value.value.is_valid();
  }
};
// NOLINTEND(readability-identifier-naming)
