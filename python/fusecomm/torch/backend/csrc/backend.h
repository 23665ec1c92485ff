// The torch.distributed backend "fusecomm".
#pragma once

#include <map>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "calls.h"
#include "gloo_layout.h"
#include "pool.h"
#include "work.h"

namespace fusecomm::pytorch {

// Without `override`, since not every release of PyTorch has every one of these.
// NOLINTBEGIN(modernize-use-override)
struct GroupOptions : c10d::Backend::Options {
  GroupOptions(fusecomm_sharp its_sharp, bool is_reproducible, std::string name = "fusecomm")
      : Options(std::move(name)), sharp(its_sharp), reproducible(is_reproducible) {}

  c10::intrusive_ptr<Options> clone() const { return c10::make_intrusive<GroupOptions>(*this); }

  fusecomm_sharp sharp;
  bool reproducible;
};

class Backend final : public c10d::Backend {
 public:
  using Handle = c10::intrusive_ptr<c10d::Work>;
  using TensorLists = std::vector<Tensors>;

  // Owns `comm`. Without `has_gpu`, CUDA tensors go through the host, as they do in Gloo.
  Backend(std::string name, fusecomm_comm* comm, int rank, int size,
          std::chrono::milliseconds timeout, bool reproducible, bool has_gpu);
  ~Backend();

  fusecomm_comm* Comm() const;
  // Owns `comm`, and gives its rank and size to itself and to `group`. No other thread may use
  // them.
  void Reconnect(c10d::ProcessGroup& group, fusecomm_comm* comm);

  const std::string getBackendName() const { return options_->backend; }
  c10::intrusive_ptr<Options> getBackendOptions() { return options_; }
  void setTimeout(std::chrono::milliseconds timeout) { options_->timeout = timeout; }
  void addEphemeralTimeout(const std::chrono::milliseconds& more) {
    const std::scoped_lock lock(mutex_);
    extra_timeout_ += more;
  }
  c10d::ErrorType getError();
  void setSequenceNumberForGroup() {}
  uint64_t getSequenceNumberForGroup() { return calls_; }
  void eagerConnectSingleDevice(at::Device device);
  bool supportsSplitting() const { return true; }
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options);
  bool supportsShrinking() const { return true; }
  c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<int64_t>& excluded, int flags,
                                           const c10::intrusive_ptr<Options>& options);
  bool supportsTensorAlloc(c10::DeviceIndex gpu) { return gpu < 0; }
  at::Tensor allocateTensor(long count, at::TensorOptions options) {
    return pool_->Allocate(Comm(), count, options);
  }
  void abort();
  void shutdown();
  // From now on, closing waits that long for pending work, without asking Python.
  static void FixPatience(double seconds);

  Handle allreduce(Tensors& tensors, const c10d::AllreduceOptions& options);
  Handle allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
    return allreduce(tensors, options);
  }
  Handle allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options);
  Handle reduce(Tensors& tensors, const c10d::ReduceOptions& options);
  Handle broadcast(Tensors& tensors, const c10d::BroadcastOptions& options);
  Handle allgather(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options);
  Handle _allgather_base(at::Tensor& output, at::Tensor& input,
                         const c10d::AllgatherOptions& options);
  Handle allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                             const c10d::AllgatherOptions& options);
  Handle allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::AllgatherOptions& options);
  Handle reduce_scatter(Tensors& outputs, TensorLists& inputs,
                        const c10d::ReduceScatterOptions& options);
  Handle _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                              const c10d::ReduceScatterOptions& options);
  Handle reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::ReduceScatterOptions& options);
  Handle gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options);
  Handle gather_single(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& options);
  Handle scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& options);
  Handle alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options);
  Handle alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                       std::vector<int64_t>& input_splits, const c10d::AllToAllOptions& options);
  Handle barrier(const c10d::BarrierOptions& options);
  void monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) {
    barrier(options)->wait();
  }

  Handle send(Tensors& tensors, int peer, int tag) { return Post(tensors, true, peer, tag); }
  Handle recv(Tensors& tensors, int peer, int tag) { return Post(tensors, false, peer, tag); }
  Handle recvAnysource(Tensors& tensors, int tag) {
    return Post(tensors, false, FUSECOMM_ANY_SOURCE, tag);
  }

  // NCCL needs the messages of batch_isend_irecv in one group. On a CPU each has a handle of its
  // own.
  bool supportsCoalescing() const { return has_gpu_; }
  void startCoalescing();
  Handle endCoalescing();

 private:
  template <typename Body>
  Handle Start(c10d::OpType type, std::chrono::milliseconds timeout, Body body);
  Handle Post(Tensors& tensors, bool is_send, int peer, int tag);
  c10::intrusive_ptr<Work> NewWork(c10d::OpType type, std::chrono::milliseconds timeout);
  fusecomm_status Close();
  fusecomm_comm* PairWith(int peer);

  GlooLayout for_ddp_logger_;
  // Recursive, since a future's callback may run inside a starting call and start another.
  std::recursive_mutex mutex_;
  std::mutex abort_mutex_;
  fusecomm_comm* comm_;
  std::map<int, fusecomm_comm*> pairs_;
  std::optional<at::Device> eager_device_;
  std::pair<c10::intrusive_ptr<c10d::Store>, c10::weak_intrusive_ptr<c10d::Backend>> last_split_{
      nullptr, c10::intrusive_ptr<c10d::Backend>()};
  c10::intrusive_ptr<Options> options_;
  const bool has_gpu_;
  std::shared_ptr<Pool> pool_ = std::make_shared<Pool>();
  uint64_t calls_ = 0;
  std::chrono::milliseconds extra_timeout_{};  // For the next call.
  c10::intrusive_ptr<Work> coalesced_;
  std::vector<fusecomm_message> coalesced_messages_;
};
// NOLINTEND(modernize-use-override)

}  // namespace fusecomm::pytorch
