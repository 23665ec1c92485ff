// Times whichever MPI it is compiled against.
#include <mpi.h>

#include <stdexcept>

#include "benchmarks/harness.h"

namespace benchmarks {
namespace {

class Mpi final : public Library {
 public:
  Mpi() {
    MPI_Init(nullptr, nullptr);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &size_);
  }
  ~Mpi() override { MPI_Finalize(); }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  std::byte* BucketMemory(size_t /*bytes*/) override {
    throw std::invalid_argument("MPI has no bucket memory");
  }

  std::function<void()> Prepare(const Case& timed, std::byte* in, std::byte* out) override {
    MPI_Comm comm = MPI_COMM_WORLD;
    MPI_Datatype type = MPI_FLOAT;
    const std::string& name = timed.name;
    if (name == "all_reduce") {
      return ForEachSize(timed, [=](size_t offset, size_t bytes) {
        MPI_Allreduce(in == out ? MPI_IN_PLACE : in + offset, out + offset,
                      static_cast<int>(bytes / sizeof(float)), type, MPI_SUM, comm);
      });
    }
    const int count = static_cast<int>(timed.sizes[0] / sizeof(float));
    const int part = count / size_;
    const std::vector<int> parts(size_, part);
    std::vector<int> starts(size_);
    for (int rank = 0; rank < size_; ++rank) starts[rank] = rank * part;
    const int next = (rank_ + 1) % size_;
    const int previous = (rank_ + size_ - 1) % size_;
    if (name == "reduce") return [=] { MPI_Reduce(in, out, count, type, MPI_SUM, 0, comm); };
    if (name == "broadcast") return [=] { MPI_Bcast(in, count, type, 0, comm); };
    if (name == "reduce_scatter")
      return [=] { MPI_Reduce_scatter_block(in, out, part, type, MPI_SUM, comm); };
    if (name == "reduce_scatterv")
      return [=] { MPI_Reduce_scatter(in, out, parts.data(), type, MPI_SUM, comm); };
    if (name == "all_gather") return [=] { MPI_Allgather(in, part, type, out, part, type, comm); };
    if (name == "all_gatherv")
      return [=] { MPI_Allgatherv(in, part, type, out, parts.data(), starts.data(), type, comm); };
    if (name == "gather") return [=] { MPI_Gather(in, part, type, out, part, type, 0, comm); };
    if (name == "scatter") return [=] { MPI_Scatter(in, part, type, out, part, type, 0, comm); };
    if (name == "gatherv")
      return [=] { MPI_Gatherv(in, part, type, out, parts.data(), starts.data(), type, 0, comm); };
    if (name == "scatterv")
      return [=] { MPI_Scatterv(in, parts.data(), starts.data(), type, out, part, type, 0, comm); };
    if (name == "alltoall") return [=] { MPI_Alltoall(in, part, type, out, part, type, comm); };
    if (name == "alltoallv")
      return [=] {
        MPI_Alltoallv(in, parts.data(), starts.data(), type, out, parts.data(), starts.data(), type,
                      comm);
      };
    if (name == "sendrecv")
      return [=] {
        MPI_Sendrecv(in, count, type, next, 0, out, count, type, previous, 0, comm,
                     MPI_STATUS_IGNORE);
      };
    if (name == "send")
      return [=, rank = rank_] {
        if (rank == 0) MPI_Send(in, count, type, 1, 0, comm);
        if (rank == 1) MPI_Recv(out, count, type, 0, 0, comm, MPI_STATUS_IGNORE);
      };
    if (name == "barrier") return [=] { MPI_Barrier(comm); };
    throw std::invalid_argument("unknown collective " + name);
  }

 private:
  int rank_ = 0;
  int size_ = 0;
};

}  // namespace
}  // namespace benchmarks

int main(int argc, char** argv) {
  benchmarks::Mpi library;
  return RunCases(library, argc, argv);
}
