#include "tests/doubles/nccl_comm.h"

#include <algorithm>
#include <cstring>
#include <ranges>
#include <utility>

namespace fusecomm::doubles {
namespace {

// ncclGroupEndInternal: a non-blocking communicator does each job on a new thread.
ncclResult_t RunJob(ncclComm_t comm, const std::function<ncclResult_t()>& job) {
  if (comm->config.blocking != 0) return job();
  if (comm->job.joinable()) Misuse("a call came before the poll that ends the last one");
  comm->state = ncclInProgress;
  comm->job = std::thread([=] {
    std::this_thread::sleep_for(std::chrono::microseconds(50));
    const auto lock = Enter("a thread of NCCL");
    const ncclResult_t result = job();
    if (comm->state == ncclInProgress) comm->state = result;
  });
  return ncclInProgress;
}

template <typename Predicate>
bool AwaitsAny(const std::vector<Transfer>& transfers, Predicate is_such_a_peer) {
  return std::ranges::any_of(transfers, [&](const Transfer& transfer) {
    return !transfer.done && is_such_a_peer(transfer.peer);
  });
}

// socketProgress sees the closed connection.
bool NoticesDeath(ncclComm_t comm, const std::vector<Transfer>& transfers) {
  return Variable("DOUBLES_DEAD_PEER") == "error" &&
         AwaitsAny(transfers, [comm](int peer) { return comm->wire->IsDead(peer); });
}

// checkAbort: an aborted kernel stops waiting and goes through its motions, which its peers take
// for data.
bool RunKernel(const Group& group, std::vector<Transfer>& transfers) {
  ncclComm* const comm = group.comm;
  if (comm->aborted && comm->wire) comm->wire->TellOfAbort();
  if (!comm->aborted && comm->fabric->is_stuck()) return false;
  if (!comm->aborted && comm->wire->Advance(transfers)) {
    for (const auto& epilogue : group.epilogues) epilogue();
    return true;
  }
  if (comm->aborted || (comm->wire->IsGarbled() && Variable("DOUBLES_MISMATCH") != "hang") ||
      AwaitsAny(transfers, [comm](int peer) { return comm->wire->HasAborted(peer); })) {
    for (const std::span<std::byte> output : group.outputs)
      std::ranges::fill(output, std::byte{0x4b});
    return true;
  }
  if (comm->state == ncclSuccess && NoticesDeath(comm, transfers)) comm->state = ncclRemoteError;
  return false;
}

// The GPU may have room for only one collective, so all ranks must launch those of all their
// communicators in one order ("Using multiple NCCL communicators concurrently").
void EnqueueKernel(const std::shared_ptr<Group>& group) {
  static std::pair<CUstream, size_t> last_collective(CUstream_st::Of(nullptr), 0);
  CUstream stream = CUstream_st::Of(group->stream);
  const bool is_ordered = group->signature != 0 && stream->capture == nullptr;
  if (is_ordered)
    Enqueue(stream, [last = last_collective] { return RunUntil(last.first, last.second); });
  Enqueue(stream,
          [group, transfers = group->transfers]() mutable { return RunKernel(*group, transfers); });
  if (is_ordered) last_collective = {stream, stream->end()};
}

template <typename Predicate>
bool AnyPeerOn(ncclComm_t comm, int node, Predicate is_such_a_peer) {
  return std::ranges::any_of(std::views::iota(0, comm->size), [&](int peer) {
    return peer != comm->rank && comm->wire->NodeOf(peer) == node && is_such_a_peer(peer);
  });
}

// ncclTopoGetIntermediateRank picks a neighbour's proxy, which must still be there.
bool HasLostItsProxy(const Group& group) {
  const Wire& wire = *group.comm->wire;
  const int node = wire.NodeOf(group.comm->rank);
  return Variable("DOUBLES_PXN") == "1" &&
         AwaitsAny(group.transfers, [&](int peer) { return wire.NodeOf(peer) != node; }) &&
         AnyPeerOn(group.comm, node, [&](int peer) { return wire.IsDead(peer); });
}

// ncclTransportP2pSetup: the first use of a connection holds the host until the peer comes. After
// each refusal, socketConnectCheck sleeps 100 ms longer, and does not look at the abort flag.
ncclResult_t Connect(const Group& group) {
  constexpr int kMostRetries = 34;
  ncclComm* const comm = group.comm;
  for (int retries = 1; retries <= kMostRetries; ++retries) {
    bool connected = false;
    WaitUntil([&] {
      connected = comm->wire->Connect(group.transfers);
      return connected || comm->aborted ||
             AwaitsAny(group.transfers, [comm](int peer) { return comm->wire->IsDead(peer); });
    });
    if (connected) return ncclSuccess;
    if (comm->aborted || NoticesDeath(comm, group.transfers)) break;
    const auto end = std::chrono::steady_clock::now() + retries * std::chrono::milliseconds(100);
    WaitUntil([end] { return std::chrono::steady_clock::now() > end; });
  }
  return ncclRemoteError;
}

}  // namespace

// commDestroySync and commFree, which wait for NCCL's own threads but for no caller.
ncclResult_t Reclaim(ncclComm_t comm) {
  if (std::exchange(comm->gone, true)) Misuse("a communicator was ended twice");
  if (comm->callers > 0) Misuse("a communicator was freed under a caller");
  WaitUntil([comm] { return comm->state != ncclInProgress; });
  if (comm->job.joinable()) comm->job.join();
  WaitForDevice();
  TakeTime(500);
  // ncclProxyService goes on until the node's other ranks have closed their connections to it.
  comm->wire->TellOfClosing();
  WaitUntil([comm] {
    const Wire& wire = *comm->wire;
    return comm->aborted || !AnyPeerOn(comm, wire.NodeOf(comm->rank), [&](int peer) {
             return !wire.IsClosing(peer) && !wire.IsDead(peer);
           });
  });
  comm->aborted = true;
  comm->fabric.reset();
  comm->wire.reset();
  return ncclSuccess;
}

Use::Use(const char* function, ncclComm_t comm, bool may_be_in_progress) : comm_(comm) {
  if (comm == nullptr) Misuse(std::string(function) + " has no communicator");
  if (++comm->callers > 1) Misuse(std::string(function) + " overlaps another thread's call");
  lock_ = Enter(function);
  if (comm->gone) Misuse(std::string(function) + " comes after the communicator's end");
  if (comm->state == ncclInProgress && !may_be_in_progress)
    Misuse(std::string(function) + " comes while the communicator is in progress");
}

ncclResult_t Launch(const std::shared_ptr<Group>& group) {
  ncclComm* const comm = group->comm;
  if (comm->state != ncclSuccess) return comm->state;
  return RunJob(comm, [=] {
    if (!group->has_algorithms) return ncclInvalidUsage;
    if (HasLostItsProxy(*group)) return ncclSystemError;
    const ncclResult_t result = Connect(*group);
    if (result == ncclSuccess) EnqueueKernel(group);
    return result;
  });
}

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = NcclVersion();
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  if (result == ncclRemoteError) return "remote process exited or there was a network error";
  if (result == ncclInvalidUsage) return "invalid usage";
  return result == ncclSystemError ? "unhandled system error" : "unhandled cuda error";
}
const char* ncclGetLastError(ncclComm_t comm) {
  const auto lock = Enter("ncclGetLastError");
  return last_warning;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  Wire::NewName().copy(id->internal, sizeof(id->internal) - 1);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* created, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* given) {
  static auto& comms = *new std::list<ncclComm>;
  const auto lock = Enter("ncclCommInitRankConfig");
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  if (given != nullptr && given->magic != config.magic) Misuse("the config is not initialised");
  if (given != nullptr) std::memcpy(&config, given, std::min(given->size, sizeof(config)));
  if (const std::string_view forced = Variable("NCCL_COMM_BLOCKING"); !forced.empty())
    config.blocking = forced == "1" ? 1 : 0;
  ncclComm* const comm = *created = &comms.emplace_back(rank, size, config);
  comm->fabric.emplace(config);
  comm->wire.emplace(id.internal, rank, size, comm->fabric->offers_collnet());
  return RunJob(comm, [comm] {
    TakeTime(1000);
    WaitUntil([comm] { return comm->aborted || comm->wire->AllHaveJoined(); });
    if (!comm->aborted) comm->fabric->Connect(comm->config, *comm->wire, comm->size, comm->rank);
    WaitUntil([comm] {
      return comm->aborted || !comm->fabric->is_half_connected() ||
             AnyPeerOn(comm, 1, [comm](int peer) { return comm->wire->IsDead(peer); });
    });
    return comm->aborted ? ncclInternalError : ncclSuccess;
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const Use use("ncclCommGetAsyncError", comm, /*may_be_in_progress=*/true);
  RunUrgentStreams();  // A real GPU needs no call of CUDA to go on.
  *state = comm->state;
  if (*state != ncclInProgress && comm->job.joinable()) comm->job.join();
  return ncclSuccess;
}

// It blocks in either mode. From 2.22 on, ncclAsyncLaunch puts the freeing off until a group's end.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const auto lock = Enter("ncclCommAbort");
  comm->aborted = true;
  if (OpenGroup() == nullptr || NcclVersion() < 22200) return Reclaim(comm);
  OpenGroup()->aborted.push_back(comm);
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const Use use("ncclCommFinalize", comm);
  return RunJob(comm, [] { return ncclSuccess; });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const auto lock = Enter("ncclCommDestroy");
  if (comm->callers > 0 || comm->state == ncclInProgress)
    Misuse("a communicator was destroyed while in use");
  return Reclaim(comm);
}

ncclResult_t ncclMemAlloc(void** data, size_t bytes) {
  const auto lock = Enter("ncclMemAlloc");
  *data = Allocate(bytes, /*mapped=*/true);
  return *data != nullptr ? ncclSuccess : ncclUnhandledCudaError;
}

// ncclCuMemFree unmaps at once. Without cuMem this is cudaFree.
ncclResult_t ncclMemFree(void* data) {
  const auto lock = Enter("ncclMemFree");
  if (Variable("NCCL_CUMEM_ENABLE") == "0") WaitForDevice();
  Free(data);
  return ncclSuccess;
}

ncclResult_t ncclCommRegister(ncclComm_t comm, void* data, size_t bytes, void** handle) {
  const Use use("ncclCommRegister", comm);
  *handle = Reach(data);
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void* handle) {
  const Use use("ncclCommDeregister", comm);
  return ncclSuccess;
}

}  // extern "C"
}  // namespace fusecomm::doubles
