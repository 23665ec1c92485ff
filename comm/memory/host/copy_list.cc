#include "comm/memory/host/copy_list.h"

#include <algorithm>
#include <array>

#include "comm/memory/host/output_writer.h"

namespace fusecomm::kernels {
namespace {

constexpr size_t kElementsBetweenPauses = 65536;

void Add(DType dtype, const std::byte* from, std::byte* to, size_t count) {
  Reduce({dtype, Op::kSum}, std::array<const std::byte*, 2>{to, from}, {&to, 1}, count);
}

void WidenAndAdd(DType dtype, const std::byte* from, std::byte* to, size_t count) {
  constexpr size_t kTile = 2048;
  alignas(64) std::array<std::byte, kTile * sizeof(float)> widened;
  for (size_t i = 0; i < count; i += kTile) {
    const size_t length = std::min(kTile, count - i);
    Convert(dtype, from + i * ElementBytes(dtype), DType::kFloat32, widened.data(), length);
    Add(DType::kFloat32, widened.data(), to + i * sizeof(float), length);
  }
}

void RunWindow(const CopyList& copies, const CopyList::Entry& entry, size_t start, size_t count) {
  thread_local OutputWriter writer;  // What it learns is about the core.
  std::byte* const to = entry.to + start * ElementBytes(copies.to);
  if (entry.from == nullptr) {
    std::fill_n(to, count * ElementBytes(copies.to), std::byte{0});
    return;
  }
  const std::byte* const from = entry.from + start * ElementBytes(copies.from);
  if (copies.from == copies.to) {
    return copies.add
               ? Add(copies.to, from, to, count)
               : writer.Copy(to, from, count * ElementBytes(copies.to), copies.bytes_until_read);
  }
  return copies.add ? WidenAndAdd(copies.from, from, to, count)
                    : Convert(copies.from, from, copies.to, to, count);
}

}  // namespace

Task RunCopies(const CopyList& copies) {
  size_t since_pause = 0;
  for (const CopyList::Entry& entry : copies.entries) {
    for (size_t start = 0; start < entry.count; start += kElementsBetweenPauses) {
      if (since_pause >= kElementsBetweenPauses) {
        since_pause = 0;
        co_await Pause();
      }
      const size_t count = std::min(kElementsBetweenPauses, entry.count - start);
      RunWindow(copies, entry, start, count);
      since_pause += count;
    }
  }
}

}  // namespace fusecomm::kernels
