#include "comm/os/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

namespace fusecomm {
namespace {

constexpr int kAdvisePopulateWrite = 23;  // MADV_POPULATE_WRITE, which older C libraries lack.

std::byte* StartOfPage(const std::byte* address) {
  return const_cast<std::byte*>(address) - reinterpret_cast<uintptr_t>(address) % getpagesize();
}

}  // namespace

bool LacksPage(const std::byte* address) {
  unsigned char state = 0;
  return mincore(StartOfPage(address), 1, &state) == 0 && (state & 1) == 0;
}

void PopulateForWriting(std::span<std::byte> memory) {
  std::byte* const start = StartOfPage(memory.data());
  madvise(start, memory.data() + memory.size() - start, kAdvisePopulateWrite);
}

}  // namespace fusecomm
