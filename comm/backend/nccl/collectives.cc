#include "comm/backend/nccl/collectives.h"

#include <algorithm>

namespace fusecomm::nccl {
namespace {

// A default bucket is reduced in one round.
constexpr size_t kScratchBytes = 33 * kMiB;

}  // namespace

absl::Status Collectives::Copy(const CopyList* copies, cuda::Scaling scaling) const {
  return copies == nullptr ? absl::OkStatus()
                           : session_.gpu().launcher().Copy(*copies, scaling, session_.stream());
}

// An average is a sum and a scale, because NVLink SHARP cannot do NCCL's own. The scale rides on
// unpacking if there is any; but float16 is scaled first, or its sum could overflow.
absl::Status Collectives::Enqueue(const Call& call, const CopyList* before, const CopyList* after) {
  const bool all_reduce = call.collective == Collective::kAllReduce;
  if (!MovesData(call.collective)) return Barrier();
  if (call.op == Op::kProd) session_.evidence().NoteUnsupportedOp();
  if (!all_reduce) layout_.Assign(call, session_.rank(), session_.size());

  const auto reduction = kernels::Reduction::Of(call.dtype, call.op, call.scale, session_.size());
  const cuda::Scaling scaling{reduction.multiplier, reduction.divisor};
  const bool scale_first = call.dtype == DType::kFloat16 && !scaling.none();
  const std::optional<int> type = TypeOf(call.dtype);
  const std::optional<int> op = OpOf(reduction.op, call.dtype);
  const bool can_scale =
      scale_first ? all_reduce || before != nullptr : IsFloat(call.dtype) || scaling.none();
  if (!Reduces(call.collective) || reproducible_ || !type || !op || !can_scale) {
    FUSECOMM_RETURN_IF_ERROR(Copy(before));
    FUSECOMM_RETURN_IF_ERROR(Reduces(call.collective) ? ReduceInOrder(call, reduction)
                                                      : Move(call));
    return Copy(after);
  }

  const cuda::Launcher& launcher = session_.gpu().launcher();
  const Elements result{
      call.out_bytes(),
      all_reduce ? call.count : layout_.sends[session_.rank()].bytes / ElementBytes(call.dtype),
      call.dtype};
  Call summed = call;
  FUSECOMM_RETURN_IF_ERROR(Copy(before, scale_first ? scaling : cuda::Scaling()));
  if (scale_first && before == nullptr) {
    FUSECOMM_RETURN_IF_ERROR(launcher.Scale(result, call.in_bytes(), scaling, session_.stream()));
    summed.in = call.out;
  }
  FUSECOMM_RETURN_IF_ERROR(ReduceNatively(summed, *type, *op));
  if (scale_first || scaling.none()) return Copy(after);
  return after != nullptr ? Copy(after, scaling)
                          : launcher.Scale(result, result.data, scaling, session_.stream());
}

void Collectives::ListOutputs(const Call& call, const CopyList* after,
                              std::vector<cuda::Bytes>& outputs) {
  const auto add = [&](std::byte* data, size_t bytes) {
    if (!outputs.empty() && outputs.back().data + outputs.back().size == data) {
      outputs.back().size += bytes;
    } else if (bytes > 0) {
      outputs.push_back({data, bytes});
    }
  };
  const int rank = session_.rank();
  if (call.collective == Collective::kAllReduce) {
    add(call.out_bytes(), call.bytes());
  } else if (MovesData(call.collective)) {
    layout_.Assign(call, rank, session_.size());
    if (Reduces(call.collective)) add(call.out_bytes(), layout_.sends[rank].bytes);
    for (int peer = 0; peer < session_.size(); ++peer) {
      std::byte* const target = call.out_bytes() + layout_.recvs[peer].offset;
      if (peer != rank || target != call.in_bytes() + layout_.sends[rank].offset)
        add(target, layout_.recvs[peer].bytes);
    }
  }
  if (after == nullptr) return;
  for (const CopyList::Entry& entry : after->entries)
    add(entry.to, entry.count * ElementBytes(after->to));
}

absl::Status Collectives::ReduceNatively(const Call& call, int type, int op) {
  const Api& api = session_.api();
  const Comm comm = session_.comm();
  const cuda::Stream stream = session_.stream();
  return session_.Group([&](Session::Note note) {
    if (call.collective == Collective::kAllReduce)
      return note(api.ncclAllReduce(call.in, call.out, call.count, type, op, comm, stream));
    if (call.collective == Collective::kReduceScatter && call.counts.empty()) {
      return note(api.ncclReduceScatter(call.in, call.out, call.count, type, op, comm, stream));
    }
    if (call.collective == Collective::kReduceScatter) session_.evidence().NoteUnevenParts();
    for (int owner = 0; owner < session_.size(); ++owner) {
      const Piece part = layout_.sends[owner];
      if (part.bytes == 0) continue;
      note(api.ncclReduce(call.in_bytes() + part.offset,
                          owner == session_.rank() ? call.out : nullptr,
                          part.bytes / ElementBytes(call.dtype), type, op, owner, comm, stream));
    }
  });
}

absl::Status Collectives::Move(const Call& call) {
  const Api& api = session_.api();
  const bool all_gather = call.collective == Collective::kAllGather && call.counts.empty();
  if (!all_gather && call.collective == Collective::kAllGather)
    session_.evidence().NoteUnevenParts();
  if (!all_gather && call.collective != Collective::kBroadcast)
    return Exchange(call.in_bytes(), call.out_bytes());
  return session_.Group([&](Session::Note note) {
    note(all_gather ? api.ncclAllGather(call.in, call.out, call.bytes(), kBytes, session_.comm(),
                                        session_.stream())
                    : api.ncclBroadcast(session_.rank() == call.root ? call.in : call.out, call.out,
                                        call.bytes(), kBytes, call.root, session_.comm(),
                                        session_.stream()));
  });
}

// Moves the pieces of `layout_`.
absl::Status Collectives::Exchange(const std::byte* in, std::byte* out) {
  const Api& api = session_.api();
  return session_.Group([&](Session::Note note) {
    for (int peer = 0; peer < session_.size(); ++peer) {
      const Piece send = layout_.sends[peer];
      const Piece recv = layout_.recvs[peer];
      if (peer == session_.rank() && in + send.offset == out + recv.offset) continue;
      if (send.bytes > 0)
        note(api.ncclSend(in + send.offset, send.bytes, kBytes, peer, session_.comm(),
                          session_.stream()));
      if (recv.bytes > 0)
        note(api.ncclRecv(out + recv.offset, recv.bytes, kBytes, peer, session_.comm(),
                          session_.stream()));
    }
  });
}

// NCCL drops a collective of no elements, so this has one.
absl::Status Collectives::Barrier() {
  if (token_ == nullptr) {
    FUSECOMM_ASSIGN_OR_RETURN(token_, session_.gpu().Allocate(1));
  }
  return ReduceNatively(
      {.collective = Collective::kAllReduce, .in = token_.get(), .out = token_.get(), .count = 1},
      kBytes, 0);
}

absl::StatusOr<std::byte*> Collectives::Scratch() {
  if (scratch_ == nullptr) {
    FUSECOMM_ASSIGN_OR_RETURN(scratch_, session_.gpu().Allocate(kScratchBytes));
  }
  return scratch_.get();
}

// Each rank owns a part. Window by window, it receives that part from all others into cells of the
// scratch memory, and reduces them at once. In an all-reduce, it then sends the result to all.
absl::Status Collectives::ReduceInOrder(const Call& call, const kernels::Reduction& reduction) {
  const int rank = session_.rank();
  const int size = session_.size();
  const bool all_reduce = call.collective == Collective::kAllReduce;
  const Piece whole{0, call.bytes()};
  std::vector<Piece> parts = all_reduce ? std::vector<Piece>(size) : layout_.sends;
  for (int owner = 0; owner < size && all_reduce; ++owner) parts[owner] = whole.Share(owner, size);
  std::byte* const out = call.out_bytes() + (all_reduce ? parts[rank].offset : 0);
  FUSECOMM_ASSIGN_OR_RETURN(std::byte* const cells, Scratch());
  const size_t window = RoundDown(kScratchBytes / size, cuda::kVectorBytes);
  const size_t longest = std::ranges::max(parts, {}, &Piece::bytes).bytes;
  session_.evidence().NoteBypass();

  for (size_t start = 0; start < longest; start += window) {
    const Piece own = parts[rank].Slice(start, window);
    layout_.Reset(size, /*is_personal=*/true, window);
    for (int peer = 0; peer < size; ++peer) {
      if (peer == rank) continue;
      layout_.sends[peer] = parts[peer].Slice(start, window);
      layout_.recvs[peer] = {peer * window, own.bytes};
    }
    FUSECOMM_RETURN_IF_ERROR(Exchange(call.in_bytes(), cells));
    FUSECOMM_RETURN_IF_ERROR(
        session_.gpu().launcher().Reduce({call.dtype,
                                          reduction.op,
                                          {reduction.multiplier, reduction.divisor},
                                          size,
                                          rank,
                                          call.in_bytes() + own.offset,
                                          cells,
                                          window,
                                          out + start,
                                          own.bytes / ElementBytes(call.dtype)},
                                         session_.stream()));
  }
  if (!all_reduce) return absl::OkStatus();
  layout_.sends.assign(size, parts[rank]);
  layout_.recvs = parts;
  return Exchange(call.out_bytes(), call.out_bytes());
}

}  // namespace fusecomm::nccl
