// Copies of the ranks' state in each other's memory. capi/include/fusecomm/snapshot.h gives the
// contract of each method.
#pragma once

#include <map>
#include <memory>
#include <optional>

#include "comm/communicator.h"
#include "snapshot/placement.h"

namespace fusecomm {

class Snapshots {
 public:
  struct Commit {
    uint64_t number = 0;
    std::vector<int> originals;     // Of the ranks that made it.
    std::vector<BlockList> blocks;  // By those ranks.
    ByBlock<std::shared_ptr<std::byte[]>> held;

    // The rank that the caller, or the process that it replaces, had then; or -1.
    int FormerRank(const Communicator& comm, int rank) const;
  };
  struct Wish {
    int rank;
    size_t index;
    void* into;
  };

  const Commit& last() const { return last_; }
  size_t bytes_held() const;
  absl::StatusOr<BlockId> Find(int rank, size_t index) const;

  absl::Status Add(size_t index, std::span<const std::byte> data);
  absl::Status Finish(Communicator& comm);
  absl::Status Recover(Communicator& comm);
  absl::Status Read(Communicator& comm, std::span<const Wish> wishes) const;

 private:
  std::shared_ptr<std::byte[]> Allocate(size_t bytes);
  absl::Status Spread(Communicator& comm, std::span<const BlockList> held, Commit& commit);
  void Begin();
  void PromoteNext();

  Commit last_;
  Commit next_;  // It has a number once this rank's part is complete.
  BlockList added_;
  // The memory of the commit before the last, since new pages cost more than a copy does.
  std::multimap<size_t, std::shared_ptr<std::byte[]>> unused_;
};

}  // namespace fusecomm
