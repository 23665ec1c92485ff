// One GPU: its primary context, which the CUDA runtime and PyTorch use too, and our kernels in it.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "comm/memory/cuda/driver.h"
#include "comm/memory/cuda/failure_flag.h"
#include "comm/memory/cuda/guard.h"
#include "comm/memory/cuda/launcher.h"
#include "comm/memory/memory.h"
#include "comm/os/mutex.h"

namespace fusecomm::cuda {

// Any thread may use it, whatever its current context.
class Gpu final : public Memory {
 public:
  static absl::StatusOr<Gpu*> Get(int ordinal);
  // Null unless Get has opened it.
  static Gpu* Find(int ordinal);

  // Makes the GPU current for a scope.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu);
    Scope(const Scope&) = delete;
    ~Scope();

   private:
    const Driver& driver_;
    int capture_mode_ = kRelaxedCapture;
  };

  int ordinal() const override { return ordinal_; }
  bool free_may_block() const override { return true; }
  const Driver& driver() const { return driver_; }
  const Launcher& launcher() const { return *launcher_; }

  FailureFlag& failure_flag() { return failure_flag_; }
  Guards& guards() { return guards_; }

  // Runs `release` once all work that is on the GPU now has ended. That may need a peer, who may
  // need the caller; so it happens on another thread, for which this waits only a moment.
  void ReleaseWhenIdle(std::function<void()> release) const;
  // Returns whether there were such releases to wait for. For when memory has run out.
  bool AwaitReleases() const;

  // These three need a Scope.
  absl::StatusOr<bool> IsCapturing(Stream stream) const;
  absl::StatusOr<std::unique_ptr<StreamEvent>> Record(Stream stream);
  absl::StatusOr<Stream> CreateUrgentStream() const;

  absl::StatusOr<std::shared_ptr<std::byte>> Allocate(size_t bytes) const override;
  absl::Status Copy(const CopyList& copies, Stream stream) const override;
  // Between any two kinds of memory, after the stream's work. Returns when it is done.
  absl::Status CopyNow(void* target, const void* source, size_t bytes, Stream stream) const;
  absl::StatusOr<double> SumOfSquares(std::span<const Elements> ranges, Stream stream) override;

 private:
  class PooledEvent;

  Gpu(const Driver& driver, int ordinal) : driver_(driver), ordinal_(ordinal) {}
  absl::Status Open();
  void AwaitIdle() const;

  const Driver& driver_;
  const int ordinal_;
  Context context_ = nullptr;
  std::optional<Launcher> launcher_;
  FailureFlag failure_flag_;
  Guards guards_{driver_};
  mutable std::atomic<int> releases_ = 0;

  Mutex events_mutex_;
  std::vector<Event> spare_events_ ABSL_GUARDED_BY(events_mutex_);
  Mutex sums_mutex_;
  std::shared_ptr<std::byte> sums_ ABSL_GUARDED_BY(sums_mutex_);
};

}  // namespace fusecomm::cuda
