// NCCL's functions on the pretended GPU. As with the real one, the order of a sum depends on the
// element's place in its call, a dead peer is a hang, and a call may return before it is enqueued.
#include <nccl.h>

#include <cstring>
#include <list>
#include <memory>
#include <optional>
#include <utility>

#include "comm/memory/cuda/kernel_bodies.h"
#include "tests/doubles/device.h"
#include "tests/doubles/fabric.h"
#include "tests/doubles/wire.h"

namespace fusecomm::doubles {
namespace {

// The calls between a start and an end, which run together.
struct Group {
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<Transfer> transfers;
  std::list<std::vector<std::byte>> inboxes;
  std::vector<std::function<void()>> epilogues;
};

struct Link {
  Link(const char* name, int rank, int size) : wire(name, rank, size) {}
  Wire wire;
  bool aborted = false;
};

}  // namespace
}  // namespace fusecomm::doubles

struct ncclComm {
  int rank;
  int size;
  ncclConfig_t config;
  std::shared_ptr<fusecomm::doubles::Link> link;
  std::optional<fusecomm::doubles::Fabric> fabric;  // Once all have joined.
  int groups = 0;
  std::function<void()> late_launch;
};

namespace fusecomm::doubles {
namespace {

thread_local std::shared_ptr<Group> group;

DType DTypeOf(ncclDataType_t type) {
  switch (type) {
    case ncclInt8:
      return DType::kInt8;
    case ncclUint8:
      return DType::kUint8;
    case ncclInt32:
      return DType::kInt32;
    case ncclInt64:
      return DType::kInt64;
    case ncclFloat16:
      return DType::kFloat16;
    case ncclBfloat16:
      return DType::kBFloat16;
    case ncclFloat32:
      return DType::kFloat32;
    case ncclFloat64:
      return DType::kFloat64;
    default:
      Misuse("an unexpected type");
  }
}

Op OpOf(ncclRedOp_t op) {
  if (op > ncclMin) Misuse("an op that SHARP could not do");
  return op == ncclSum    ? Op::kSum
         : op == ncclProd ? Op::kProd
         : op == ncclMax  ? Op::kMax
                          : Op::kMin;
}

std::unique_lock<std::mutex> Join(const char* function, ncclComm_t comm, cudaStream_t stream) {
  auto lock = Enter(function);
  if (group == nullptr) Misuse("the double takes calls only in groups");
  if (!comm->fabric || comm->late_launch)
    Misuse("a call on a communicator that is still in progress");
  group->comm = comm;
  group->stream = stream;
  return lock;
}

void Send(int peer, const std::byte* data, size_t bytes) {
  group->transfers.push_back({true, true, peer, const_cast<std::byte*>(data), bytes});
}

// Outputs are written only at the end, since they may be the inputs.
const std::byte* Receive(int peer, size_t bytes) {
  std::byte* const inbox = group->inboxes.emplace_back(bytes).data();
  group->transfers.push_back({false, true, peer, inbox, bytes});
  return inbox;
}

void ReceiveInto(int peer, std::byte* out, size_t bytes) {
  group->epilogues.emplace_back(
      [=, inbox = Receive(peer, bytes)] { std::copy_n(inbox, bytes, out); });
}

// As in a ring, each stretch of the buffer starts at another rank, and every step rounds.
void ReceiveReduced(std::byte* out, size_t count, DType dtype, Op op) {
  std::vector<const std::byte*> inputs(group->comm->size);
  for (int peer = 0; peer < group->comm->size; ++peer)
    inputs[peer] = Receive(peer, count * ElementBytes(dtype));
  group->epilogues.emplace_back([=] {
    cuda::WithType(dtype, [&]<typename T>(T) {
      const size_t ranks = inputs.size();
      for (size_t first = 0; first < ranks; ++first) {
        for (size_t step = 0; step < ranks; ++step) {
          const auto* const next = reinterpret_cast<const T*>(inputs[(first + step) % ranks]);
          T* const total = reinterpret_cast<T*>(out);
          for (size_t i = count * first / ranks, end = count * (first + 1) / ranks; i < end; ++i) {
            total[i] = step == 0
                           ? next[i]
                           : static_cast<T>(cuda::Combine<cuda::Wide<T>>(op, total[i], next[i]));
          }
        }
      }
    });
  });
}

ncclResult_t AddMessage(bool is_send, const void* data, size_t count, ncclDataType_t type,
                        int peer) {
  group->transfers.push_back({is_send, false, peer, count == 0 ? nullptr : Reach(data),
                              count * ElementBytes(DTypeOf(type))});
  return ncclSuccess;
}

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  const char* const pretended = std::getenv("DOUBLES_NCCL_VERSION");
  *version = pretended != nullptr ? std::stoi(pretended) : NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclInvalidUsage ? "invalid usage" : "unhandled cuda error";
}
const char* ncclGetLastError(ncclComm_t comm) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  Wire::NewName().copy(id->internal, sizeof(id->internal) - 1);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* given) {
  const auto lock = Enter("ncclCommInitRankConfig");
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  if (given->magic != config.magic || given->blocking != 0)
    Misuse("the config is not that of a non-blocking communicator");
  std::memcpy(&config, given, std::min(given->size, sizeof(config)));
  *comm = new ncclComm{rank, size, config, std::make_shared<Link>(id.internal, rank, size)};
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const auto lock = Enter("ncclCommGetAsyncError");
  const Wire& wire = comm->link->wire;
  *state = wire.lengths_differed()              ? ncclInvalidUsage
           : comm->fabric && !comm->late_launch ? ncclSuccess
                                                : ncclInProgress;
  if (!comm->fabric && wire.AllHaveJoined())
    comm->fabric.emplace(comm->config, wire.nodes(), comm->size, comm->rank);
  if (comm->late_launch) std::exchange(comm->late_launch, nullptr)();
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const auto lock = Enter("ncclCommAbort");
  comm->link->aborted = true;
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) { return ncclSuccess; }

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const auto lock = Enter("ncclCommDestroy");
  if (comm->link.use_count() > 1) Misuse("a communicator was destroyed with work on its stream");
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclMemAlloc(void** data, size_t bytes) {
  const auto lock = Enter("ncclMemAlloc");
  *data = Allocate(bytes);
  return *data != nullptr ? ncclSuccess : ncclUnhandledCudaError;
}

