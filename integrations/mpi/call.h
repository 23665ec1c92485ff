// A collective call as the program has made it, and its signature: what all ranks must have alike.
#pragma once

#include <array>
#include <bit>
#include <charconv>
#include <string_view>

#include "integrations/mpi/datatype.h"

namespace fusecomm::mpi {

enum class Collective : uint8_t {
  kAllreduce,
  kIallreduce,
  kReduce,
  kReduceScatter,
  kReduceScatterBlock,
  kAllgather,
  kAllgatherv,
  kAlltoall,
  kAlltoallv,
  kBcast,
  kGather,
  kGatherv,
  kScatter,
  kScatterv,
  kBarrier,
  kEnd,  // MPI_Comm_free or MPI_Finalize.
};
inline constexpr size_t kCollectives = static_cast<size_t>(Collective::kEnd) + 1;

const char* Name(Collective collective);

constexpr bool Reduces(Collective collective) {
  return collective <= Collective::kReduceScatterBlock;
}
constexpr bool GoesToRoot(Collective collective) {
  using enum Collective;
  return collective == kReduce || collective == kGather || collective == kGatherv;
}
constexpr bool ComesFromRoot(Collective collective) {
  using enum Collective;
  return collective == kBcast || collective == kScatter || collective == kScatterv;
}
// Whether only the sender and the receiver of each part know its size.
constexpr bool HasPairwiseCounts(Collective collective) {
  using enum Collective;
  return collective == kAlltoallv || collective == kGatherv || collective == kScatterv;
}

// An array of ints, or of 64-bit numbers.
class Numbers {
 public:
  Numbers() = default;
  explicit Numbers(const int* values) : values_(values) {}
  explicit Numbers(const int64_t* values) : values_(values), are_large_(true) {}

  explicit operator bool() const { return values_ != nullptr; }
  int64_t operator[](int index) const {
    return are_large_ ? static_cast<const int64_t*>(values_)[index]
                      : static_cast<const int*>(values_)[index];
  }

 private:
  const void* values_ = nullptr;
  bool are_large_ = false;
};

// One part, or one for each rank. Counts and displacements are in units of `type`.
struct Buffer {
  void* base = nullptr;
  Handle type = 0;
  int64_t count = 0;  // Of each part, unless there are `counts`.
  int parts = 0;      // 0 where this rank does not use the buffer.
  Numbers counts;
  Numbers displacements;  // Without them, the parts lie end to end.

  int64_t CountOf(int part) const { return counts ? counts[part] : count; }
  uint64_t LargestPartBytes() const;
  // One part as a buffer of its own.
  Buffer Part(int part) const {
    int64_t start = displacements ? displacements[part] : count * part;
    for (int before = 0; counts && !displacements && before < part; ++before)
      start += counts[before];
    const int64_t extent = BytesOf(type) < 0 ? 0 : LayoutOf(type).extent;
    return {static_cast<std::byte*>(base) + start * extent, type, CountOf(part), 1};
  }
};

// MPI_IN_PLACE has been resolved: both buffers say where their data is.
struct Call {
  Collective collective;
  Op op = Op::kNone;
  int root = 0;
  Buffer send;
  Buffer recv;
  bool is_in_place = false;  // The smaller buffer is this rank's part of the other one.

  // The one whose counts all ranks know.
  Buffer MainBuffer() const {
    if (send.parts > recv.parts) return send;
    return recv;
  }
};

inline uint64_t Mix(uint64_t hash, uint64_t value) {
  return std::rotl((hash ^ value) * 0x9e3779b97f4a7c15, 29);
}

// It has sizes in bytes, since ranks may describe the same data with different datatypes.
struct Signature {
  uint64_t bytes = 0;           // Of a part; of all parts if they differ; 0 if counts are pairwise.
  uint32_t root_or_counts = 0;  // The counts as a hash.
  Collective collective = Collective::kEnd;
  Op op = Op::kNone;
  Element element;  // Only for a predefined op.

  // Its bytes, put together in registers.
  using Words = std::array<uint64_t, 2>;
  Words words() const {
    return {bytes, root_or_counts | static_cast<uint64_t>(collective) << 32 |
                       static_cast<uint64_t>(op) << 40 |
                       static_cast<uint64_t>(element.family) << 48 | uint64_t{element.bytes} << 56};
  }
  uint64_t Hash() const { return Mix(Mix(1, words()[0]), words()[1]); }
};

// Text of up to 127 characters that is built without allocating, since small calls have labels too.
class Label {
 public:
  Label() { text_[0] = '\0'; }

  Label& operator<<(std::string_view more) {
    length_ += more.copy(&text_[length_], text_.size() - 1 - length_);
    text_[length_] = '\0';
    return *this;
  }
  Label& operator<<(uint64_t number) { return Append(number, 10); }
  Label& AppendHash(uint64_t hash) { return (*this << "#").Append(hash >> 32, 16); }

  const char* c_str() const { return text_.data(); }
  bool empty() const { return length_ == 0; }

 private:
  Label& Append(uint64_t number, int base) {
    std::array<char, 20> digits;
    return *this << std::string_view(digits.data(),
                                     std::to_chars(digits.begin(), digits.end(), number, base).ptr);
  }

  std::array<char, 128> text_;
  size_t length_ = 0;
};

// Such as "MPI_Reduce(4 x float32, MPI_SUM, root 0)".
Label Describe(const Signature& signature);

// Returns false if the arguments are invalid, which is for the MPI to report.
inline bool Sign(const Call& call, int ranks, Signature& signature) {
  signature = {.root_or_counts = static_cast<uint32_t>(call.root), .collective = call.collective};
  if (call.collective == Collective::kBarrier) return true;
  const Buffer buffer = call.MainBuffer();
  const int64_t unit = BytesOf(buffer.type);
  if (unit < 0 || buffer.count < 0 || call.root < 0 || call.root >= ranks) return false;
  if (HasPairwiseCounts(call.collective)) return true;
  signature.bytes = buffer.count * unit;
  for (int part = 0; buffer.counts && part < ranks; ++part) {
    if (buffer.counts[part] < 0) return false;
    signature.bytes += buffer.counts[part] * unit;
    signature.root_or_counts = Mix(signature.root_or_counts, buffer.counts[part] * unit);
  }
  if (!Reduces(call.collective) || signature.bytes == 0) return true;
  signature.op = call.op;
  if (call.op != Op::kUser) signature.element = LayoutOf(buffer.type).element;
  return true;
}

}  // namespace fusecomm::mpi
