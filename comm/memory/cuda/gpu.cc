#include "comm/memory/cuda/gpu.h"

#include <pthread.h>

#include <future>
#include <map>
#include <numeric>
#include <thread>

#include "comm/core/text.h"
#include "comm/os/clock.h"

namespace fusecomm::cuda {

namespace {

struct Opened {
  Mutex mutex;
  std::map<int, std::unique_ptr<Gpu>> gpus ABSL_GUARDED_BY(mutex);
};

Opened& AllOpened() {
  static Opened* all = [] {
    // A child can use none of its parent's, whose lock may be held.
    pthread_atfork(nullptr, nullptr, [] { new (&AllOpened()) Opened; });
    return new Opened;
  }();
  return *all;
}

}  // namespace

Gpu* Gpu::Find(int ordinal) {
  Opened& all = AllOpened();
  const MutexLock lock(all.mutex);
  return all.gpus.contains(ordinal) ? all.gpus[ordinal].get() : nullptr;
}

absl::StatusOr<Gpu*> Gpu::Get(int ordinal) {
  FUSECOMM_ASSIGN_OR_RETURN(const Driver* driver, Driver::Get());
  if (ordinal < 0 || ordinal >= driver->gpus) {
    return Invalid("there is no GPU ", ordinal, "; this process sees ", driver->gpus);
  }
  Opened& all = AllOpened();
  const MutexLock lock(all.mutex);
  auto& opened = all.gpus;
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
  FUSECOMM_RETURN_IF_ERROR(failure_flag_.Open(driver_));
  const MutexLock lock(sums_mutex_);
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

// Events are recycled, so that a steady step creates none.
class Gpu::PooledEvent final : public StreamEvent {
 public:
  PooledEvent(Gpu& gpu, Event event) : gpu_(gpu), event_(event) {}
  ~PooledEvent() override {
    const MutexLock lock(gpu_.events_mutex_);
    gpu_.spare_events_.push_back(event_);
  }

  absl::StatusOr<bool> HasPassed() const override {
    const Scope scope(gpu_);
    const int result = gpu_.driver_.cuEventQuery(event_);
    if (result != kNotReady) FUSECOMM_RETURN_IF_ERROR(gpu_.driver_.Check("go on", result));
    return result == 0;
  }

  absl::Status Order(Stream stream) const override {
    const Scope scope(gpu_);
    return gpu_.driver_.Check("make a stream wait",
                              gpu_.driver_.cuStreamWaitEvent(stream, event_, 0));
  }

 private:
  Gpu& gpu_;
  Event event_;
};

absl::StatusOr<std::unique_ptr<StreamEvent>> Gpu::Record(Stream stream) {
  Event event = nullptr;
  if (const MutexLock lock(events_mutex_); !spare_events_.empty()) {
    event = spare_events_.back();
    spare_events_.pop_back();
  }
  if (event == nullptr)
    FUSECOMM_RETURN_IF_ERROR(
        driver_.Check("create an event", driver_.cuEventCreate(&event, kDisableTiming)));
  auto pooled = std::make_unique<PooledEvent>(*this, event);
  FUSECOMM_RETURN_IF_ERROR(driver_.Check("record an event (is the stream one of this GPU?)",
                                         driver_.cuEventRecord(event, stream)));
  return pooled;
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

absl::StatusOr<bool> Gpu::IsCapturing(Stream stream) const {
  int capturing = 0;
  FUSECOMM_RETURN_IF_ERROR(
      driver_.Check("use the stream", driver_.cuStreamIsCapturing(stream, &capturing)));
  return capturing != 0;
}

// cuCtxSynchronize would ruin a graph that any thread is capturing, and CUDA cannot be asked
// whether one is. Freeing waits for the GPU too, and in a Scope leaves captures alone. But it may
// keep other threads out of CUDA, so it first looks for a moment when no peer is waited for.
void Gpu::AwaitIdle() const {
  const auto rest = [] { std::this_thread::sleep_for(std::chrono::milliseconds(1)); };
  for (const Time end = Now() + std::chrono::seconds(10); guards_.is_busy() && Now() < end;) rest();
  if (void* token = nullptr; driver_.cuMemAlloc_v2(&token, 1) == 0) {
    driver_.cuMemFree_v2(token);
    return;
  }
  while (driver_.cuCtxSynchronize() == kCapturing) rest();
}

void Gpu::ReleaseWhenIdle(std::function<void()> release) const {
  constexpr std::chrono::milliseconds kLongestWait(500);
  ++releases_;
  std::packaged_task<void()> task([this, release = std::move(release)]() mutable {
    const Scope scope(*this);
    AwaitIdle();
    std::exchange(release, nullptr)();
    --releases_;
  });
  const std::future<void> released = task.get_future();
  std::thread(std::move(task)).detach();
  released.wait_for(kLongestWait);
}

bool Gpu::AwaitReleases() const {
  if (releases_ == 0) return false;
  for (const Time deadline = Now() + std::chrono::seconds(30); releases_ > 0 && Now() < deadline;)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return true;
}

absl::StatusOr<std::shared_ptr<std::byte>> Gpu::Allocate(size_t bytes) const {
  const Scope scope(*this);
  void* data = nullptr;
  const auto allocate = [&] { return driver_.cuMemAlloc_v2(&data, std::max<size_t>(bytes, 1)); };
  int result = allocate();
  if (result == kOutOfMemory && AwaitReleases()) result = allocate();
  FUSECOMM_RETURN_IF_ERROR(driver_.Check("allocate " + FormatBytes(bytes), result));
  return std::shared_ptr<std::byte>(static_cast<std::byte*>(data), [this](std::byte* owned) {
    ReleaseWhenIdle([this, owned] { driver_.cuMemFree_v2(owned); });
  });
}

absl::Status Gpu::Copy(const CopyList& copies, Stream stream) const {
  const Scope scope(*this);
  return launcher_->Copy(copies, {}, stream);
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
  const MutexLock lock(sums_mutex_);
  std::vector<double> sums(kSquareSums);
  const size_t bytes = std::span(sums).size_bytes();
  FUSECOMM_RETURN_IF_ERROR(
      driver_.Check("zero memory", driver_.cuMemsetD8Async(sums_.get(), 0, bytes, stream)));
  FUSECOMM_RETURN_IF_ERROR(launcher_->AddSquares(ranges, sums_.get(), stream));
  FUSECOMM_RETURN_IF_ERROR(CopyNow(sums.data(), sums_.get(), bytes, stream));
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace fusecomm::cuda
