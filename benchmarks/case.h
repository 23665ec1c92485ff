// One call to time, as the command line names it:
//
//   NAME:DTYPE:MEMORY:BYTES[,BYTES...][:INPUT_OFFSET[:OUTPUT_OFFSET]]
//
// Several sizes make one call each, on consecutive buffers. An offset is the distance in bytes from
// the start of a page. An all-reduce with no output offset works in place, as a broadcast always
// does.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

namespace benchmarks {

// Where glibc's malloc, and so NumPy, puts a large buffer.
inline constexpr size_t kMallocOffset = 16;

struct Case {
  static Case Parse(const std::string& text);

  std::string name;
  std::string dtype;
  // "user" is malloc's; "fresh" is too, but the output's pages are new in each call; "bucket" is
  // the library's own.
  std::string memory;
  std::vector<size_t> sizes;  // Of the whole buffer, as in nccl-tests.
  size_t in_offset = kMallocOffset;
  size_t out_offset = kMallocOffset;
  bool in_place = false;

  size_t element_bytes() const { return dtype == "float32" ? 4 : 2; }
  size_t bytes() const;
  size_t input_bytes(int rank, int ranks) const;
};

// Writes floats that differ by rank and by position.
void WriteTestInput(std::span<float> in, int rank);

// Throws unless `out` is what the call gives this rank from those inputs. The root is rank 0.
void CheckOutput(const Case& timed, const float* out, int rank, int ranks);

}  // namespace benchmarks
