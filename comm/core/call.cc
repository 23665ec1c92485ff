#include "comm/core/call.h"

#include <array>
#include <cmath>

#include "comm/core/layout.h"
#include "comm/core/numbers.h"

namespace fusecomm {
namespace {

// Elements that a call touches, and where the smaller buffer may lie in the larger, if anywhere.
struct Extents {
  size_t in = 0;
  size_t out = 0;
  bool may_be_in_place = true;
  size_t in_place_offset = 0;
};

// Saturates, so that an absurd count stays absurd.
size_t SumOfParts(std::span<const size_t> counts, size_t even_count, int parts) {
  size_t sum = 0;
  if (counts.empty()) {
    return __builtin_mul_overflow(even_count, parts, &sum) ? kMaxBufferBytes + 1 : sum;
  }
  for (const size_t count : counts.first(parts)) {
    sum = std::min(sum + std::min(count, kMaxBufferBytes + 1), kMaxBufferBytes + 1);
  }
  return sum;
}

Extents ExtentsOf(const Call& call, int rank, int size) {
  if (call.collective == Collective::kAllReduce) return {.in = call.count, .out = call.count};
  const bool root = rank == call.root;
  const size_t own = call.counts.empty() ? call.count : call.counts[rank];
  const size_t whole = SumOfParts(call.counts, call.count, size);
  const size_t before = SumOfParts(call.counts, call.count, rank);
  switch (call.collective) {
    case Collective::kReduceScatter:
      return {.in = whole, .out = own, .in_place_offset = before};
    case Collective::kAllGather:
      return {.in = own, .out = whole, .in_place_offset = before};
    case Collective::kReduce:
      return {.in = own, .out = root ? own : 0};
    case Collective::kBroadcast:
      return {.in = root ? own : 0, .out = own};
    case Collective::kGather:
      return {.in = own, .out = root ? whole : 0, .in_place_offset = before};
    case Collective::kScatter:
      return {.in = root ? whole : 0, .out = own, .in_place_offset = before};
    case Collective::kUnevenGather:
    case Collective::kUnevenScatter:
      return {.in = whole,
              .out = SumOfParts(call.recv_counts, 0, size),
              .in_place_offset = before + SumOfParts(call.recv_counts, 0, rank)};
    case Collective::kAllToAll:
      return {.in = whole, .out = whole, .may_be_in_place = false};
    default:
      return {.in = whole, .out = SumOfParts(call.recv_counts, 0, size), .may_be_in_place = false};
  }
}

absl::Status ValidateOverlap(const Call& call, const Extents& extents) {
  const size_t element = ElementBytes(call.dtype);
  const auto in = reinterpret_cast<uintptr_t>(call.in);
  const auto out = reinterpret_cast<uintptr_t>(call.out);
  if (extents.in == 0 || extents.out == 0 || in + extents.in * element <= out ||
      out + extents.out * element <= in) {
    return absl::OkStatus();
  }
  if (!extents.may_be_in_place) return Invalid("in and out overlap; it cannot work in place");
  const size_t offset = extents.in_place_offset * element;
  if (extents.in < extents.out ? in == out + offset : out == in + offset) return absl::OkStatus();
  return Invalid("in and out overlap; to work in place, ",
                 extents.in < extents.out ? "in must be out" : "out must be in", " + ", offset,
                 " bytes");
}

// For buffers with gaps, which may even interleave. Only this rank's own part may be in place.
[[gnu::noinline]] absl::Status ValidateDisplacedParts(const Call& call, int rank, int size) {
  for (const size_t* displacements : {call.in_displacements, call.out_displacements}) {
    for (int peer = 0; peer < size && displacements != nullptr; ++peer) {
      if (displacements[peer] > kMaxBufferBytes / ElementBytes(call.dtype))
        return Invalid("the displacement of rank ", peer, " passes the limit of 2^48 bytes");
    }
  }
  struct Part {
    uintptr_t begin;
    uintptr_t end;
    int peer;
    bool is_written;
  };
  Layout layout;
  layout.Assign(call, rank, size);
  std::vector<Part> parts;
  const auto add = [&](const void* buffer, Piece piece, int peer, bool is_written) {
    const uintptr_t begin = reinterpret_cast<uintptr_t>(buffer) + piece.offset;
    if (piece.bytes > 0) parts.push_back({begin, begin + piece.bytes, peer, is_written});
  };
  const bool in_place =
      call.collective != Collective::kUnevenAllToAll &&
      call.in_bytes() + layout.sends[rank].offset == call.out_bytes() + layout.recvs[rank].offset;
  for (int peer = 0; peer < size; ++peer) {
    add(call.out, layout.recvs[peer], peer, true);
    if (!in_place || (layout.personal && peer != rank))
      add(call.in, layout.sends[peer], peer, false);
  }
  if (in_place && call.collective == Collective::kUnevenScatter) return absl::OkStatus();
  std::ranges::sort(parts, {}, &Part::begin);
  const Part* furthest = nullptr;
  for (const Part& part : parts) {
    if (furthest != nullptr && part.begin < furthest->end &&
        (part.is_written || furthest->is_written)) {
      return part.is_written && furthest->is_written
                 ? Invalid("the parts of rank ", furthest->peer, " and rank ", part.peer,
                           " overlap in out")
                 : Invalid("in and out overlap, other than by this rank's own part being in place");
    }
    if (furthest == nullptr || part.end > furthest->end) furthest = &part;
  }
  return absl::OkStatus();
}

absl::Status ValidateDType(DType dtype) {
  if (IsValid(dtype)) return absl::OkStatus();
  return Invalid("dtype ", static_cast<int>(dtype), " is not one of 0 to ", kDTypes.size() - 1);
}

}  // namespace

std::string_view Name(Collective collective) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"all_reduce", "reduce_scatter", "reduce", "all_gather", "broadcast", "gather", "scatter",
       "alltoall", "alltoallv", "gatherv", "scatterv", "barrier", "alloc"});
  return kNames[static_cast<size_t>(collective)];
}

