// collectives.h and request.h.
#include "python/src/handles.h"

namespace fusecomm::python {
namespace {

struct CallOptions {
  std::string label;
  Stream stream;
  double timeout;
  bool allows_shorter = false;
};

using Counts = std::vector<size_t>;
struct Receipt {
  DType dtype;
  fusecomm_receipt got{};
};

// `function` takes the options and where the request goes, as every operation does last.
template <typename Function, typename... Arguments>
std::optional<Request> Start(const CallOptions* given, bool async_op, Function function,
                             const Comm& comm, Arguments... arguments) {
  auto options = cpp::Sized<fusecomm_call_options>();
  if (given != nullptr) {
    Locate(options, given->stream);
    options.label = given->label.c_str();
    options.timeout_seconds = given->timeout;
    options.same_dtype = 1;
    options.same_count = given->allows_shorter ? 0 : 1;
  }
  fusecomm_request* request = nullptr;
  Call(function, comm.get(), arguments..., &options, async_op ? &request : nullptr);
  return Request::IfAny(request);
}

struct Root {
  using Given = const Integer&;
  static int ToC(Given root) { return root.As<int>("root"); }
};
struct Data {
  using Given = Address;
  static void* ToC(Given address) { return PointerOf(address); }
};
struct Parts {
  using Given = const Counts&;
  static const size_t* ToC(Given counts) { return counts.data(); }
};
template <typename Value, typename InC>
struct Plain {
  using Given = Value;
  static InC ToC(Given value) { return static_cast<InC>(value); }
};
using Count = Plain<size_t, size_t>;
using Type = Plain<DType, fusecomm_dtype>;
using Reduction = Plain<Op, fusecomm_op>;

// Each of `Parameters` says what Python gives, and converts it.
template <auto kFunction, typename... Parameters>
void Define(nb::class_<Comm>& comm, const char* name, auto... names) {
  comm.def(
      name,
      [](const Comm& self, typename Parameters::Given... given, bool async_op,
         const CallOptions* options) {
        return Start(options, async_op, kFunction, self, Parameters::ToC(given)...);
      },
      names..., "async_op"_a = false, "options"_a = nb::none());
}

std::optional<DType> DTypeOf(const Py_buffer& buffer) {
  const std::string_view format = buffer.format;
  if (format == "f") return DType{FUSECOMM_FLOAT32};
  if (format == "d") return DType{FUSECOMM_FLOAT64};
  if (format == "e") return DType{FUSECOMM_FLOAT16};
  if (format == "i") return DType{FUSECOMM_INT32};
  if (format == "l" && buffer.itemsize == sizeof(int64_t)) return DType{FUSECOMM_INT64};
  return std::nullopt;
}

// Describing an array in Python takes several times as long as a small all-reduce does.
bool TryAllReduce(const Comm& comm, nb::handle array, Op op) {
  Py_buffer buffer;
  constexpr int kDense = PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE | PyBUF_FORMAT;
  if (PyObject_GetBuffer(array.ptr(), &buffer, kDense) != 0) {
    PyErr_Clear();
    return false;
  }
  const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release(&buffer, PyBuffer_Release);
  const std::optional<DType> dtype = DTypeOf(buffer);
  if (!dtype) return false;
  Call(fusecomm_all_reduce, comm.get(), buffer.buf, buffer.buf, buffer.len / buffer.itemsize,
       Type::ToC(*dtype), Reduction::ToC(op), nullptr, nullptr);
  return true;
}

void WaitAll(const std::vector<Request*>& given) {
  std::vector<fusecomm_request*> requests(given.size());
  std::ranges::transform(given, requests.begin(),
                         [](Request* each) { return each->handle.release(); });
  fusecomm_status status = FUSECOMM_OK;
  for (size_t ended = 0, index = 0; ended < requests.size() && status == FUSECOMM_OK; ++ended)
    status = WithoutGil(fusecomm_wait_any, requests.data(), requests.size(), &index);
  std::ranges::for_each(requests, fusecomm_request_release);
  Check(status);
}

void BindRequest(nb::module_& module) {
  nb::class_<Request>(module, "Request")
      .def(
          "wait", [](Request& self) { Call(fusecomm_wait, self.handle.release()); },
          "It ends the handle.")
      .def(
          "wait_for",
          [](const Request& self, double seconds) {
            const fusecomm_status status =
                WithoutGil(fusecomm_wait_for, self.handle.get(), seconds);
            Check(status == FUSECOMM_PENDING ? FUSECOMM_OK : status);
            return status == FUSECOMM_OK;
          },
          "seconds"_a, "Whether it has completed.")
      .def(
          "has_ended",
          [](const Request& self) {
            int done = 0;
            WithoutGil(fusecomm_test, self.handle.get(), &done);
            return done != 0;
          },
          "Never blocks or raises.")
      .def(
          "stream_wait",
          [](const Request& self, Address stream) {
            Call(fusecomm_stream_wait, self.handle.get(), PointerOf(stream));
          },
          "stream"_a)
      .def("lend", [](const Request& self) -> nb::object {
        return nb::capsule(self.handle.get(), kRequestCapsule);
      });
  module.def("wait_all", WaitAll, "requests"_a,
             "The first failure ends the wait, and all handles.");
}

}  // namespace

void BindCollectives(nb::module_& module, nb::class_<Comm>& comm) {
  BindRequest(module);
  nb::class_<CallOptions>(module, "CallOptions")
      .def(nb::init<std::string, Stream, double>(), "label"_a, "stream"_a = nb::none(),
           "timeout"_a = 0.0);
  nb::class_<Receipt>(module, "Receipt")
      .def(nb::init<DType>(), "dtype"_a, "It must live until its recv has ended.")
      .def_prop_ro("source", [](const Receipt& self) { return self.got.source; })
      .def_prop_ro("count", [](const Receipt& self) {
        return self.got.bytes / fusecomm_dtype_bytes(Type::ToC(self.dtype));
      });

  constexpr nb::arg kSource("source");
  constexpr nb::arg kOut("out");
  constexpr nb::arg kCount("count");
  constexpr nb::arg kCounts("counts");
  constexpr nb::arg kDType("dtype");
  constexpr nb::arg kOp("op");
  constexpr nb::arg kRoot("root");
  Define<fusecomm_all_reduce, Data, Data, Count, Type, Reduction>(comm, "all_reduce", kSource, kOut,
                                                                  kCount, kDType, kOp);
  Define<fusecomm_reduce, Data, Data, Count, Type, Reduction, Root>(comm, "reduce", kSource, kOut,
                                                                    kCount, kDType, kOp, kRoot);
  Define<fusecomm_reduce_scatter, Data, Data, Count, Type, Reduction>(
      comm, "reduce_scatter", kSource, kOut, kCount, kDType, kOp);
  Define<fusecomm_reduce_scatterv, Data, Data, Parts, Type, Reduction>(
      comm, "reduce_scatterv", kSource, kOut, kCounts, kDType, kOp);
  Define<fusecomm_all_gather, Data, Data, Count, Type>(comm, "all_gather", kSource, kOut, kCount,
                                                       kDType);
  Define<fusecomm_all_gatherv, Data, Data, Parts, Type>(comm, "all_gatherv", kSource, kOut, kCounts,
                                                        kDType);
  Define<fusecomm_broadcast, Data, Data, Count, Type, Root>(comm, "broadcast", kSource, kOut,
                                                            kCount, kDType, kRoot);
  Define<fusecomm_gather, Data, Data, Count, Type, Root>(comm, "gather", kSource, kOut, kCount,
                                                         kDType, kRoot);
  Define<fusecomm_scatter, Data, Data, Count, Type, Root>(comm, "scatter", kSource, kOut, kCount,
                                                          kDType, kRoot);
  Define<fusecomm_alltoall, Data, Data, Count, Type>(comm, "alltoall", kSource, kOut, kCount,
                                                     kDType);
  Define<fusecomm_alltoallv, Data, Parts, Data, Parts, Type>(
      comm, "alltoallv", kSource, "send_counts"_a, kOut, "recv_counts"_a, kDType);
  Define<fusecomm_barrier>(comm, "barrier");
  comm.def(
          "send",
          [](const Comm& self, Address data, size_t count, DType dtype, const Integer& peer,
             const Integer& tag, bool async_op) {
            return Start(nullptr, async_op, fusecomm_send, self, PointerOf(data), count,
                         Type::ToC(dtype), peer.As<int>("peer"), tag.As<int64_t>("tag"));
          },
          "data"_a, kCount, kDType, "peer"_a, "tag"_a, "async_op"_a)
      .def(
          "recv",
          [](const Comm& self, Address data, size_t count, Receipt& receipt, const Integer& peer,
             const Integer& tag, bool allow_shorter, bool async_op) {
            const CallOptions options{.allows_shorter = allow_shorter};
            return Start(&options, async_op, fusecomm_recv, self, PointerOf(data), count,
                         Type::ToC(receipt.dtype), peer.As<int>("peer"), tag.As<int64_t>("tag"),
                         &receipt.got);
          },
          "data"_a, kCount, "receipt"_a, "peer"_a, "tag"_a, "allow_shorter"_a, "async_op"_a)
      .def("try_all_reduce", TryAllReduce,
           "In place and blocking. False, with no effect, unless the array is dense, writable and "
           "of a common dtype.");
}

}  // namespace fusecomm::python
