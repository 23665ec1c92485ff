// The practical limit of this machine: the collectives of two ranks on float32, with no checks, no
// deadlines and no handles. Start it with `fusecomm run -n 2`.
//
// Data in user memory crosses through two shared slots, a chunk at a time. A rank always writes the
// slot that it has just read, whose lines it holds already. The loops are our own, since glibc's
// memcpy can be several times slower at some offsets. BARE_STREAM=1 writes results past the cache.
#ifdef __AVX__
#include <immintrin.h>
#endif

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <stdexcept>

#include "benchmarks/harness.h"

namespace benchmarks {
namespace {

constexpr size_t kFloatsInKiB = 1024 / sizeof(float);
constexpr size_t kChunkFloats = 64 * kFloatsInKiB;
constexpr size_t kFloatsBesideFlag = 14;
constexpr size_t kMostFloatsInOneMeeting = 16 * kFloatsInKiB;

struct alignas(128) Flag {
  std::atomic<uint64_t> epoch;
  std::array<float, kFloatsBesideFlag> few;
};

// The padding keeps the slots from lying a power of two apart, which is slow in Zen's L1 cache.
struct alignas(128) Slot {
  std::array<float, kChunkFloats + 32> floats;
};

struct Shared {
  std::array<Flag, 4> flags;
  std::array<Slot, 2> slots;
};

// out = first, or first + second if that is not null.
void Store(float* out, const float* first, const float* second, size_t count) {
  if (second == nullptr) {
    for (size_t i = 0; i < count; ++i) out[i] = first[i];
  } else {
    for (size_t i = 0; i < count; ++i) out[i] = first[i] + second[i];
  }
}

// The same, with non-temporal stores where the processor has them.
void Stream(float* out, const float* first, const float* second, size_t count) {
  size_t done = 0;
#ifdef __AVX__
  done = std::min(count, -reinterpret_cast<uintptr_t>(out) % 64 / sizeof(float));
  Store(out, first, second, done);
  for (; done + 8 <= count; done += 8) {
    const __m256 values = _mm256_loadu_ps(first + done);
    _mm256_stream_ps(out + done,
                     second != nullptr ? values + _mm256_loadu_ps(second + done) : values);
  }
  _mm_sfence();
#endif
  Store(out + done, first + done, second != nullptr ? second + done : nullptr, count - done);
}

// What one rank does with `count` floats. It leaves out a step whose first pointer is null.
struct Moves {
  size_t count;
  const float* send;
  float* receive;
  const float* add;  // To what it receives.
  float* keep;       // Its own part goes here,
  const float* own;  // from here.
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

  std::function<void()> Prepare(const Case& timed, std::byte* input, std::byte* output) override {
    const auto* const in = reinterpret_cast<float*>(input);
    auto* const out = reinterpret_cast<float*>(output);
    if (timed.name == "barrier") return [this] { Barrier(); };
    if (timed.name != "all_reduce") {
      const Moves moves = MovesOf(timed.name, in, out, timed.bytes() / sizeof(float));
      return [this, moves] { Exchange(moves); };
    }
    const bool in_bucket = timed.memory == "bucket" && timed.in_place;
    return ForEachSize(timed, [this, in, out, in_bucket](size_t offset, size_t bytes) {
      const size_t start = offset / sizeof(float);
      const size_t count = bytes / sizeof(float);
      if (count <= (in_bucket ? 4 * kFloatsInKiB : kMostFloatsInOneMeeting)) {
        Exchange({.count = count, .send = in + start, .receive = out + start, .add = in + start});
      } else if (in_bucket) {
        SumInBuckets(out + start, peer_bucket_ + start, count);
      } else {
        SumThroughSlots(in + start, out + start, count);
      }
    });
  }

 private:
  Moves MovesOf(const std::string& name, const float* in, float* out, size_t count) const {
    const size_t part = count / 2;
    const size_t mine = rank_ * part;
    const size_t theirs = part - mine;
    const bool is_root = rank_ == 0;
    if (name == "sendrecv") return {count, in, out};
    if (name == "send" || name == "broadcast")
      return is_root ? Moves{count, in} : Moves{count, nullptr, out};
    if (name == "reduce") return is_root ? Moves{count, nullptr, out, in} : Moves{count, in};
    if (name.starts_with("reduce_scatter")) return {part, in + theirs, out, in + mine};
    if (name.starts_with("all_gather")) return {part, in, out + theirs, nullptr, out + mine, in};
    if (name.starts_with("alltoall"))
      return {part, in + theirs, out + theirs, nullptr, out + mine, in + mine};
    if (name.starts_with("gather"))
      return is_root ? Moves{part, nullptr, out + part, nullptr, out, in} : Moves{part, in};
    if (name.starts_with("scatter"))
      return is_root ? Moves{part, in + part, nullptr, nullptr, out, in}
                     : Moves{part, nullptr, out};
    throw std::invalid_argument("unknown collective " + name);
  }

