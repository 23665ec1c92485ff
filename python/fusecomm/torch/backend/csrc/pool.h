// CPU tensors in a communicator's bucket memory, for the buffers of DDP and FSDP2.
#pragma once

#include <ATen/core/Tensor.h>
#include <unistd.h>

#include <list>
#include <map>
#include <mutex>

#include "fusecomm.h"

namespace fusecomm::pytorch {

// New bucket memory costs more than a step saves, so sizes that recur are kept.
class Pool : public std::enable_shared_from_this<Pool> {
 public:
  // An ordinary tensor if it is small, or if there is no bucket memory to be had.
  at::Tensor Allocate(fusecomm_comm* comm, int64_t count, at::TensorOptions options);
  // Tensors that are in use stay valid.
  void Close();

 private:
  struct Block {
    void* data;
    size_t bytes;
  };

  void* Take(fusecomm_comm* comm, size_t bytes);
  void Return(Block block);
  void KeepAtMost(size_t bytes);

  const pid_t process_ = getpid();
  std::mutex mutex_;
  std::list<Block> spare_;  // Oldest first.
  std::map<size_t, int> requests_of_size_;
  size_t spare_bytes_ = 0;
  size_t used_bytes_ = 0;
  size_t peak_bytes_ = 0;
  bool closed_ = false;
};

}  // namespace fusecomm::pytorch
