#include "pool.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

namespace fusecomm::pytorch {

at::Tensor Pool::Allocate(fusecomm_comm* comm, int64_t count, at::TensorOptions options) {
  constexpr size_t kSmallestBytes = 16 << 10;
  const size_t bytes = count * options.dtype().itemsize();
  const bool suits = options.device().is_cpu() && !options.pinned_memory() &&
                     bytes >= kSmallestBytes && getpid() == process_;
  void* const data = suits ? Take(comm, bytes) : nullptr;
  if (data == nullptr) return at::empty({count}, options);
  return at::from_blob(
      data, {count},
      [pool = shared_from_this(), bytes](void* owned) { pool->Return({owned, bytes}); }, options);
}

void* Pool::Take(fusecomm_comm* comm, size_t bytes) {
  const std::scoped_lock lock(mutex_);
  ++requests_of_size_[bytes];
  void* data = nullptr;
  // The latest is the likeliest to be in the cache.
  if (const auto found = std::ranges::find(spare_.rbegin(), spare_.rend(), bytes, &Block::bytes);
      found != spare_.rend()) {
    data = found->data;
    spare_.erase(std::next(found).base());
    spare_bytes_ -= bytes;
  } else if (fusecomm_alloc_local(comm, bytes, &data) != FUSECOMM_OK) {
    KeepAtMost(0);
    return nullptr;
  }
  used_bytes_ += bytes;
  peak_bytes_ = std::max(peak_bytes_, used_bytes_);
  return data;
}

void Pool::Return(Block block) {
  if (getpid() != process_) return;
  const std::scoped_lock lock(mutex_);
  used_bytes_ -= block.bytes;
  if (closed_ || requests_of_size_[block.bytes] == 1) {
    fusecomm_free_local(block.data);
    return;
  }
  spare_.push_back(block);
  spare_bytes_ += block.bytes;
  KeepAtMost(2 * peak_bytes_);
}

void Pool::KeepAtMost(size_t bytes) {
  for (; spare_bytes_ > bytes; spare_.pop_front()) {
    fusecomm_free_local(spare_.front().data);
    spare_bytes_ -= spare_.front().bytes;
  }
}

void Pool::Close() {
  if (getpid() != process_) return;
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  KeepAtMost(0);
}

}  // namespace fusecomm::pytorch