absl::Status ValidateReduction(DType dtype, Op op, double scale) {
  FUSECOMM_RETURN_IF_ERROR(ValidateDType(dtype));
  if (!IsValid(op)) {
    return Invalid("op ", static_cast<int>(op), " is not one of 0 to ", kOpNames.size() - 1);
  }
  if (dtype == DType::kFloat8E4M3 || dtype == DType::kFloat8E5M2)
    return Invalid(Name(dtype), " can be moved but not reduced");
  const bool is_linear = op == Op::kSum || op == Op::kAvg;
  if (IsComplex(dtype) ? !is_linear && op != Op::kProd : !IsArithmetic(dtype) && op == Op::kAvg)
    return Invalid("there is no ", Name(op), " of ", Name(dtype));
  if (IsBitwise(op) && IsFloat(dtype)) {
    return Invalid("the bitwise op '", Name(op), "' needs integers, not ", Name(dtype));
  }
  if (scale == 1) return absl::OkStatus();
  if (!std::isfinite(scale)) return Invalid("scale is ", scale, "; it must be finite");
  if (!(IsFloat(dtype) || IsComplex(dtype)) || !is_linear) {
    return Invalid("a scale applies to the sum or avg of floats, not to the ", Name(op), " of ",
                   Name(dtype));
  }
  return absl::OkStatus();
}

absl::Status RequireArithmetic(DType dtype, std::string_view where) {
  if (!IsValid(dtype) || IsArithmetic(dtype)) return absl::OkStatus();
  return Invalid(Name(dtype), " can be moved but not reduced ", where);
}

absl::Status ValidateBuffer(std::string_view role, const void* data, size_t count, DType dtype) {
  FUSECOMM_RETURN_IF_ERROR(ValidateDType(dtype));
  if (count > kMaxBufferBytes || count * ElementBytes(dtype) > kMaxBufferBytes) {
    return Invalid("the count is too large: ", role, " would pass the limit of 2^48 bytes");
  }
  if (data == nullptr && count > 0) return Invalid(role, " is null, but has ", count, " elements");
  return absl::OkStatus();
}

absl::Status Validate(const Call& call, int rank, int size) {
  if (!MovesData(call.collective)) return absl::OkStatus();
  if (Reduces(call.collective)) {
    FUSECOMM_RETURN_IF_ERROR(ValidateReduction(call.dtype, call.op, call.scale));
  } else if (call.scale != 1) {
    return Invalid("a scale applies only to reductions");
  }
  if (call.root < 0 || call.root >= size) {
    return Invalid("root ", call.root, " is not a rank from 0 to ", size - 1);
  }
  const Extents extents = ExtentsOf(call, rank, size);
  FUSECOMM_RETURN_IF_ERROR(ValidateBuffer("in", call.in, extents.in, call.dtype));
  FUSECOMM_RETURN_IF_ERROR(ValidateBuffer("out", call.out, extents.out, call.dtype));
  if (call.in_displacements != nullptr || call.out_displacements != nullptr) [[unlikely]]
    return ValidateDisplacedParts(call, rank, size);
  return ValidateOverlap(call, extents);
}

std::string Describe(const Call& call, uint64_t sequence) {
  return absl::StrCat(Name(call.collective), " (call ", sequence,
                      call.label.empty() ? "" : absl::StrCat(", \"", call.label, "\""), ")");
}

}  // namespace fusecomm
