// The CUDA driver's functions on the pretended GPU. Kernels run thread by thread on the host.
//
// DOUBLES_CUDA_VERSION is the driver's. With DOUBLES_FREE_LOCKS=1, no other call gets in while
// cuMemFree waits: "Any CUDA API call may block", says "API synchronization behavior".
#include <cuda.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <list>
#include <memory>
#include <span>
#include <utility>

#include "comm/memory/cuda/kernel_bodies.h"
#include "tests/doubles/device.h"

struct CUevent_st {
  CUstream stream = CUstream_st::Of(nullptr);
  size_t steps = 0;
  CUgraph capture = nullptr;
};

namespace fusecomm::doubles {
namespace {

constexpr int kGpus = 8;
constexpr int kUrgent = -5;
constexpr auto kKernels = std::to_array<std::string_view>(
    {"CopyShort", "CopyLong", "Reduce", "Squares", "GuardShort", "GuardLong"});

thread_local int pushed_contexts = 0;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
auto& graphs = *new std::list<CUgraph_st>;
int frees_under_way = 0;

std::unique_lock<std::mutex> EnterContext(const char* function) {
  if (pushed_contexts == 0) Misuse(std::string(function) + " was called without a current context");
  std::unique_lock lock = Enter(function);
  if (Variable("DOUBLES_FREE_LOCKS") == "1") WaitUntil([] { return frees_under_way == 0; });
  return lock;
}

int DriverVersion() {
  const std::string pretended(Variable("DOUBLES_CUDA_VERSION"));
  return pretended.empty() ? CUDA_VERSION : std::stoi(pretended);
}

// "Prohibited and Unhandled Operations" and "Invalidation" in the CUDA programming guide. Returns
// whether there were any.
bool InvalidateCaptures() {
  bool any = false;
  for (CUgraph_st& graph : graphs) {
    if (!graph.ended) any = graph.is_invalid = true;
  }
  return any;
}

void* PointerOf(CUdeviceptr address) { return std::bit_cast<void*>(address); }

void EnqueueNow(CUstream stream, const std::function<void()>& work) {
  Enqueue(stream, [work] {
    work();
    return true;
  });
}

template <typename Table>
std::shared_ptr<Table> ReachTable(const void* argument) {
  auto table = std::make_shared<Table>(*static_cast<const Table*>(argument));
  for (unsigned i = 0; i < table->head.entries; ++i) {
    cuda::TableEntry& entry = table->entries.at(i);
    entry.from = Reach(entry.from);
    entry.to = Reach(entry.to);
  }
  return table;
}

using Thread = std::function<void(cuda::Place)>;

template <typename Table>
Thread CopyKernel(void** arguments) {
  return [table = ReachTable<Table>(arguments[0])](cuda::Place place) {
    cuda::CopyThread(table->head, table->entries.data(), place);
  };
}

// Takes a copy of the arguments, as a launch does.
Thread BindKernel(std::string_view name, void** arguments) {
  if (name == "CopyShort") return CopyKernel<cuda::ShortTable>(arguments);
  if (name == "CopyLong") return CopyKernel<cuda::LongTable>(arguments);
  if (name == "Squares") {
    auto* const sums = reinterpret_cast<double*>(Reach(*static_cast<void**>(arguments[1])));
    return [table = ReachTable<cuda::ShortTable>(arguments[0]), sums](cuda::Place place) {
      cuda::SquaresThread(*table, sums, place);
    };
  }
  auto params = *static_cast<const cuda::ReduceParams*>(arguments[0]);
  params.own = Reach(params.own);
  params.cells = Reach(params.cells);
  params.out = Reach(params.out);
  return [params](cuda::Place place) { cuda::ReduceThread(params, place); };
}

template <typename Params>
Step GuardKernel(const void* argument) {
  const auto params = std::make_shared<Params>(*static_cast<const Params*>(argument));
  cuda::GuardHead& head = params->head;
  const auto reach = [](const uint32_t* word) { return reinterpret_cast<uint32_t*>(Reach(word)); };
  head = {reach(head.opened), reach(head.failed), reach(head.count), head.outputs};
  for (cuda::Bytes& output : std::span(params->outputs).first(head.outputs))
    output.data = Reach(output.data);
  return [params] {
    if (!cuda::MayPass(params->head)) return false;
    const bool has_failed = cuda::IsSet(params->head.failed);
    for (unsigned thread = 0; thread < cuda::kThreads && has_failed; ++thread)
      cuda::SpoilThread(params->head, params->outputs.data(), thread);
    cuda::CountPass(params->head);
    return true;
  };
}

template <typename T>
CUresult Give(T* result, T value) {
  *result = value;
  return CUDA_SUCCESS;
}

}  // namespace

extern "C" {

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return Give(version, DriverVersion()); }
CUresult cuDeviceGetCount(int* count) { return Give(count, kGpus); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return Give(device, ordinal); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  const auto lock = Enter("cuDevicePrimaryCtxRetain");
  TakeTime(1500);
  return Give(context, CUcontext{});
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return Give(mode, std::exchange(capture_mode, *mode));
}
CUresult cuGetErrorString(CUresult error, const char** text) {
  return Give<const char*>(
      text, error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "operation not permitted");
}
// A driver takes kernels from any nvcc of its major release ("CUDA Compatibility").
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return DriverVersion() / 1000 < CUDA_VERSION / 1000 ? CUDA_ERROR_INVALID_IMAGE
                                                      : Give(module, CUmodule{});
}
CUresult cuStreamDestroy(CUstream stream) { return CUDA_SUCCESS; }

