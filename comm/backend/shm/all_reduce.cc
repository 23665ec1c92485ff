#include "comm/backend/shm/all_reduce.h"

#include <cstring>

#include "comm/backend/shm/exchange.h"

namespace fusecomm::shm {
namespace {

struct Places {
  Place in;
  Place out;
};

Places PlacesOf(const Group& group, int peer) {
  Places places;
  std::memcpy(&places, group.Payload(peer, sizeof(places)), sizeof(places));
  return places;
}

bool GetsResult(const Call& call, int rank) {
  return call.collective == Collective::kAllReduce || rank == call.root;
}

}  // namespace

std::span<std::byte* const> AllReduce::TargetsOf(const Call& call) const {
  const std::span<std::byte* const> all(targets_);
  return call.collective == Collective::kAllReduce ? all : all.subspan(call.root, 1);
}

void AllReduce::ReduceIntoPeers(const Call& call, const kernels::Reduction& reduction,
                                Piece piece) {
  into_peers_.Run(piece.bytes, call.bytes(), [&](kernels::Stores stores) {
    kernels::Reduce(reduction.With(stores), sources_, TargetsOf(call),
                    piece.bytes / ElementBytes(call.dtype), piece.offset);
  });
}

Task AllReduce::Run(const Call& call, uint64_t sequence) {
  const Arena::Location in = arena_.Locate(call.in, call.bytes());
  const Arena::Location out =
      GetsResult(call, group_.rank()) ? arena_.Locate(call.out, call.bytes()) : in;
  const Places own{in.place, out.place};
  std::memcpy(group_.NextPayload(sizeof(own)), &own, sizeof(own));
  co_await group_.Barrier(call, sequence);

  bool all_mapped = own.in.allocation != 0 && own.out.allocation != 0;
  for (int peer = 0; peer < group_.size() && all_mapped; ++peer) {
    const Places theirs = PlacesOf(group_, peer);
    all_mapped =
        theirs.in.allocation == own.in.allocation && theirs.out.allocation == own.out.allocation;
  }
  Task rest = all_mapped ? InBucketMemory(call, in, out) : ThroughStages(call);
  co_await rest;
}

// One pass: the owner reads its share from every rank's buffer and writes the sum to every rank's.
Task AllReduce::InBucketMemory(const Call& call, Arena::Location in, Arena::Location out) {
  const kernels::Reduction reduction = group_.ReductionOf(call);
  const Piece share = Piece{0, call.bytes()}.Share(group_.rank(), group_.size());
  for (int peer = 0; peer < group_.size(); ++peer) {
    const Places places = PlacesOf(group_, peer);
    const absl::StatusOr<std::byte*> source = arena_.Reach(in, places.in);
    const absl::StatusOr<std::byte*> target = source.ok() ? arena_.Reach(out, places.out) : source;
    if (!target.ok()) co_await group_.health().Halt(group_.Blame(target.status()));
    sources_[peer] = *source + share.offset;
    targets_[peer] = *target + share.offset;
  }
  for (size_t start = 0; start < share.bytes; start += kDirectWindowBytes) {
    const Piece tile = share.Slice(start, kDirectWindowBytes);
    if (start > 0) {
      co_await Pause();
      for (const std::byte*& source : sources_) source += kDirectWindowBytes;
      for (std::byte*& target : targets_) target += kDirectWindowBytes;
    }
    ReduceIntoPeers(call, reduction, tile);
  }
  co_await group_.AllLetGo();
}

// A round takes one window of every share through three steps: stage a cell for each owner; as an
// owner, sum the cells and write the sum back over them; collect the sums from the own stage.
// Collecting a round and staging the one that reuses its cells are one pass. So a line is always
// written just after it was read, and crosses between cores only twice.
Task AllReduce::ThroughStages(const Call& call) {
  constexpr size_t kInFlight = 3;
  static_assert(kInFlight <= kStageCount);
  const Segment& segment = group_.segment();
  const int me = group_.rank();
  const int size = group_.size();
  const kernels::Reduction reduction = group_.ReductionOf(call);
  const Piece whole{0, call.bytes()};
  const size_t longest = whole.Share(0, size).bytes;
  const size_t window = WindowBytes(longest, segment.stage_bytes(), std::max(size - 1, 1));
  const size_t rounds = CeilDiv(longest, window);
  const uint64_t first = group_.TakeRounds(rounds);
  const bool gets_result = GetsResult(call, me);
  Writers& writers = writers_[call.in == call.out ? 1 : 0];
  const auto piece = [&](int owner, size_t i) {
    return whole.Share(owner, size).Slice(i * window, window);
  };
  const auto cell = [&](int stager, int owner, size_t i) {
    return segment.StageOf(stager, i % kInFlight) + CellIndex(stager, owner) * window;
  };

  for (size_t i = 0; i < rounds + kInFlight; ++i) {
    if (i >= kInFlight) co_await group_.AllReach(&RankState::reduced, first + i - kInFlight);
    for (int owner = 0; owner < size; ++owner) {
      if (owner == me) continue;
      const Piece summed = i >= kInFlight && gets_result ? piece(owner, i - kInFlight) : Piece();
      const Piece staged = piece(owner, i);
      writers.collected.Swap({call.out_bytes() + summed.offset, summed.bytes}, cell(me, owner, i),
                             {call.in_bytes() + staged.offset, staged.bytes}, whole.bytes);
    }
    if (i < rounds) group_.Raise(&RankState::staged, first + i);
    if (i == 0 || i > rounds) continue;

    co_await group_.AllReach(&RankState::staged, first + i - 1);
    const Piece owned = piece(me, i - 1);
    for (int peer = 0; peer < size; ++peer) sources_[peer] = targets_[peer] = cell(peer, me, i - 1);
    sources_[me] = call.in_bytes() + owned.offset;
    if (gets_result) {
      targets_[me] = call.out_bytes() + owned.offset;
      if (call.collective == Collective::kAllReduce) std::swap(targets_[0], targets_[me]);
      writers.summed.Reduce(reduction, sources_, TargetsOf(call), owned, whole.bytes);
    } else {
      ReduceIntoPeers(call, reduction, owned);
    }
    group_.Raise(&RankState::reduced, first + i - 1);
    co_await Pause();
  }
}

}  // namespace fusecomm::shm
