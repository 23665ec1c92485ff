// The MPI that the program has loaded: its functions and predefined objects.
#pragma once

#include <cstdint>
#include <cstring>

#include "integrations/mpi/abi.h"
#include "integrations/mpi/intercepted.h"

namespace fusecomm::mpi {

// A communicator, datatype, op or request. MPICH's are ints, which are passed as a word is, but
// with anything in the upper half: see Library::Clean(). One that the MPI writes must start as 0.
using Handle = uint64_t;

// The types of the intercepted functions, for counts of the type `N`.
template <typename N>
struct WithCounts {
  int (*Allgather)(void*, N, Handle, void*, N, Handle, Handle);
  int (*Allgatherv)(void*, N, Handle, void*, const N*, const N*, Handle, Handle);
  int (*Allreduce)(void*, void*, N, Handle, Handle, Handle);
  int (*Alltoall)(void*, N, Handle, void*, N, Handle, Handle);
  int (*Alltoallv)(void*, const N*, const N*, Handle, void*, const N*, const N*, Handle, Handle);
  int (*Bcast)(void*, N, Handle, int, Handle);
  int (*Gather)(void*, N, Handle, void*, N, Handle, int, Handle);
  int (*Gatherv)(void*, N, Handle, void*, const N*, const N*, Handle, int, Handle);
  int (*Iallreduce)(void*, void*, N, Handle, Handle, Handle, void*);
  int (*Irecv)(void*, N, Handle, int, int, Handle, void*);
  int (*Recv)(void*, N, Handle, int, int, Handle, void*);
  int (*Reduce)(void*, void*, N, Handle, Handle, int, Handle);
  int (*Reduce_scatter)(void*, void*, const N*, Handle, Handle, Handle);
  int (*Reduce_scatter_block)(void*, void*, N, Handle, Handle, Handle);
  int (*Scatter)(void*, N, Handle, void*, N, Handle, int, Handle);
  int (*Scatterv)(void*, const N*, const N*, Handle, void*, N, Handle, int, Handle);
};

// clang-format off
#define FUSECOMM_MPI_FUNCTIONS(X)                                                          \
  X(Add_error_class, int*)                                                                 \
  X(Add_error_code, int, int*)                                                             \
  X(Add_error_string, int, const char*)                                                    \
  X(Barrier, Handle)                                                                       \
  X(Comm_call_errhandler, Handle, int)                                                     \
  X(Comm_create_keyval, int (*)(Handle, int, void*, void*, void*, int*),                   \
    int (*)(Handle, int, void*, void*), int*, void*)                                       \
  X(Comm_dup, Handle, Handle*)                                                             \
  X(Comm_free, Handle*)                                                                    \
  X(Comm_group, Handle, Handle*)                                                           \
  X(Comm_rank, Handle, int*)                                                               \
  X(Comm_set_attr, Handle, int, void*)                                                     \
  X(Comm_size, Handle, int*)                                                               \
  X(Comm_test_inter, Handle, int*)                                                         \
  X(Grequest_complete, Handle)                                                             \
  X(Grequest_start, int (*)(void*, void*), int (*)(void*), int (*)(void*, int), void*, void*) \
  X(Group_free, Handle*)                                                                   \
  X(Group_translate_ranks, Handle, int, const int*, Handle, int*)                          \
  X(Improbe, int, int, Handle, int*, void*, void*)                                         \
  X(Iprobe, int, int, Handle, int*, void*)                                                 \
  X(Mprobe, int, int, Handle, void*, void*)                                                \
  X(Probe, int, int, Handle, void*)                                                        \
  X(Request_get_status, Handle, int*, void*)                                               \
  X(Request_get_status_all, int, void*, int*, void*)                                       \
  X(Request_get_status_any, int, void*, int*, int*, void*)                                 \
  X(Request_get_status_some, int, void*, int*, int*, void*)                                \
  X(Sendrecv, const void*, int, Handle, int, int, void*, int, Handle, int, int, Handle, void*) \
  X(Test, void*, int*, void*)                                                              \
  X(Testall, int, void*, int*, void*)                                                      \
  X(Testany, int, void*, int*, int*, void*)                                                \
  X(Testsome, int, void*, int*, int*, void*)                                               \
  X(Type_commit, Handle*)                                                                  \
  X(Type_create_hindexed, int, const int*, const int64_t*, Handle, Handle*)                \
  X(Type_dup, Handle, Handle*)                                                             \
  X(Type_free, Handle*)                                                                    \
  X(Type_get_contents, Handle, int, int, int, int*, int64_t*, void*)                       \
  X(Type_get_contents_c, Handle, int64_t, int64_t, int64_t, int64_t, int*, int64_t*,       \
    int64_t*, void*)                                                                       \
  X(Type_get_envelope, Handle, int*, int*, int*, int*)                                     \
  X(Type_get_envelope_c, Handle, int64_t*, int64_t*, int64_t*, int64_t*, int*)             \
  X(Type_get_extent_x, Handle, int64_t*, int64_t*)                                         \
  X(Type_size_x, Handle, int64_t*)                                                         \
  X(Wait, void*, void*)                                                                    \
  X(Waitall, int, void*, void*)                                                            \
  X(Waitany, int, void*, int*, void*)                                                      \
  X(Waitsome, int, void*, int*, int*, void*)
// clang-format on

// The functions are the PMPI_ ones. Those that came with MPI 4 may be null.
struct Library : WithCounts<int> {
  // Returns false if the MPI has none of the known ABIs.
  bool Load(void* library);

