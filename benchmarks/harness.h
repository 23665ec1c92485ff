// Times any library's collectives by one method.
//
// Each argument of the program is a case, as in case.h. With no arguments, each rank reads cases
// from the named pipe cases.RANK in the folder BENCHMARK_SCRATCH, and sleeps between them.
//
// The first call of a case is checked. Before every timed call each rank rewrites its input, as a
// backward pass does, and the ranks agree on a moment to start. A call takes as long as its slowest
// rank. Rank 0 prints each case with its median, and the time of a bare barrier before and after
// it, all in microseconds.
#pragma once

#include <cstddef>
#include <functional>
#include <string>

#include "benchmarks/case.h"

namespace benchmarks {

class Library {
 public:
  virtual ~Library() = default;
  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Collective. It lasts until the next call.
  virtual std::byte* BucketMemory(size_t bytes) = 0;

  // The call to time. In place, `out` is `in`.
  virtual std::function<void()> Prepare(const Case& timed, std::byte* in, std::byte* out) = 0;
};

// Page-aligned memory that all ranks share, in a file under the folder BENCHMARK_SCRATCH.
std::byte* MapShared(const std::string& name, size_t bytes);

int RunCases(Library& library, int argc, char** argv);

// One function that makes `call(offset, bytes)` for each of the case's sizes.
template <typename Call>
std::function<void()> ForEachSize(const Case& timed, Call call) {
  return [call, sizes = timed.sizes] {
    size_t offset = 0;
    for (const size_t bytes : sizes) {
      call(offset, bytes);
      offset += bytes;
    }
  };
}

}  // namespace benchmarks
