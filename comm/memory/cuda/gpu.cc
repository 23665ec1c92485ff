#include "comm/memory/cuda/gpu.h"

#include <map>
#include <numeric>

#include "comm/core/text.h"

namespace fusecomm::cuda {

absl::StatusOr<Gpu*> Gpu::Get(int ordinal) {
  FUSECOMM_ASSIGN_OR_RETURN(const Driver* driver, Driver::Get());
  if (ordinal < 0 || ordinal >= driver->gpus) {
    return Invalid("there is no GPU ", ordinal, "; this process sees ", driver->gpus);
  }
  static auto& mutex = *new std::mutex;
  static auto& opened = *new std::map<int, std::unique_ptr<Gpu>>;
  const std::scoped_lock lock(mutex);
  if (!opened.contains(ordinal)) {
    std::unique_ptr<Gpu> gpu(new Gpu(*driver, ordinal));
    FUSECOMM_RETURN_IF_ERROR(gpu->Open());
    opened[ordinal] = std::move(gpu);
  }
  return opened[ordinal].get();
}

absl::Status Gpu::Open() {
  int device = 0;
  FUSECOMM_RETURN_IF_ERROR(driver_.Check("find the GPU", driver_.cuDeviceGet(&device, ordinal_)));
  FUSECOMM_RETURN_IF_ERROR(
      driver_.Check("open the GPU", driver_.cuDevicePrimaryCtxRetain(&context_, device)));
  const Scope scope(*this);
  FUSECOMM_ASSIGN_OR_RETURN(launcher_, Launcher::Load(driver_));
  FUSECOMM_ASSIGN_OR_RETURN(sums_, Allocate(kSquareSums * sizeof(double)));
  return absl::OkStatus();
}

// In the default mode, polling an event would spoil a graph that another thread is capturing.
Gpu::Scope::Scope(const Gpu& gpu) : driver_(gpu.driver_) {
  driver_.cuCtxPushCurrent_v2(gpu.context_);
  driver_.cuThreadExchangeStreamCaptureMode(&capture_mode_);
}

Gpu::Scope::~Scope() {
  Context ours = nullptr;
  driver_.cuThreadExchangeStreamCaptureMode(&capture_mode_);
  driver_.cuCtxPopCurrent_v2(&ours);
}

void Gpu::Recycle::operator()(void* event) const {
  const std::scoped_lock lock(gpu->events_mutex_);
  gpu->spare_events_.push_back(event);
}

absl::StatusOr<Gpu::PooledEvent> Gpu::Record(Stream stream) {
  Event event = nullptr;
  if (const std::scoped_lock lock(events_mutex_); !spare_events_.empty()) {
    event = spare_events_.back();
    spare_events_.pop_back();
  }
  if (event == nullptr)
    FUSECOMM_RETURN_IF_ERROR(
        driver_.Check("create an event", driver_.cuEventCreate(&event, kDisableTiming)));
  PooledEvent pooled(event, {this});
  FUSECOMM_RETURN_IF_ERROR(driver_.Check("record an event (is the stream one of this GPU?)",
                                         driver_.cuEventRecord(event, stream)));
  return pooled;
}

absl::Status Gpu::Follow(Stream stream, Event event) const {
  return driver_.Check("make a stream wait", driver_.cuStreamWaitEvent(stream, event, 0));
}

absl::StatusOr<Stream> Gpu::CreateUrgentStream() const {
  int least = 0;
  int greatest = 0;
  Stream stream = nullptr;
  driver_.cuCtxGetStreamPriorityRange(&least, &greatest);
  FUSECOMM_RETURN_IF_ERROR(driver_.Check(
      "create a stream", driver_.cuStreamCreateWithPriority(&stream, kNonBlocking, greatest)));
  return stream;
}

absl::StatusOr<std::shared_ptr<std::byte>> Gpu::Allocate(size_t bytes) const {
  const Scope scope(*this);
  void* data = nullptr;
  FUSECOMM_RETURN_IF_ERROR(driver_.Check("allocate " + FormatBytes(bytes),
                                         driver_.cuMemAlloc_v2(&data, std::max<size_t>(bytes, 1))));
  return std::shared_ptr<std::byte>(static_cast<std::byte*>(data), [this](std::byte* owned) {
    const Scope freeing(*this);
    driver_.cuMemFree_v2(owned);
  });
}

absl::Status Gpu::CopyNow(void* target, const void* source, size_t bytes, Stream stream) const {
  const Scope scope(*this);
  if (bytes > 0)
    FUSECOMM_RETURN_IF_ERROR(
        driver_.Check("copy", driver_.cuMemcpyAsync(target, source, bytes, stream)));
  return driver_.Check("wait for a stream", driver_.cuStreamSynchronize(stream));
}

absl::StatusOr<double> Gpu::SumOfSquares(std::span<const Elements> ranges, Stream stream) {
  const Scope scope(*this);
  const std::scoped_lock lock(sums_mutex_);
  std::vector<double> sums(kSquareSums);
  const size_t bytes = std::span(sums).size_bytes();
  FUSECOMM_RETURN_IF_ERROR(
      driver_.Check("zero memory", driver_.cuMemsetD8Async(sums_.get(), 0, bytes, stream)));
  FUSECOMM_RETURN_IF_ERROR(launcher_->AddSquares(ranges, sums_.get(), stream));
  FUSECOMM_RETURN_IF_ERROR(CopyNow(sums.data(), sums_.get(), bytes, stream));
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace fusecomm::cuda
