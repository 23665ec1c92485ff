// Reading another process's memory with one copy: cross-memory attach.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace fusecomm {

// Plain data that its process hands to others. In another PID namespace, or after its end, the
// number may be a stranger's; so every read also fetches a random word that only it has.
struct PeerMemory {
  static PeerMemory OfThisProcess();

  // False if the system forbids it, or the process is not there. `target` is then undefined.
  bool Read(uint64_t address, std::span<std::byte> target) const;

  int64_t pid;
  uint64_t word_address;
  uint64_t word;
};

}  // namespace fusecomm
