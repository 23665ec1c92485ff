// What the layers above need from a kind of memory, so that none of them asks which it is.
#pragma once

#include <array>
#include <cmath>
#include <memory>
#include <span>
#include <string_view>

#include "comm/core/copy_list.h"
#include "comm/os/status.h"

namespace fusecomm {

// The numbers are those of the C ABI.
enum class MemoryKind : int32_t { kHost, kDevice };

struct MemoryKindWords {
  std::string_view name;
  std::string_view suffix;  // For the description of a call.
};
inline constexpr auto kMemoryKinds =
    std::to_array<MemoryKindWords>({{"host memory", ""}, {"device memory", ", on the GPU"}});
constexpr std::string_view Name(MemoryKind kind) {
  return kMemoryKinds[static_cast<size_t>(kind)].name;
}

// Where a call's buffers are.
struct BufferLocation {
  MemoryKind memory = MemoryKind::kHost;
  void* stream = nullptr;  // On which they become ready, if that memory has streams.
};

// A point in a stream's work. Neither call blocks.
class StreamEvent {
 public:
  virtual ~StreamEvent() = default;
  virtual absl::StatusOr<bool> HasPassed() const = 0;
  // Makes later work on `stream` wait for it.
  virtual absl::Status Order(void* stream) const = 0;
};

// A point that a stream does not get past until the host opens it.
class StreamGate {
 public:
  virtual ~StreamGate() = default;
  virtual void Open() = 0;
};

// Lasts as long as the process. Any thread may use it.
class Memory {
 public:
  // Negative for the host's.
  virtual int ordinal() const = 0;
  // Whether freeing waits for running work, and so perhaps for a peer.
  virtual bool free_may_block() const = 0;

  virtual absl::StatusOr<std::shared_ptr<std::byte>> Allocate(size_t bytes) const = 0;
  // These come after the work of `stream`. Only the first does not wait for it.
  virtual absl::Status Copy(const CopyList& copies, void* stream) const = 0;
  virtual absl::StatusOr<double> SumOfSquares(std::span<const Elements> ranges, void* stream) = 0;
  virtual absl::StatusOr<bool> AreFinite(std::span<const Elements> ranges, void* stream) {
    FUSECOMM_ASSIGN_OR_RETURN(const double sum, SumOfSquares(ranges, stream));
    return std::isfinite(sum);
  }

 protected:
  ~Memory() = default;
};

}  // namespace fusecomm
