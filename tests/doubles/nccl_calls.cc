// NCCL's collectives and messages on the pretended GPU. As with the real ones, the order of a sum
// depends on the element's place in its call.
#include <utility>

#include "comm/memory/cuda/kernel_bodies.h"
#include "tests/doubles/nccl_comm.h"

namespace fusecomm::doubles {
namespace {

thread_local std::shared_ptr<Group> group;
thread_local int depth = 0;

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

// Runs `add` on the open group, or on one of its own.
ncclResult_t AddCall(const char* function, ncclComm_t comm, cudaStream_t stream,
                     const std::function<void()>& add) {
  ncclGroupStart();
  {
    const Use use(function, comm);
    if (group->comm != nullptr && (group->comm != comm || group->stream != stream))
      Misuse("the double takes one communicator and one stream in a group");
    group->comm = comm;
    group->stream = stream;
    add();
  }
  return ncclGroupEnd();
}

ncclResult_t AddCollective(const char* function, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream, const std::function<void(size_t bytes)>& add) {
  return AddCall(function, comm, stream, [&] {
    if (count == 0) return;
    group->signature =
        std::hash<std::string>()(function + std::to_string(count * ncclNumTypes + type));
    add(count * ElementBytes(DTypeOf(type)));
  });
}

void Send(int peer, const std::byte* data, size_t bytes) {
  group->transfers.push_back({true, group->signature, peer, const_cast<std::byte*>(data), bytes});
}

// Outputs are written only at the end, since they may be the inputs.
const std::byte* Receive(int peer, size_t bytes) {
  std::byte* const inbox = group->inboxes.emplace_back(bytes).data();
  group->transfers.push_back({false, group->signature, peer, inbox, bytes});
  return inbox;
}

// A rank's own part stays untouched if it is in place.
void ReceiveInto(int peer, std::byte* out, size_t bytes, const std::byte* own) {
  if (peer != group->comm->rank || out != own) group->outputs.emplace_back(out, bytes);
  group->epilogues.emplace_back(
      [=, inbox = Receive(peer, bytes)] { std::copy_n(inbox, bytes, out); });
}

// As in a ring, each stretch of the buffer starts at another rank, and every step rounds.
void ReceiveReduced(std::byte* out, size_t count, DType dtype, Op op) {
  std::vector<const std::byte*> inputs(group->comm->size);
  for (int peer = 0; peer < group->comm->size; ++peer)
    inputs[peer] = Receive(peer, count * ElementBytes(dtype));
  group->outputs.emplace_back(out, count * ElementBytes(dtype));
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

void AddMessage(bool is_send, const void* data, size_t count, ncclDataType_t type, int peer) {
  const std::span buffer(count == 0 ? nullptr : Reach(data), count * ElementBytes(DTypeOf(type)));
  group->transfers.push_back({is_send, 0, peer, buffer.data(), buffer.size()});
  if (!is_send) group->outputs.push_back(buffer);
}

void Announce(const char* function, size_t count, size_t bytes, ncclRedOp_t op) {
  group->has_algorithms &= group->comm->fabric->Announce(function, count, bytes, op);
}

}  // namespace

Group* OpenGroup() { return group.get(); }

extern "C" {

ncclResult_t ncclGroupStart() {
  if (depth++ == 0) group = std::make_shared<Group>();
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (depth == 0) Misuse("a group was ended that this thread has not started");
  if (--depth > 0) return ncclSuccess;
  const std::shared_ptr<Group> ended = std::exchange(group, nullptr);
  for (ncclComm_t comm : ended->aborted) {
    const auto lock = Enter("ncclGroupEnd");
    Reclaim(comm);
  }
  if (ended->comm == nullptr) return ncclSuccess;
  const Use use("ncclGroupEnd", ended->comm);
  return Launch(ended);
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return AddCollective("ncclAllReduce", count, type, comm, stream, [&](size_t bytes) {
    Announce("AllReduce", count, bytes, op);
    for (int peer = 0; peer < comm->size; ++peer) Send(peer, Reach(in), bytes);
    ReceiveReduced(Reach(out), count, DTypeOf(type), OpOf(op));
  });
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return AddCollective("ncclReduce", count, type, comm, stream, [&](size_t bytes) {
    Send(root, Reach(in), bytes);
    if (comm->rank == root) ReceiveReduced(Reach(out), count, DTypeOf(type), OpOf(op));
  });
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return AddCollective("ncclReduceScatter", count, type, comm, stream, [&](size_t bytes) {
    Announce("ReduceScatter", count, bytes * comm->size, op);
    for (int peer = 0; peer < comm->size; ++peer) Send(peer, Reach(in) + peer * bytes, bytes);
    ReceiveReduced(Reach(out), count, DTypeOf(type), OpOf(op));
  });
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return AddCollective("ncclAllGather", count, type, comm, stream, [&](size_t bytes) {
    Announce("AllGather", bytes, bytes * comm->size, ncclSum);
    for (int peer = 0; peer < comm->size; ++peer) {
      Send(peer, Reach(in), bytes);
      ReceiveInto(peer, Reach(out) + peer * bytes, bytes, Reach(in));
    }
  });
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return AddCollective("ncclBroadcast", count, type, comm, stream, [&](size_t bytes) {
    for (int peer = 0; peer < comm->size && comm->rank == root; ++peer)
      Send(peer, Reach(in), bytes);
    ReceiveInto(root, Reach(out), bytes, Reach(in));
  });
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return AddCall("ncclSend", comm, stream, [&] { AddMessage(true, data, count, type, peer); });
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return AddCall("ncclRecv", comm, stream, [&] { AddMessage(false, data, count, type, peer); });
}

}  // extern "C"
}  // namespace fusecomm::doubles
