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

uint64_t Buffer::LargestPartBytes() const {
  int64_t largest = 0;
  for (int part = 0; part < parts; ++part) largest = std::max(largest, CountOf(part));
  return largest == 0 ? 0 : largest * BytesOf(type);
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
