// One call of any collective, with its inputs and the output that it must give: the unit of the
// conformance suite that every back end passes.
#pragma once

#include <memory>
#include <random>
#include <string>

#include "tests/support/reference.h"
#include "tools/measure/collective_cases.h"

namespace fusecomm::test {

struct TrialSpec {
  std::string collective = "all_reduce";
  DType dtype = DType::kFloat32;
  Op op = Op::kSum;
  size_t count = 0;  // About this many elements in the whole buffer.
  int root = 0;
  double scale = 1;
  bool in_place = false;
  size_t misalignment = 0;    // In bytes; each rank adds its own.
  uint64_t bucket_ranks = 0;  // One bit for each rank whose buffers are in bucket memory.
  uint64_t seed = 0;

  // The same on every rank for the same state of `random`.
  static TrialSpec Random(std::mt19937_64& random, int ranks, size_t most_bytes);
  std::string Describe() const;
};

const std::vector<std::string>& AllCollectives();

// What a trial needs to know about the communicator under test.
struct Subject {
  explicit Subject(fusecomm_comm* comm, fusecomm_memory memory = FUSECOMM_HOST,
                   bool fixed_order = true);

  fusecomm_comm* comm;
  fusecomm_memory memory;
  bool fixed_order;   // Otherwise only sums that are exact in any order are tried.
  std::string hosts;  // A letter for each rank.
};

class Trial {
 public:
  // Collective if the spec has bucket memory.
  Trial(const Subject& subject, const TrialSpec& spec);

  fusecomm_status Start(fusecomm_request** request) { return case_.call(in_, out_, request); }
  // Also checks that no byte beside the output has changed.
  void Verify() const;

  static void Run(const Subject& subject, const TrialSpec& spec);

 private:
  Bytes InputOf(int rank, size_t offset, size_t count) const;

  const Subject& subject_;
  TrialSpec spec_;
  fusecomm_call_options options_;
  tools::CollectiveCase case_;
  std::shared_ptr<std::byte> bucket_;
  std::shared_ptr<std::byte> memory_;
  Bytes before_;
  std::byte* in_ = nullptr;
  std::byte* out_ = nullptr;
};

}  // namespace fusecomm::test
