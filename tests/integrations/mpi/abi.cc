// Compares integrations/mpi/abi.h with the mpi.h that this is compiled against.
#include "integrations/mpi/abi.h"

#include <dlfcn.h>
#include <mpi.h>

#include <cstdio>

namespace {

#if defined(MPI_ABI_VERSION)
constexpr fusecomm::mpi::Abi kAbi = fusecomm::mpi::kStandardAbi;
#define DECLARED(in_mpich, in_standard, in_open_mpi) in_standard
#elif defined(OPEN_MPI)
constexpr fusecomm::mpi::Abi kAbi = fusecomm::mpi::kOpenMpiAbi;
#define DECLARED(in_mpich, in_standard, in_open_mpi) (intptr_t)dlsym(RTLD_DEFAULT, #in_open_mpi)
#else
constexpr fusecomm::mpi::Abi kAbi = fusecomm::mpi::kMpichAbi;
#define DECLARED(in_mpich, in_standard, in_open_mpi) in_mpich
#endif

void Compare(const char* name, intptr_t real, intptr_t declared) {
  std::printf("%s %s\n", real == declared ? "equal" : "DIFFERENT", name);
}

}  // namespace

#define COMPARE(real, declared) Compare(#real, (intptr_t)(real), declared);
#define COMPARE_ROW(name, in_mpich, in_standard, in_open_mpi, ours) \
  Compare(#name, (intptr_t)(name), DECLARED(in_mpich, in_standard, in_open_mpi));

int main() {
  FUSECOMM_MPI_OBJECTS(COMPARE_ROW)
  FUSECOMM_MPI_OPS(COMPARE_ROW)
  FUSECOMM_MPI_DATATYPES(COMPARE_ROW)
  COMPARE(sizeof(MPI_Comm), kAbi.handle_bytes)
  COMPARE(sizeof(MPI_Datatype), kAbi.handle_bytes)
  COMPARE(sizeof(MPI_Group), kAbi.handle_bytes)
  COMPARE(sizeof(MPI_Op), kAbi.handle_bytes)
  COMPARE(sizeof(MPI_Request), kAbi.handle_bytes)
  COMPARE(sizeof(MPI_Aint), sizeof(int64_t))
  COMPARE(sizeof(MPI_Count), sizeof(int64_t))
  COMPARE(sizeof(MPI_Status), kAbi.status_bytes)
  COMPARE(offsetof(MPI_Status, MPI_ERROR), kAbi.offset_of_error)
  COMPARE(MPI_STATUS_IGNORE, kAbi.status_ignore)
  COMPARE(MPI_STATUSES_IGNORE, kAbi.status_ignore)
  COMPARE(MPI_IN_PLACE, kAbi.in_place)
  COMPARE(MPI_ERR_IN_STATUS, kAbi.err_in_status)
  COMPARE(MPI_COMBINER_DUP, kAbi.combiner_dup)
  COMPARE(MPI_COMBINER_CONTIGUOUS, kAbi.combiner_contiguous)
  COMPARE(MPI_SUCCESS, 0)
  COMPARE(MPI_UNDEFINED < 0, 1)
  COMPARE(MPI_MAX_ERROR_STRING >= 256, 1)
}
