// The practical limit of this machine: a float32 sum, a broadcast or a barrier of two ranks, with
// no checks, no deadlines and no handles. Start it with `fusecomm run -n 2`.
#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <cstdlib>

#include "benchmarks/harness.h"

namespace benchmarks {
namespace {

constexpr size_t kSlotFloats = 128 * 1024 / sizeof(float);
constexpr size_t kFloatsBesideFlag = 14;
constexpr size_t kLargestCopiedBucketBytes = 4096;

struct alignas(128) Slot {
  std::atomic<uint64_t> epoch;
  std::array<float, kFloatsBesideFlag> few;
  std::array<float, kSlotFloats> many;
};

class BareLoop final : public Library {
 public:
  int rank() const override { return rank_; }
  int size() const override { return 2; }

  std::byte* BucketMemory(size_t bytes) override {
    std::byte* const both = MapShared("bucket" + std::to_string(bytes), 2 * bytes);
    peer_bucket_ = reinterpret_cast<float*>(both + (1 - rank_) * bytes);
    return both + rank_ * bytes;
  }

  std::function<void()> Prepare(const Case& timed, std::byte* in, std::byte* /*out*/) override {
    if (timed.name == "barrier") return [this] { Barrier(); };
    if (timed.name == "broadcast")
      return [this, in, bytes = timed.sizes[0]] { Broadcast(in, bytes); };
    return ForEachSize(
        timed, [this, in, bucket = timed.memory == "bucket"](size_t offset, size_t bytes) {
          float* const own = reinterpret_cast<float*>(in + offset);
          if (bucket && bytes > kLargestCopiedBucketBytes) {
            SumInPlace(own, &peer_bucket_[offset / sizeof(float)], bytes / sizeof(float));
          } else {
            SumThroughSlots(own, bytes / sizeof(float));
          }
        });
  }

 private:
  Slot& SlotOf(int rank, uint64_t epoch) const {
    return slots_[2 * static_cast<size_t>(rank) + epoch % 2];
  }

  void Barrier() {
    ++epoch_;
    SlotOf(rank_, epoch_).epoch.store(epoch_, std::memory_order_release);
    while (SlotOf(1 - rank_, epoch_).epoch.load(std::memory_order_acquire) != epoch_) {
    }
  }

  // Of at most a slot.
  void Broadcast(std::byte* data, size_t bytes) {
    auto* const shared = reinterpret_cast<std::byte*>(SlotOf(0, epoch_ + 1).many.data());
    if (rank_ == 0) std::copy_n(data, bytes, shared);
    Barrier();
    if (rank_ == 1) std::copy_n(shared, bytes, data);
  }

  void SumThroughSlots(float* __restrict data, size_t count) {
    const auto payload = [count](Slot& slot) {
      return count <= kFloatsBesideFlag ? slot.few.data() : slot.many.data();
    };
    for (size_t start = 0; start < count; start += kSlotFloats) {
      const size_t length = std::min(kSlotFloats, count - start);
      std::copy_n(data + start, length, payload(SlotOf(rank_, epoch_ + 1)));
      Barrier();
      const float* __restrict theirs = payload(SlotOf(1 - rank_, epoch_));
      for (size_t i = 0; i < length; ++i) data[start + i] += theirs[i];
    }
  }

  void SumInPlace(float* __restrict own, float* __restrict theirs, size_t count) {
    Barrier();
    for (size_t i = rank_ * count / 2; i < (rank_ + 1) * count / 2; ++i)
      theirs[i] = own[i] = own[i] + theirs[i];
    Barrier();
  }

  int rank_ = std::stoi(std::getenv("FUSECOMM_RANK"));
  Slot* slots_ = reinterpret_cast<Slot*>(MapShared("slots", 4 * sizeof(Slot)));
  float* peer_bucket_ = nullptr;
  uint64_t epoch_ = 0;
};

}  // namespace
}  // namespace benchmarks

int main(int argc, char** argv) {
  benchmarks::BareLoop library;
  return RunCases(library, argc, argv);
}
