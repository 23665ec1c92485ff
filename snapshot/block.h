// Blocks of state are known by their content, so ranks with equal state hold each other's copies.
#pragma once

#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "comm/security/fingerprint.h"

namespace fusecomm {

struct BlockId {
  Fingerprint fingerprint;
  uint64_t bytes;

  bool operator==(const BlockId&) const = default;
};

struct BlockHash {
  size_t operator()(const BlockId& id) const { return id.fingerprint[0]; }
};

template <typename Value>
using ByBlock = std::unordered_map<BlockId, Value, BlockHash>;
using BlockList = std::vector<BlockId>;

inline std::string_view EncodeBlocks(std::span<const BlockId> blocks) {
  return {reinterpret_cast<const char*>(blocks.data()), blocks.size_bytes()};
}

inline BlockList DecodeBlocks(std::string_view bytes) {
  BlockList blocks(bytes.size() / sizeof(BlockId));
  bytes.copy(reinterpret_cast<char*>(blocks.data()), blocks.size() * sizeof(BlockId));
  return blocks;
}

}  // namespace fusecomm