ncclResult_t ncclMemFree(void* data) {
  const auto lock = Enter("ncclMemFree");
  Free(data);
  return ncclSuccess;
}

ncclResult_t ncclCommRegister(ncclComm_t comm, void* data, size_t bytes, void** handle) {
  const auto lock = Enter("ncclCommRegister");
  *handle = Reach(data);
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void* handle) { return ncclSuccess; }

ncclResult_t ncclGroupStart() {
  group = std::make_shared<Group>();
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const auto lock = Enter("ncclGroupEnd");
  const std::shared_ptr<Group> ended = std::exchange(group, nullptr);
  ncclComm* const comm = ended->comm;
  if (comm == nullptr) return ncclSuccess;
  comm->late_launch = [ended, link = comm->link] {
    Enqueue(ended->stream, [ended, link] {
      if (link->aborted) return true;
      if (!link->wire.Advance(ended->transfers)) return false;
      for (const auto& epilogue : ended->epilogues) epilogue();
      return true;
    });
  };
  if (comm->groups++ % 3 == 0) return ncclInProgress;
  std::exchange(comm->late_launch, nullptr)();
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  const auto lock = Join("ncclAllReduce", comm, stream);
  const size_t bytes = count * ElementBytes(DTypeOf(type));
  if (count == 0) return ncclSuccess;
  comm->fabric->Announce("AllReduce", bytes, op);
  for (int peer = 0; peer < comm->size; ++peer) Send(peer, Reach(in), bytes);
  ReceiveReduced(Reach(out), count, DTypeOf(type), OpOf(op));
  return ncclSuccess;
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  const auto lock = Join("ncclReduce", comm, stream);
  if (count == 0) return ncclSuccess;
  Send(root, Reach(in), count * ElementBytes(DTypeOf(type)));
  if (comm->rank == root) ReceiveReduced(Reach(out), count, DTypeOf(type), OpOf(op));
  return ncclSuccess;
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  const auto lock = Join("ncclReduceScatter", comm, stream);
  const size_t bytes = count * ElementBytes(DTypeOf(type));
  if (count == 0) return ncclSuccess;
  comm->fabric->Announce("ReduceScatter", bytes, op);
  for (int peer = 0; peer < comm->size; ++peer) Send(peer, Reach(in) + peer * bytes, bytes);
  ReceiveReduced(Reach(out), count, DTypeOf(type), OpOf(op));
  return ncclSuccess;
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  const auto lock = Join("ncclAllGather", comm, stream);
  const size_t bytes = count * ElementBytes(DTypeOf(type));
  if (count == 0) return ncclSuccess;
  comm->fabric->Announce("AllGather", bytes, ncclSum);
  for (int peer = 0; peer < comm->size; ++peer) {
    Send(peer, Reach(in), bytes);
    ReceiveInto(peer, Reach(out) + peer * bytes, bytes);
  }
  return ncclSuccess;
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  const auto lock = Join("ncclBroadcast", comm, stream);
  const size_t bytes = count * ElementBytes(DTypeOf(type));
  if (count == 0) return ncclSuccess;
  for (int peer = 0; peer < comm->size && comm->rank == root; ++peer) Send(peer, Reach(in), bytes);
  ReceiveInto(root, Reach(out), bytes);
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  const auto lock = Join("ncclSend", comm, stream);
  return AddMessage(true, data, count, type, peer);
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  const auto lock = Join("ncclRecv", comm, stream);
  return AddMessage(false, data, count, type, peer);
}

}  // extern "C"
}  // namespace fusecomm::doubles
