#include "comm/memory/host/output_writer.h"

#include <algorithm>

#include "comm/os/pages.h"

namespace fusecomm::kernels {

void OutputWriter::Swap(std::span<std::byte> target, std::byte* cell,
                        std::span<const std::byte> source, size_t whole_bytes) {
  const size_t both = std::min(target.size(), source.size());
  Write(target.data(), target.size(), whole_bytes, [&](Stores stores) {
    if (both > 0) SwapWith(stores, target.data(), cell, source.data(), both);
    if (target.size() > both) CopyWith(stores, &target[both], cell + both, target.size() - both);
  });
  if (source.size() > both) kernels::Copy(cell + both, &source[both], source.size() - both);
}

// A buffer that comes straight from the system has no pages yet. Asking for a piece's pages at once
// takes a third less than a fault for each. Looking costs a system call, so it is done seldom.
void OutputWriter::PopulateIfFresh(std::span<std::byte> piece) {
  if (bytes_since_look_ >= kMiB) {
    meets_fresh_pages_ = LacksPage(&piece[piece.size() / 2]);
    bytes_since_look_ = 0;
  }
  bytes_since_look_ += piece.size();
  if (meets_fresh_pages_) PopulateForWriting(piece);
}

}  // namespace fusecomm::kernels
