#include "capi/boundary.h"
#include "snapshot/snapshots.h"

using namespace fusecomm;
using namespace fusecomm::capi;

struct fusecomm_snapshots {
  Snapshots snapshots;
};

namespace {

template <typename Handle, typename Body>
fusecomm_status OnComm(Handle* snapshots, const fusecomm_comm* comm, Body body) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(snapshots);
    FUSECOMM_REQUIRE(comm);
    FUSECOMM_RETURN_IF_ERROR(comm->comm->CheckProcess());
    return body(snapshots->snapshots, *comm->comm);
  });
}

}  // namespace

fusecomm_status fusecomm_snapshots_create(fusecomm_snapshots** snapshots) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(snapshots);
    *snapshots = new fusecomm_snapshots;
    return absl::OkStatus();
  });
}

void fusecomm_snapshots_destroy(fusecomm_snapshots* snapshots) { delete snapshots; }

fusecomm_status fusecomm_snapshots_add(fusecomm_snapshots* snapshots, size_t index,
                                       const void* data, size_t bytes) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(snapshots);
    FUSECOMM_RETURN_IF_ERROR(ValidateBuffer("the block", data, bytes, DType::kUint8));
    return snapshots->snapshots.Add(index, {static_cast<const std::byte*>(data), bytes});
  });
}

fusecomm_status fusecomm_snapshots_commit(fusecomm_snapshots* snapshots, fusecomm_comm* comm) {
  return OnComm(snapshots, comm, std::mem_fn(&Snapshots::Finish));
}

fusecomm_status fusecomm_snapshots_recover(fusecomm_snapshots* snapshots, fusecomm_comm* comm) {
  return OnComm(snapshots, comm, std::mem_fn(&Snapshots::Recover));
}

fusecomm_status fusecomm_snapshots_info(const fusecomm_snapshots* snapshots,
                                        const fusecomm_comm* comm, fusecomm_commit_info* info) {
  return OnComm(snapshots, comm, [&](const Snapshots& self, const Communicator& group) {
    return WriteSized({.number = self.last().number,
                       .ranks = static_cast<int32_t>(self.last().blocks.size()),
                       .former_rank = self.last().FormerRank(group, group.rank()),
                       .bytes_held = self.bytes_held()},
                      info);
  });
}

size_t fusecomm_snapshots_block_count(const fusecomm_snapshots* snapshots, int rank) {
  if (snapshots == nullptr) return 0;
  const std::vector<BlockList>& blocks = snapshots->snapshots.last().blocks;
  return rank >= 0 && rank < std::ssize(blocks) ? blocks[rank].size() : 0;
}

fusecomm_status fusecomm_snapshots_block(const fusecomm_snapshots* snapshots, int rank,
                                         size_t index, fusecomm_block_info* info) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(snapshots);
    FUSECOMM_ASSIGN_OR_RETURN(const BlockId block, snapshots->snapshots.Find(rank, index));
    return WriteSized({.bytes = block.bytes, .fingerprint = block.fingerprint[0]}, info);
  });
}

fusecomm_status fusecomm_snapshots_read(const fusecomm_snapshots* snapshots, fusecomm_comm* comm,
                                        const fusecomm_block_read* reads, size_t count) {
  return OnComm(snapshots, comm, [&](const Snapshots& self, Communicator& group) {
    if (count > 0) FUSECOMM_REQUIRE(reads);
    std::vector<Snapshots::Wish> wishes;
    for (const fusecomm_block_read& each : std::span(reads, count))
      wishes.push_back({each.rank, each.index, each.into});
    return self.Read(group, wishes);
  });
}
