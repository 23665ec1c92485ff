#include "comm/memory/cuda/failure_flag.h"

#include <atomic>

namespace fusecomm::cuda {

absl::Status FailureFlag::Open(const Driver& driver) {
  FUSECOMM_RETURN_IF_ERROR(driver.AllocateMapped(sizeof(float), reinterpret_cast<void**>(&on_host_),
                                                 reinterpret_cast<void**>(&on_device_)));
  *on_host_ = 0;
  return absl::OkStatus();
}

std::shared_ptr<void> FailureFlag::Raise(const absl::Status& failure) {
  const MutexLock lock(mutex_);
  const auto entry = failures_.insert(failures_.end(), failure);
  std::atomic_ref<float>(*on_host_).store(1);
  return {this, [this, entry](void*) {
            const MutexLock lowering(mutex_);
            failures_.erase(entry);
            if (failures_.empty()) std::atomic_ref<float>(*on_host_).store(0);
          }};
}

absl::Status FailureFlag::status() const {
  const MutexLock lock(mutex_);
  return failures_.empty() ? absl::OkStatus() : failures_.front();
}

}  // namespace fusecomm::cuda
