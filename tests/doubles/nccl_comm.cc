#include "tests/doubles/nccl_comm.h"

#include <algorithm>
#include <cstring>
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
  if (!comm->aborted && comm->wire->Advance(transfers)) {
    for (const auto& epilogue : group.epilogues) epilogue();
    return true;
  }
  if (comm->aborted ||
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

// commDestroySync and commFree.
ncclResult_t End(ncclComm_t comm) {
  if (std::exchange(comm->gone, true)) Misuse("a communicator was ended twice");
  WaitUntil([comm] { return comm->state != ncclInProgress; });
  if (comm->job.joinable()) comm->job.join();
  WaitForDevice();
  WaitUntil([comm] { return comm->callers == 0; });
  comm->aborted = true;
  comm->fabric.reset();
  comm->wire.reset();
  return ncclSuccess;
}

}  // namespace

Use::Use(const char* function, ncclComm_t comm, bool may_be_in_progress) : comm_(comm) {
  if (comm == nullptr) Misuse(std::string(function) + " has no communicator");
  if (++comm->callers > 1) Misuse(std::string(function) + " overlaps another thread's call");
  lock_ = Enter(function);
  if (comm->gone) Misuse(std::string(function) + " comes after the communicator's end");
  if (comm->state == ncclInProgress && !may_be_in_progress)
    Misuse(std::string(function) + " comes while the communicator is in progress");
}

// ncclTransportP2pSetup: the first use of a connection holds the host until the peer comes.
ncclResult_t Launch(const std::shared_ptr<Group>& group) {
  ncclComm* const comm = group->comm;
  if (comm->state != ncclSuccess) return comm->state;
  return RunJob(comm, [=] {
    bool connected = false;
    WaitUntil([&] {
      connected = comm->wire->Connect(group->transfers);
      return connected || comm->aborted || NoticesDeath(comm, group->transfers);
    });
    if (connected) EnqueueKernel(group);
    return connected ? ncclSuccess : ncclRemoteError;
  });
}

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  const char* const pretended = std::getenv("DOUBLES_NCCL_VERSION");
  *version = pretended != nullptr ? std::stoi(pretended) : NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote process exited or there was a network error"
                                   : "unhandled cuda error";
}
const char* ncclGetLastError(ncclComm_t comm) { return ""; }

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
  comm->wire.emplace(id.internal, rank, size);
  return RunJob(comm, [comm] {
    WaitUntil([comm] { return comm->aborted || comm->wire->AllHaveJoined(); });
    if (!comm->aborted) comm->fabric.emplace(comm->config, *comm->wire, comm->size, comm->rank);
    WaitUntil([comm] { return comm->aborted || !comm->fabric->stalls(); });
    return comm->aborted ? ncclInternalError : ncclSuccess;
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const Use use("ncclCommGetAsyncError", comm, /*may_be_in_progress=*/true);
  *state = comm->state;
  if (*state != ncclInProgress && comm->job.joinable()) comm->job.join();
  return ncclSuccess;
}

// It blocks in either mode (ncclAsyncLaunch), and may come while another thread is stuck in a call.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const auto lock = Enter("ncclCommAbort");
  comm->aborted = true;
  return End(comm);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const Use use("ncclCommFinalize", comm);
  return RunJob(comm, [] { return ncclSuccess; });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const auto lock = Enter("ncclCommDestroy");
  if (comm->callers > 0 || comm->state == ncclInProgress)
    Misuse("a communicator was destroyed while in use");
  return End(comm);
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
