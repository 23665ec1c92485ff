// A communicator's GPU side: it puts operations on its own stream, in order with the caller's.
#pragma once

#include <atomic>
#include <functional>

#include "comm/backend/nccl/collectives.h"
#include "comm/backend/nccl/session.h"
#include "comm/queue/operation_queue.h"
#include "sharp/verdict.h"

namespace fusecomm {

struct DeviceOperation : OwningOperation {
  template <typename Work>
  DeviceOperation(cuda::Gpu& on, const Work& work, const CallOptions& call_options)
      : OwningOperation(work, call_options), gpu(on) {
    enqueueing = true;
  }

  absl::Status OrderStream(void* stream) override;

  cuda::Gpu& gpu;
  cuda::Gpu::PooledEvent passed;  // Follows all that was enqueued, even after a failure.
};

struct SharpReport {
  sharp::Verdict verdict;
  sharp::State nvls = sharp::State::kInactive;
  // Collectives since the probe.
  uint64_t in_switch = 0;
  uint64_t fallbacks = 0;
};

class Device final : public DeviceControl {
 public:
  Device(const nccl::Api& api, cuda::Gpu& gpu, int rank, int size, bool reproducible,
         std::function<absl::Status()> meanwhile)
      : session_(api, gpu, rank, size, std::move(meanwhile)),
        collectives_(session_, reproducible) {}

  nccl::Session& session() { return session_; }
  cuda::Gpu& gpu() const { return session_.gpu(); }

  // What NCCL cannot do, though the host back ends can.
  static absl::Status Check(const Call& call);
  static absl::Status Check(std::span<const Message> messages);
  absl::Status CheckStream(void* stream) const;

  absl::Status Enqueue(DeviceOperation& operation);
  absl::StatusOr<bool> HasPassed(const Operation& operation) override;
  bool TryAbort() override;

  // From now on, collectives count as being in the switch or as fallbacks.
  void EndProbe();
  SharpReport Report(const sharp::Verdict& verdict) const;

 private:
  absl::Status EnqueueWork(const Operation& operation);

  nccl::Session session_;
  nccl::Collectives collectives_;
  uint64_t probes_in_switch_ = 0;
  uint64_t probes_elsewhere_ = 0;
  std::atomic<bool> had_product_ = false;
};

}  // namespace fusecomm
