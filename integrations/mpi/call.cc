#include "integrations/mpi/call.h"

namespace fusecomm::mpi {

const char* Name(Collective collective) {
  constexpr std::array<const char*, kCollectives> kNames{"MPI_Allreduce",
                                                         "MPI_Iallreduce",
                                                         "MPI_Reduce",
                                                         "MPI_Reduce_scatter",
                                                         "MPI_Reduce_scatter_block",
                                                         "MPI_Allgather",
                                                         "MPI_Allgatherv",
                                                         "MPI_Alltoall",
                                                         "MPI_Alltoallv",
                                                         "MPI_Bcast",
                                                         "MPI_Gather",
                                                         "MPI_Gatherv",
                                                         "MPI_Scatter",
                                                         "MPI_Scatterv",
                                                         "MPI_Barrier",
                                                         "MPI_Comm_free or MPI_Finalize"};
  return kNames[static_cast<size_t>(collective)];
}

Buffer Buffer::Part(int part) const {
  int64_t start = displacements ? displacements[part] : count * part;
  for (int before = 0; counts && !displacements && before < part; ++before) start += counts[before];
  const int64_t extent = BytesOf(type) < 0 ? 0 : LayoutOf(type).extent;
  return {static_cast<std::byte*>(base) + start * extent, type, CountOf(part), 1};
}

Label Describe(const Signature& signature) {
  const Collective collective = signature.collective;
  Label text;
  text << Name(collective);
  if (collective >= Collective::kBarrier || collective == Collective::kAlltoallv) return text;
  if (HasPairwiseCounts(collective)) return text << "(root " << signature.root_or_counts << ")";

  if (signature.element.bytes == 0) {
    text << "(" << signature.bytes << " bytes";
  } else {
    text << "(" << signature.bytes / signature.element.bytes << " x " << Name(signature.element);
  }
  if (signature.op != Op::kNone) text << ", " << Name(signature.op);
  if (GoesToRoot(collective) || ComesFromRoot(collective)) {
    text << ", root " << signature.root_or_counts;
  } else if (signature.root_or_counts != 0) {
    (text << ", counts ").AppendHash(uint64_t{signature.root_or_counts} << 32);
  }
  return text << ")";
}

}  // namespace fusecomm::mpi
