#include "comm/os/peer_memory.h"

#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <random>

namespace fusecomm {
namespace {

iovec Remote(uint64_t address, size_t bytes) {
  return {reinterpret_cast<void*>(address), bytes};  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace

PeerMemory PeerMemory::OfThisProcess() {
  static const uint64_t kWord = [] {
    std::random_device random;
    return std::uniform_int_distribution<uint64_t>(1)(random);
  }();
  return {getpid(), reinterpret_cast<uintptr_t>(&kWord), kWord};
}

bool PeerMemory::Read(uint64_t address, std::span<std::byte> target) const {
  uint64_t found = 0;
  const std::array local = {iovec{&found, sizeof(found)}, iovec{target.data(), target.size()}};
  const std::array remote = {Remote(word_address, sizeof(word)), Remote(address, target.size())};
  const ssize_t copied = process_vm_readv(static_cast<pid_t>(pid), local.data(), local.size(),
                                          remote.data(), remote.size(), 0);
  return copied == static_cast<ssize_t>(sizeof(found) + target.size()) && found == word;
}

}  // namespace fusecomm
