// An aborted collective ends like a good one, and the stream goes on with its NaNs. This
// flag tells both the host and later kernels.
#pragma once

#include <list>
#include <memory>

#include "comm/memory/cuda/driver.h"
#include "comm/os/mutex.h"

namespace fusecomm::cuda {

// Lasts as long as the process.
class FailureFlag {
 public:
  // Needs the GPU to be current.
  absl::Status Open(const Driver& driver);

  // The flag stays up for as long as the result, or any other, lives.
  std::shared_ptr<void> Raise(const absl::Status& failure);

  absl::Status status() const;
  // 1 or 0. It lies in the host's memory, so that raising it needs no stream.
  const float* on_device() const { return on_device_; }

 private:
  float* on_host_ = nullptr;
  float* on_device_ = nullptr;
  mutable Mutex mutex_;
  std::list<absl::Status> failures_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace fusecomm::cuda