CUresult cuCtxPushCurrent(CUcontext context) { return Give(&pushed_contexts, pushed_contexts + 1); }
CUresult cuCtxPopCurrent(CUcontext* context) { return Give(&pushed_contexts, pushed_contexts - 1); }

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return Give(greatest, kUrgent);
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  const auto lock = EnterContext("cuMemAlloc");
  *address = std::bit_cast<CUdeviceptr>(Allocate(bytes));
  return *address != 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemFree(CUdeviceptr address) {
  const auto lock = EnterContext("cuMemFree");
  // It is "potentially unsafe" (cuThreadExchangeStreamCaptureMode).
  if (capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL && InvalidateCaptures())
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  ++frees_under_way;
  WaitForDevice();
  --frees_under_way;
  Free(PointerOf(address));
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** data, size_t bytes, unsigned flags) {
  const auto lock = EnterContext("cuMemHostAlloc");
  return Give<void*>(data, Reach(Allocate(bytes)));
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* data, unsigned flags) {
  return Give(address, std::bit_cast<CUdeviceptr>(DevicePointerOf(data)));
}

CUresult cuCtxSynchronize() {
  const auto lock = EnterContext("cuCtxSynchronize");
  if (InvalidateCaptures()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  WaitForDevice();
  return CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  const auto lock = EnterContext("cuMemcpyAsync");
  const auto reach = [](void* pointer) { return IsOnDevice(pointer) ? Reach(pointer) : pointer; };
  EnqueueNow(stream, [=] { std::memcpy(reach(PointerOf(to)), reach(PointerOf(from)), bytes); });
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
  const auto lock = EnterContext("cuMemsetD8Async");
  EnqueueNow(stream, [=] { std::memset(Reach(PointerOf(to)), value, bytes); });
  return CUDA_SUCCESS;
}

// This is what loads the kernel, and so waits as a first launch otherwise would.
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  const auto lock = EnterContext("cuModuleGetFunction");
  WaitForDevice();
  const auto* const kernel = std::ranges::find(kKernels, name);
  return kernel == kKernels.end()
             ? CUDA_ERROR_NOT_FOUND
             : Give(function, reinterpret_cast<CUfunction>(const_cast<std::string_view*>(kernel)));
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                        unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** arguments, void** extra) {
  const auto lock = EnterContext("cuLaunchKernel");
  if (blocks == 0) return CUDA_ERROR_INVALID_VALUE;
  const std::string_view name = *reinterpret_cast<const std::string_view*>(function);
  if (name.starts_with("Guard")) {
    if (blocks != 1 || threads != cuda::kThreads) Misuse("a guard is one block");
    Enqueue(stream, name == "GuardShort" ? GuardKernel<cuda::ShortGuard>(arguments[0])
                                         : GuardKernel<cuda::LongGuard>(arguments[0]));
    return CUDA_SUCCESS;
  }
  // Last to first, since nothing may depend on the order of blocks.
  EnqueueNow(stream, [=, kernel = BindKernel(name, arguments)] {
    for (size_t block = blocks; block-- > 0;) {
      for (unsigned thread = 0; thread < threads; ++thread) kernel({block, blocks, thread});
    }
  });
  return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority) {
  const auto lock = EnterContext("cuStreamCreateWithPriority");
  *stream = CUstream_st::Create();
  return Give(&(*stream)->urgent, priority == kUrgent);
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  const auto lock = EnterContext("cuStreamBeginCapture");
  return Give(&stream->capture, &graphs.emplace_back(CUgraph_st{.streams = {stream}}));
}

