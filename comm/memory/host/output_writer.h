// Writes the long results of one kind of pass into callers' buffers, piece by piece, in the way
// that has been fastest.
#pragma once

#include "comm/core/layout.h"
#include "comm/memory/host/copy.h"
#include "comm/memory/host/reduce.h"
#include "comm/memory/host/store_choice.h"

namespace fusecomm::kernels {

// Each `whole_bytes` is the length of the buffer that the piece belongs to.
class OutputWriter {
 public:
  void Copy(std::byte* target, const std::byte* source, size_t bytes, size_t whole_bytes) {
    if (target == source || bytes < StoreChoice::kShortestTimed)
      return kernels::Copy(target, source, bytes);
    Write(target, bytes, whole_bytes,
          [&](Stores stores) { CopyWith(stores, target, source, bytes); });
  }

  // As SwapWith(), but `cell` may give and take different numbers of bytes.
  void Swap(std::span<std::byte> target, std::byte* cell, std::span<const std::byte> source,
            size_t whole_bytes);

  // The first target is the caller's buffer.
  void Reduce(const Reduction& reduction, std::span<const std::byte* const> sources,
              std::span<std::byte* const> targets, Piece piece, size_t whole_bytes) {
    Write(targets.front(), piece.bytes, whole_bytes, [&](Stores stores) {
      kernels::Reduce(reduction.With(stores), sources, targets,
                      piece.bytes / ElementBytes(reduction.dtype), piece.offset);
    });
  }

 private:
  template <typename Kernel>
  void Write(std::byte* target, size_t bytes, size_t whole_bytes, Kernel kernel) {
    constexpr size_t kShortestPopulated = 16 * kKiB;
    if (bytes >= kShortestPopulated) PopulateIfFresh({target, bytes});
    choice_.Run(bytes, whole_bytes, kernel);
  }
  void PopulateIfFresh(std::span<std::byte> piece);

  StoreChoice choice_{/*streaming_margin=*/0.95F};
  size_t bytes_since_look_ = kMiB;
  bool meets_fresh_pages_ = false;
};

}  // namespace fusecomm::kernels
