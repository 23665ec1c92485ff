#include "comm/backend/hierarchical/signature_exchange.h"

#include <array>
#include <bit>
#include <cstring>

#include "comm/core/signature.h"
#include "comm/memory/host/copy.h"

namespace fusecomm::hierarchical {
static_assert(kMessageBytes <= kLargestUnwatchedBytes);

// Two lone ranks move no more bytes this way than any other, so for them it pays for longer.
SignatureExchange::SignatureExchange(Hierarchy& hierarchy)
    : hierarchy_(hierarchy),
      capacity_(hierarchy.size() == 2 ? kMessageBytes : shm::kSlotBytes),
      partial_(2 * capacity_),  // Room for 16-bit floats as float32.
      theirs_(sizeof(Signature) + partial_.size()) {}

Task SignatureExchange::Run(const Call& call, uint64_t sequence, Levels levels, const std::byte* in,
                            std::byte* out, size_t count) {
  return hierarchy_.topology.flat() ? AmongLeaders(call, sequence, levels.across, in, out, count)
                                    : InLevels(call, sequence, levels, in, out, count);
}

Task SignatureExchange::Run(const Call& call, uint64_t sequence) {
  constexpr kernels::Reduction kUnused{DType::kUint8, Op::kOr};
  return Run(call, sequence, {kUnused, kUnused}, nullptr, nullptr, 0);
}

// Local ranks meet; the first, their leader, reduces with the other leaders; they meet again.
Task SignatureExchange::InLevels(const Call& call, uint64_t sequence, Levels levels,
                                 const std::byte* in, std::byte* out, size_t count) {
  shm::Group& group = hierarchy_.local.group;
  const size_t bytes = count * ElementBytes(levels.inside.dtype);
  kernels::Copy(group.NextPayload(bytes), in, bytes);
  co_await group.Barrier(call, sequence);
  if (group.rank() == 0) {
    std::byte* const result = group.NextPayload(bytes);
    hierarchy_.local.collectives.one_shot().ReducePayloads(levels.inside, in, result, count);
    co_await AmongLeaders(call, sequence, levels.across, result, result, count);
  }
  co_await group.Barrier(call, sequence);
  kernels::Copy(out, group.Payload(0, bytes), bytes);
}

// Recursive doubling along the fixed tree. At each step, all hosts of a block of `width` hold the
// block's partial result, and get that of the sibling block. The last block may be missing, so
// that the partial is carried upward; or short, so that its siblings pass its message on, doubling
// those who have it each time.
Task SignatureExchange::AmongLeaders(const Call& call, uint64_t sequence,
                                     kernels::Reduction reduction, const std::byte* in,
                                     std::byte* out, size_t count) {
  const int hosts = hierarchy_.topology.host_count();
  const int host = hierarchy_.host();
  const std::vector<int>& leaders = hierarchy_.topology.leaders();
  const Signature signature{KeyOf(call, sequence), DetailsOf(call)};

  // Partials of 16-bit floats travel as float32, so that they are rounded only at the end.
  const DType dtype = reduction.dtype;
  const bool widened = IsHalf(dtype) && hosts > 2;
  if (widened) {
    reduction.dtype = DType::kFloat32;
    kernels::Convert(dtype, in, reduction.dtype, partial_.data(), count);
  }
  const std::byte* partial = widened ? partial_.data() : in;
  const size_t bytes = count * ElementBytes(reduction.dtype);

  for (int width = 1; width < hosts; width *= 2) {
    const int block = host / width * width;
    const int sibling = block ^ width;
    if (sibling >= hosts) continue;
    const int block_size = std::min(width, hosts - block);
    const int sibling_size = std::min(width, hosts - sibling);
    const int position = host - block;
    const auto wave = static_cast<unsigned>(position / sibling_size);
    const int stride = static_cast<int>(std::bit_floor(wave)) * sibling_size;
    const int source = leaders[wave == 0 ? sibling + position : host - stride];
    if (wave == 0) {
      hierarchy_.transport.SendJoined(leaders[sibling + position], kSignatureChannel,
                                      std::as_bytes(std::span(&signature, 1)), {partial, bytes},
                                      &outstanding_);
    }
    hierarchy_.transport.Recv(source, kSignatureChannel, theirs_.data(), theirs_.size(),
                              outstanding_);
    co_await outstanding_.Done();

    if (std::memcmp(theirs_.data(), &signature.key, sizeof(CallKey)) != 0) {
      std::array<Signature, 2> both = {signature, signature};
      std::memcpy(&both[1], theirs_.data(), sizeof(Signature));
      const std::array<int, 2> ranks = {hierarchy_.rank, source};
      co_await hierarchy_.health.Halt(DescribeMismatch(sequence, ranks, both));
    }
    for (int step = std::max(2 * stride, sibling_size); position + step < block_size; step *= 2) {
      hierarchy_.transport.Send(leaders[host + step], kSignatureChannel, theirs_.data(),
                                sizeof(Signature) + bytes, outstanding_);
    }
    co_await outstanding_.Done();
    std::array<const std::byte*, 2> sources = {partial, theirs_.data() + sizeof(Signature)};
    if (sibling < block) std::swap(sources[0], sources[1]);
    const bool last = 2 * width >= hosts;
    std::byte* const target = last && !widened ? out : partial_.data();
    kernels::Reduce(last ? reduction : reduction.Unscaled(), sources, {&target, 1}, count);
    partial = target;
  }
  if (widened) kernels::Convert(reduction.dtype, partial, dtype, out, count);
}

}  // namespace fusecomm::hierarchical
