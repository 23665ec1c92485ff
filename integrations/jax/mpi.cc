#include "integrations/jax/mpi.h"

#include <sys/mman.h>

#include <bit>
#include <cstdio>
#include <cstring>
#include <stdexcept>

#include "integrations/jax/job.h"
#include "integrations/jax/xla.h"

namespace fusecomm::jax {
namespace {

// MPItrampoline's handles are words whose values we choose. A communicator is a Group*, with null
// for the world, and an operator is a fusecomm_op. Types and counts come from CurrentOperand().
using Handle = uintptr_t;
constexpr int kSuccess = 0;
constexpr int kFailure = 1;
constexpr size_t kMaxErrorString = 1024;

// XLA allocates its outputs anew for each run, and faulting a large one in by small pages takes
// longer than the collective.
void PreferHugePages(void* out, size_t bytes) {
  constexpr uintptr_t kHugePageBytes = 2 << 20;
  const uintptr_t begin = (std::bit_cast<uintptr_t>(out) + kHugePageBytes - 1) & -kHugePageBytes;
  const uintptr_t end = (std::bit_cast<uintptr_t>(out) + bytes) & -kHugePageBytes;
  if (begin < end) madvise(std::bit_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

int Run(Group* group, auto collective) {
  return TheJob().Run(*group, collective) ? kSuccess : kFailure;
}

int InitThread(int*, char***, int required, int* provided) {
  *provided = required;
  return kSuccess;
}

// JAX calls this before its last computations have ended, so Python stops the job instead.
int Finalize() { return kSuccess; }

// XLA refuses to make groups on other threads, though it runs most computations there.
int IsThreadMain(int* is_main) {
  *is_main = 1;
  return kSuccess;
}

// XLA only logs the world's rank and size.
int CommRank(Group* group, int* rank) {
  *rank = group != nullptr ? group->rank : 0;
  return kSuccess;
}

int CommSize(Group* group, int* size) {
  *size = group != nullptr ? std::ssize(group->members) : 1;
  return kSuccess;
}

int CommSplit(Group* /*world*/, int /*colour*/, int /*key*/, Group** group) {
  *group = &TheJob().MakeGroup(DevicesOfNewGroup());
  return kSuccess;
}

int CommFree(Group** group) {
  TheJob().DestroyGroup(**group);
  return kSuccess;
}

int ErrorString(int /*code*/, char* text, int* length) {
  std::snprintf(text, kMaxErrorString, "fusecomm: %s", TheJob().failure().c_str());
  *length = std::strlen(text);
  return kSuccess;
}

int Allreduce(const void* in, void* out, int, Handle, Handle op, Group* group) {
  const Operand part = CurrentOperand();
  PreferHugePages(out, part.bytes());
  return Run(group, [&](fusecomm_comm* comm) {
    return fusecomm_all_reduce(comm, in, out, part.count, part.dtype, op, nullptr, nullptr);
  });
}

int ReduceScatter(const void* in, void* out, const int*, Handle, Handle op, Group* group) {
  const Operand part = CurrentOperand();
  PreferHugePages(out, part.bytes());
  return Run(group, [&](fusecomm_comm* comm) {
    return fusecomm_reduce_scatter(comm, in, out, part.count, part.dtype, op, nullptr, nullptr);
  });
}

int Allgather(const void* in, int, Handle, void* out, int, Handle, Group* group) {
  const Operand part = CurrentOperand();
  PreferHugePages(out, part.bytes() * group->members.size());
  return Run(group, [&](fusecomm_comm* comm) {
    return fusecomm_all_gather(comm, in, out, part.count, part.dtype, nullptr, nullptr);
  });
}

// For ppermute, XLA starts all its messages and then waits for each. The first wait runs them all.
thread_local std::vector<fusecomm_message> started_messages;

int StartMessage(bool is_send, void* data, int peer, int tag) {
  const Operand part = CurrentOperand();
  if (!is_send) PreferHugePages(data, part.bytes());
  started_messages.push_back({is_send, peer, tag, data, part.count, part.dtype});
  return kSuccess;
}

int Isend(void* in, int, Handle, int peer, int tag, Group* group, Group** request) {
  *request = group;
  return StartMessage(true, in, peer, tag);
}

int Irecv(void* out, int, Handle, int peer, int tag, Group* group, Group** request) {
  *request = group;
  return StartMessage(false, out, peer, tag);
}

int Wait(Group** request, void* /*status*/) {
  static constexpr fusecomm_call_options kExact{
      .struct_size = sizeof(kExact), .same_dtype = 1, .same_count = 1};
  if (started_messages.empty()) return kSuccess;
  const int result = Run(*request, [](fusecomm_comm* comm) {
    return fusecomm_send_recv(comm, started_messages.data(), started_messages.size(), &kExact,
                              nullptr);
  });
  started_messages.clear();
  return result;
}

// One round of all_to_all.
int Sendrecv(void* in, int, Handle, int target, int send_tag, void* out, int, Handle, int source,
             int recv_tag, Group* group, void* status) {
  StartMessage(false, out, source, recv_tag);
  StartMessage(true, in, target, send_tag);
  return Wait(&group, status);
}

}  // namespace

void BindMpi(const Symbols& jaxlib) {
  const auto set = [&](const std::string& name, auto value) {
    const Symbol variable = jaxlib.Find(name);
    if (variable.bytes != sizeof(value))
      throw std::runtime_error("its " + name + " has another type");
    *static_cast<decltype(value)*>(variable.address) = value;
  };
  set("MPI_SUCCESS", kSuccess);
  set("MPI_COMM_WORLD", Handle{0});
  set("MPI_SUM", Handle{FUSECOMM_SUM});
  set("MPI_PROD", Handle{FUSECOMM_PROD});
  set("MPI_MIN", Handle{FUSECOMM_MIN});
  set("MPI_MAX", Handle{FUSECOMM_MAX});
  // XLA compares the type with these two before a minimum or a maximum.
  set("MPI_C_COMPLEX", Handle{FUSECOMM_COMPLEX64});
  set("MPI_C_DOUBLE_COMPLEX", Handle{FUSECOMM_COMPLEX128});

  set("MPIABI_Init_thread", InitThread);
  set("MPIABI_Finalize", Finalize);
  set("MPIABI_Is_thread_main", IsThreadMain);
  set("MPIABI_Comm_rank", CommRank);
  set("MPIABI_Comm_size", CommSize);
  set("MPIABI_Comm_split", CommSplit);
  set("MPIABI_Comm_free", CommFree);
  set("MPIABI_Error_string", ErrorString);
  set("MPIABI_Allreduce", Allreduce);
  set("MPIABI_Reduce_scatter", ReduceScatter);
  set("MPIABI_Allgather", Allgather);
  set("MPIABI_Isend", Isend);
  set("MPIABI_Irecv", Irecv);
  set("MPIABI_Wait", Wait);
  set("MPIABI_Sendrecv", Sendrecv);
}

}  // namespace fusecomm::jax
