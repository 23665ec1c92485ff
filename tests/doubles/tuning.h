// NCCL's choice of an algorithm (ncclTopoTuneModel, topoGetAlgoInfo), by DOUBLES_TOPOLOGY:
//   unset     The switch wins from 1 KiB on.
//   h100x8    Nodes of eight H100s: it wins from 256 KiB, but on two nodes NVLS_TREE does from 29
//   MB. h100x1    One H100 of each node: it wins all-reduces, and the ring wins the rest. slow It
//   never wins.
// NCCL_ALGO and NCCL_PROTO narrow the choice.
#pragma once

#include <cstddef>
#include <string_view>

namespace fusecomm::doubles {

struct Means {
  int nodes;
  bool has_switch;  // For this function, dtype and op.
  bool has_nvls;
};

// Null if none is left, which is "invalid usage".
const char* ChooseAlgorithm(std::string_view function, size_t bytes, Means means);

}  // namespace fusecomm::doubles
