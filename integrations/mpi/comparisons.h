// What ranks compare beside their calls' signatures, because it may differ in a legal program.
#pragma once

#include <memory>
#include <vector>

#include "integrations/mpi/call.h"
#include "integrations/mpi/queue.h"

namespace fusecomm::mpi {

// Fails if ranks move the same number of bytes as different kinds of number. Bytes, packed data and
// mixed structs match anything.
std::shared_ptr<Operation> CompareElements(const Call& call, const Signature& signature, int ranks);

// For the collectives with pairwise counts: what this rank has sent to each rank, and expected from
// each, since they last compared that.
class PairwiseCounts {
 public:
  // An all-to-all of the counts. Both ranks of a pair that disagrees fail.
  class Comparison;

  explicit PairwiseCounts(int ranks) : pairs_(ranks) {}

  // Returns false if the arguments are invalid.
  bool Add(const Call& call) {
    ++calls_;
    return Add(call.send, call.root, &Pair::sent) && Add(call.recv, call.root, &Pair::expected);
  }
  bool has_uncompared() const { return calls_ > 0; }
  // A comparison is also the only way to learn that the sizes have changed.
  bool is_due() const { return calls_ >= 1024; }
  std::shared_ptr<Comparison> Compare(const Call& last, const Signature& signature);

 private:
  struct Pair {
    uint64_t sent = 0;
    uint64_t expected = 0;
    uint64_t largest_part = 0;  // Of the last call, with any rank.
  };

  bool Add(const Buffer& buffer, int root, uint64_t Pair::* total) {
    if (buffer.parts == 0) return true;
    const int64_t unit = BytesOf(buffer.type);
    int64_t signs = unit;
    for (int part = 0; part < buffer.parts; ++part) {
      pairs_[buffer.counts ? part : root].*total += buffer.CountOf(part) * unit;
      signs |= buffer.CountOf(part);
    }
    return signs >= 0;
  }

  std::vector<Pair> pairs_;
  uint64_t calls_ = 0;
};

class PairwiseCounts::Comparison final : public Operation {
 public:
  Comparison(std::vector<Pair> own, const Signature& signature, uint64_t calls)
      : own_(std::move(own)), theirs_(own_.size()), signature_(signature), calls_(calls) {}

  fusecomm_status Start(fusecomm_comm* comm, fusecomm_request** request) override;
  void Verify(Communicator& comm) override;

  // Of the last call, on any rank. Once it is done.
  uint64_t largest_part() const;

 private:
  std::vector<Pair> own_;
  std::vector<Pair> theirs_;
  Signature signature_;
  uint64_t calls_;
};

}  // namespace fusecomm::mpi