  // By its name after "PMPI_".
  void* Function(const char* name) const;
  // The arguments are the columns of a row in abi.h.
  Handle Predefined(Handle in_mpich, Handle in_standard, const char* in_open_mpi) const;

  Handle Clean(Handle given) const { return given & handle_mask; }
  Handle HandleAt(const void* array, size_t index) const {
    if (abi.handle_bytes == sizeof(Handle)) return static_cast<const Handle*>(array)[index];
    return static_cast<const uint32_t*>(array)[index];
  }
  bool IsInPlace(const void* buffer) const {
    return reinterpret_cast<intptr_t>(buffer) == abi.in_place;
  }
  void* status_ignore() const {
    return reinterpret_cast<void*>(abi.status_ignore);  // NOLINT(performance-no-int-to-ptr)
  }

  template <typename N>
  const WithCounts<N>& For() const {
    if constexpr (sizeof(N) == sizeof(int)) {
      return *this;
    } else {
      return large;
    }
  }

  // Lets the MPI move its own messages on. Only for a thread that is inside an MPI call.
  void Progress() const {
    int found = 0;
    Iprobe(0, 0, own_world, &found, status_ignore());
  }

  void* shared_object = nullptr;
  Abi abi{};
  Handle handle_mask = 0;
  WithCounts<int64_t> large{};
  // A copy of MPI_COMM_WORLD. A probe that finds a message makes no progress; none has tag 0 here.
  Handle own_world = 0;
  int world_rank = 0;

#define FUSECOMM_DECLARE(name, in_mpich, in_standard, in_open_mpi, member) Handle member = 0;
  FUSECOMM_MPI_OBJECTS(FUSECOMM_DECLARE)
#undef FUSECOMM_DECLARE
#define FUSECOMM_DECLARE(name, ...) int (*name)(__VA_ARGS__) = nullptr;
  FUSECOMM_MPI_FUNCTIONS(FUSECOMM_DECLARE)
#undef FUSECOMM_DECLARE
};

// MPI_COMM_NULL_COPY_FN.
inline int CopyNoAttribute(Handle, int, void*, void*, void*, int* is_copied) {
  *is_copied = 0;
  return 0;
}

// Filled in once, inside MPI_Init.
inline constinit Library pmpi{};

}  // namespace fusecomm::mpi