CUresult cuStreamEndCapture(CUstream origin, CUgraph* graph) {
  const auto lock = EnterContext("cuStreamEndCapture");
  *graph = origin->capture;
  (*graph)->ended = true;
  CUresult result = (*graph)->is_invalid ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
  for (CUstream stream : (*graph)->streams) {
    if (stream != origin && stream->joined < stream->captured)
      result = CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
    stream->capture = nullptr;
    stream->captured = stream->joined = 0;
  }
  return result;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph,
                                     unsigned long long flags) {
  return Give(executable, reinterpret_cast<CUgraphExec>(graph));
}

CUresult cuGraphExecDestroy(CUgraphExec executable) { return CUDA_SUCCESS; }
CUresult cuGraphDestroy(CUgraph graph) { return CUDA_SUCCESS; }

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  const auto lock = EnterContext("cuGraphLaunch");
  for (const Step& step : reinterpret_cast<CUgraph>(executable)->steps) Enqueue(stream, step);
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  const auto lock = EnterContext("cuStreamIsCapturing");
  return Give(status, CUstream_st::Of(stream)->capture != nullptr ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                                                  : CU_STREAM_CAPTURE_STATUS_NONE);
}

CUresult cuStreamSynchronize(CUstream stream) {
  const auto lock = EnterContext("cuStreamSynchronize");
  stream = CUstream_st::Of(stream);
  if (stream->capture != nullptr) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  WaitUntil([stream, end = stream->end()] { return RunUntil(stream, end); });
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  static auto& events = *new std::list<CUevent_st>;
  const auto lock = EnterContext("cuEventCreate");
  return Give(event, &events.emplace_back());
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  const auto lock = EnterContext("cuEventRecord");
  stream = CUstream_st::Of(stream);
  return Give(event, {stream, stream->capture != nullptr ? stream->captured : stream->end(),
                      stream->capture});
}

CUresult cuEventQuery(CUevent event) {
  const auto lock = EnterContext("cuEventQuery");
  if (event->capture != nullptr) return CUDA_ERROR_CAPTURED_EVENT;
  return RunUntil(event->stream, event->steps) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

// Captures follow "Cross-stream Dependencies and Events" in the CUDA programming guide.
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  const auto lock = EnterContext("cuStreamWaitEvent");
  stream = CUstream_st::Of(stream);
  if (event->capture != nullptr) {
    if (event->capture->ended) return CUDA_ERROR_INVALID_VALUE;
    if (std::exchange(stream->capture, event->capture) == nullptr)
      event->capture->streams.push_back(stream);
    event->stream->joined = std::max(event->stream->joined, event->steps);
    return CUDA_SUCCESS;
  }
  if (stream->capture != nullptr) return CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
  // For showing that a test would notice.
  if (Variable("DOUBLES_DROP_STREAM_WAITS") == "1") return CUDA_SUCCESS;
  Enqueue(stream, [recorded = *event] { return RunUntil(recorded.stream, recorded.steps); });
  return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace fusecomm::doubles