  Flag& FlagOf(int rank, uint64_t epoch) const { return shared_.flags[2 * rank + epoch % 2]; }
  float* OwnSlot() const { return shared_.slots[slot_].floats.data(); }

  void Post() {
    ++epoch_;
    FlagOf(rank_, epoch_).epoch.store(epoch_, std::memory_order_release);
  }
  void Await() const {
    while (FlagOf(1 - rank_, epoch_).epoch.load(std::memory_order_acquire) != epoch_) {
    }
  }
  void Barrier() {
    Post();
    Await();
  }
  void SwapSlots() {
    Barrier();
    slot_ = 1 - slot_;
  }

  void Exchange(const Moves& moves) {
    if (moves.count <= kFloatsBesideFlag) return ExchangeBesideFlag(moves);
    for (size_t at = 0; at < moves.count; at += kChunkFloats) {
      const size_t length = std::min(kChunkFloats, moves.count - at);
      if (moves.send != nullptr) Store(OwnSlot(), moves.send + at, nullptr, length);
      Post();
      if (moves.keep != nullptr) write_(moves.keep + at, moves.own + at, nullptr, length);
      Await();
      slot_ = 1 - slot_;
      if (moves.receive != nullptr)
        write_(moves.receive + at, OwnSlot(), moves.add != nullptr ? moves.add + at : nullptr,
               length);
      // On Zen, a sender gets a line back sooner if the receiver has written to it.
      if (moves.send == nullptr && write_ == Store && length > 4 * kFloatsInKiB) {
        for (size_t i = 0; i < length; i += 64 / sizeof(float)) OwnSlot()[i] = 0;
      }
    }
  }

  void ExchangeBesideFlag(const Moves& moves) {
    if (moves.send != nullptr)
      Store(FlagOf(rank_, epoch_ + 1).few.data(), moves.send, nullptr, moves.count);
    Barrier();
    if (moves.keep != nullptr) Store(moves.keep, moves.own, nullptr, moves.count);
    if (moves.receive != nullptr)
      Store(moves.receive, FlagOf(1 - rank_, epoch_).few.data(), moves.add, moves.count);
  }

  // Each rank sums half of a chunk, in the slot that brings it the peer's values.
  void SumThroughSlots(const float* in, float* out, size_t count) {
    for (size_t at = 0; at < count; at += 2 * kChunkFloats) {
      const size_t both = std::min(2 * kChunkFloats, count - at);
      const std::array<size_t, 2> starts = {at, at + both / 2};
      const std::array<size_t, 2> lengths = {both / 2, both - both / 2};
      const int peer = 1 - rank_;
      Store(OwnSlot(), in + starts[peer], nullptr, lengths[peer]);
      SwapSlots();
      Store(OwnSlot(), OwnSlot(), in + starts[rank_], lengths[rank_]);
      write_(out + starts[rank_], OwnSlot(), nullptr, lengths[rank_]);
      SwapSlots();
      write_(out + starts[peer], OwnSlot(), nullptr, lengths[peer]);
    }
  }

  void SumInBuckets(float* __restrict own, float* __restrict theirs, size_t count) {
    Barrier();
    for (size_t i = rank_ * count / 2; i < (rank_ + 1) * count / 2; ++i)
      theirs[i] = own[i] = own[i] + theirs[i];
    Barrier();
  }

  const int rank_ = std::stoi(std::getenv("FUSECOMM_RANK"));
  decltype(&Store) const write_ = std::getenv("BARE_STREAM") != nullptr ? Stream : Store;
  Shared& shared_ = *reinterpret_cast<Shared*>(MapShared("slots", sizeof(Shared)));
  float* peer_bucket_ = nullptr;
  uint64_t epoch_ = 0;
  int slot_ = rank_;
};

}  // namespace
}  // namespace benchmarks

int main(int argc, char** argv) {
  benchmarks::BareLoop library;
  return RunCases(library, argc, argv);
}
