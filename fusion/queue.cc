#include "fusion/queue.h"

namespace fusecomm {

// The one request of all the all-reduces in a bucket.
class FusionQueue::Batch final : public Promise {
 public:
  Batch(FusionQueue& queue, const Call& first)
      : Promise(queue.comm_->runtime()->engine()),
        queue_(queue.weak_from_this()),
        fused_{.collective = Collective::kAllReduce,
               .dtype = first.dtype,
               .op = first.op,
               .in = queue.staging_.get(),
               .out = queue.staging_.get(),
               .scale = first.scale},
        pack_{.from = first.dtype, .to = first.dtype},
        unpack_(pack_) {}

  bool Accepts(const Call& call, size_t bucket_bytes) const {
    return call.dtype == fused_.dtype && call.op == fused_.op && call.scale == fused_.scale &&
           fused_.bytes() + call.bytes() <= bucket_bytes;
  }

  void Add(const Call& call) {
    std::byte* const staged = fused_.out_bytes() + fused_.bytes();
    pack_.entries.push_back({call.in_bytes(), staged, call.count});
    unpack_.entries.push_back({staged, call.out_bytes(), call.count});
    fused_.count += call.count;
    members_hash_ = MixHash(call.label.empty() ? members_hash_ : MixHash(members_hash_, call.label),
                            call.count);
  }

  absl::StatusOr<RequestPtr> Start(Communicator& comm, const BufferLocation& location) {
    const std::string label =
        absl::StrCat(pack_.entries.size(), " queued all-reduces, hash ", absl::Hex(members_hash_));
    Call call = fused_;
    call.label = label;
    return comm.Start(call, {.location = location,
                             .before = &pack_,
                             .after = &unpack_,
                             .fused_tensors = pack_.entries.size(),
                             .always_compare = true});
  }

 private:
  void StartIfDeferred() override {
    if (const std::shared_ptr<FusionQueue> queue = queue_.lock()) queue->FlushIfOpen(this);
  }

  std::weak_ptr<FusionQueue> queue_;
  Call fused_;
  CopyList pack_;
  CopyList unpack_;
  uint64_t members_hash_ = 0;
};

absl::StatusOr<std::shared_ptr<FusionQueue>> FusionQueue::Create(std::shared_ptr<Communicator> comm,
                                                                 size_t bucket_bytes,
                                                                 BufferLocation location) {
  FUSECOMM_ASSIGN_OR_RETURN(BucketMemory staging,
                            AllocateBuckets(comm, bucket_bytes, location.memory));
  return std::shared_ptr<FusionQueue>(
      new FusionQueue(std::move(comm), bucket_bytes, location, std::move(staging)));
}

absl::StatusOr<RequestPtr> FusionQueue::Submit(const Call& all_reduce) {
  FUSECOMM_RETURN_IF_ERROR(comm_->Check(all_reduce));
  FUSECOMM_RETURN_IF_ERROR(RequireArithmetic(all_reduce.dtype, "through a queue"));
  const MutexLock lock(mutex_);
  while (open_ != nullptr && !open_->Accepts(all_reduce, bucket_bytes_))
    FUSECOMM_RETURN_IF_ERROR(Flush());
  if (all_reduce.bytes() > bucket_bytes_)
    return comm_->Start(all_reduce, {.location = location_, .always_compare = true});
  if (open_ == nullptr) open_ = std::make_shared<Batch>(*this, all_reduce);
  open_->Add(all_reduce);
  comm_->deferred_buffers().Add(open_.get(), all_reduce.in, all_reduce.out);
  return open_;
}

absl::Status FusionQueue::Flush() {
  FUSECOMM_RETURN_IF_ERROR(comm_->CheckProcess());
  const MutexLock lock(mutex_);
  const std::shared_ptr<Batch> batch = std::exchange(open_, nullptr);
  if (batch == nullptr) return absl::OkStatus();
  latest_ = batch;
  const absl::StatusOr<RequestPtr> fused = batch->Start(*comm_, location_);
  comm_->deferred_buffers().Remove(batch.get());
  if (fused.ok()) {
    batch->Follow(*fused);
  } else {
    batch->Resolve(fused.status());
  }
  return fused.status();
}

void FusionQueue::FlushIfOpen(const Batch* batch) {
  const MutexLock lock(mutex_);
  if (open_.get() == batch) Flush().IgnoreError();  // The batch's own status tells.
}

absl::Status FusionQueue::Drain() {
  FUSECOMM_RETURN_IF_ERROR(Flush());
  RequestPtr latest;  // Buckets complete in order.
  {
    const MutexLock lock(mutex_);
    latest = latest_;
  }
  return DrainRequests({&latest, 1});
}

}  // namespace fusecomm
