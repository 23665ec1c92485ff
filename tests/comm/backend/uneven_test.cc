// Gatherv, scatterv and displacements, against a table of where each element must go.
#include <numeric>
#include <random>

#include "tests/support/gpus.h"
#include "tools/measure/buffers.h"

namespace fusecomm::test {
namespace {

enum class Kind : uint8_t { kAllGather, kGather, kScatter, kAllToAll };
using Counts = std::vector<size_t>;
using Values = std::vector<int32_t>;
constexpr int32_t kUntouched = -1;

// A buffer with a part for each rank.
struct Parts {
  Parts(Counts its_counts, bool is_displaced, std::mt19937& random)
      : counts(std::move(its_counts)), starts(counts.size()) {
    std::vector<int> order(counts.size());
    std::iota(order.begin(), order.end(), 0);
    if (is_displaced) std::ranges::shuffle(order, random);
    size_t end = 0;
    for (const int rank : order) {
      starts[rank] = end + (is_displaced ? random() % 5 : 0);
      end = starts[rank] + counts[rank];
    }
    values.assign(end + 1, kUntouched);
  }

  void Fill(int rank, int sender, int receiver) {
    std::iota(&values[starts[rank]], &values[starts[rank] + counts[rank]],
              (sender * 8 + receiver) * 1'000'000);
  }

  Counts counts;
  Counts starts;
  Values values;
};

// All ranks draw the same numbers from `seed`.
void RunTrial(Rank& self, uint32_t seed) {
  std::mt19937 random(seed);
  const auto kind = static_cast<Kind>(random() % 4);
  const int root = static_cast<int>(random() % self.size);
  const size_t most = std::array{3, 400, 90'000}[random() % 3];
  const bool is_displaced = random() % 3 != 0;
  const bool in_place = kind != Kind::kAllToAll && random() % 2 == 0;
  const bool is_async = random() % 2 == 0;
  const bool bucket = random() % 3 == 0;
  const bool is_root = self.rank == root;
  const bool gathers = kind == Kind::kAllGather || kind == Kind::kGather;

  Counts sends(self.size);
  Counts recvs(self.size);
  for (int sender = 0; sender < self.size; ++sender) {
    size_t count = 0;
    for (int receiver = 0; receiver < self.size; ++receiver) {
      if (receiver == 0 || !gathers) count = random() % 4 == 0 ? 0 : random() % most;
      if ((kind == Kind::kGather && receiver != root) || (kind == Kind::kScatter && sender != root))
        continue;
      if (sender == self.rank) sends[gathers ? 0 : receiver] = count;
      if (receiver == self.rank) recvs[sender] = count;
    }
  }
  Parts in(sends, is_displaced && !gathers, random);
  Parts out(recvs, is_displaced && kind != Kind::kScatter, random);
  Parts wanted = out;
  for (int peer = 0; peer < self.size; ++peer) {
    in.Fill(peer, self.rank, peer);
    wanted.Fill(peer, peer, gathers ? 0 : self.rank);
  }
  const bool out_holds_in = in_place && gathers && (is_root || kind == Kind::kAllGather);
  const bool in_holds_out = in_place && kind == Kind::kScatter && is_root;
  if (out_holds_in) out.Fill(self.rank, self.rank, 0);

  const fusecomm_memory memory = self.world.memory;
  const size_t room = self.size * (most + 5) + 1;
  const auto buffer = tools::AllocateBuffer(self.comm(), 2 * room * 4, memory, bucket);
  auto* from = reinterpret_cast<int32_t*>(buffer.get());
  int32_t* const whole_out = from + room;
  int32_t* to = whole_out;
  for (const auto& [target, parts] : {std::pair(from, &in), std::pair(to, &out)}) {
    tools::WriteMemory(memory, reinterpret_cast<std::byte*>(target),
                       std::as_bytes(std::span(parts->values)).data(), parts->values.size() * 4);
  }
  if (out_holds_in) from = to + out.starts[self.rank];
  if (in_holds_out) to = from + in.starts[root];

  const fusecomm_call_options options{
      .struct_size = sizeof(options),
      .memory = memory,
      .in_displacements = is_displaced && !gathers ? in.starts.data() : nullptr,
      .out_displacements = is_displaced && kind != Kind::kScatter ? out.starts.data() : nullptr};
  fusecomm_request* started = nullptr;
  fusecomm_request** const request = is_async ? &started : nullptr;
  fusecomm_comm* const comm = self.comm();
  constexpr fusecomm_dtype kType = FUSECOMM_INT32;
  if (kind == Kind::kAllGather) {
    EXPECT_OK(fusecomm_all_gatherv(comm, from, to, recvs.data(), kType, &options, request));
  } else if (kind == Kind::kGather) {
    EXPECT_OK(fusecomm_gatherv(comm, from, sends[0], is_root ? to : nullptr,
                               is_root ? recvs.data() : nullptr, kType, root, &options, request));
  } else if (kind == Kind::kScatter) {
    EXPECT_OK(fusecomm_scatterv(comm, is_root ? from : nullptr, is_root ? sends.data() : nullptr,
                                to, recvs[root], kType, root, &options, request));
  } else {
    EXPECT_OK(
        fusecomm_alltoallv(comm, from, sends.data(), to, recvs.data(), kType, &options, request));
  }
  for (Counts* copied : {&sends, &recvs, &in.starts, &out.starts}) std::ranges::fill(*copied, 7);
  if (is_async) EXPECT_OK(fusecomm_wait(started));

  const size_t bytes = (in_holds_out ? wanted.counts[root] : wanted.values.size()) * 4;
  const std::byte* const got = tools::ReadMemory(memory, reinterpret_cast<std::byte*>(to), bytes);
  Expect(bytes == 0 || std::memcmp(got, wanted.values.data(), bytes) == 0,
         absl::StrCat("the right result for seed ", seed), __FILE__, __LINE__);
}

TEST_CASE("uneven parts reach their places, and what lies between them is left alone") {
  const int ranks = GENERATE(1, 2, 4);
  RunRanks(GENERATE_COPY(from_range(EveryPlace(ranks, /*fixed_order=*/true))), [](Rank& self) {
    for (uint32_t seed = 0; seed < 60; ++seed) RunTrial(self, 100 * self.size + seed);
  });
}

TEST_CASE("a count that the root does not expect is a mismatch that names the rank") {
  const bool gathers = GENERATE(false, true);
  RunRanks(GENERATE(from_range(EveryBackend(3))), [gathers](Rank& self) {
    const Counts counts = {1, 2, 3};
    Values whole(6);
    Values own(self.rank == 2 ? 4 : counts[self.rank]);
    const fusecomm_status status =
        gathers ? fusecomm_gatherv(self.comm(), own.data(), own.size(), whole.data(), counts.data(),
                                   FUSECOMM_INT32, 0, nullptr, nullptr)
                : fusecomm_scatterv(self.comm(), whole.data(), counts.data(), own.data(),
                                    own.size(), FUSECOMM_INT32, 0, nullptr, nullptr);
    EXPECT_ERROR(status, FUSECOMM_MISMATCH,
                 gathers ? "(gatherv): rank 2 sends 4 elements to rank 0, which expects 3"
                         : "(scatterv): rank 0 sends 3 elements to rank 2, which expects 4");
  });
}

TEST_CASE("parts may interleave, but are refused if they overlap") {
  RunRanks(World("aa"), [](Rank& self) {
    Values data = {self.rank, kUntouched, 10 + self.rank, kUntouched};
    const Counts ones = {1, 1};
    const auto exchange = [&](const Counts& from, const Counts& to) {
      const fusecomm_call_options options{.struct_size = sizeof(options),
                                          .in_displacements = from.data(),
                                          .out_displacements = to.data()};
      return fusecomm_alltoallv(self.comm(), data.data(), ones.data(), data.data(), ones.data(),
                                FUSECOMM_INT32, &options, nullptr);
    };
    EXPECT_ERROR(exchange({0, 2}, {1, 1}), FUSECOMM_INVALID_ARGUMENT, "overlap in out");
    EXPECT_ERROR(exchange({0, 2}, {1, 2}), FUSECOMM_INVALID_ARGUMENT, "in and out overlap");
    EXPECT_ERROR(exchange({0, SIZE_MAX}, {1, 3}), FUSECOMM_INVALID_ARGUMENT, "of rank 1", "limit");
    const fusecomm_call_options displaced{.struct_size = sizeof(displaced),
                                          .out_displacements = ones.data()};
    EXPECT_ERROR(fusecomm_all_gather(self.comm(), data.data(), &data[1], 1, FUSECOMM_INT32,
                                     &displaced, nullptr),
                 FUSECOMM_INVALID_ARGUMENT, "apply only to");
    EXPECT_OK(exchange({0, 2}, {1, 3}));
    EXPECT(data == Values{self.rank, 10 * self.rank, 10 + self.rank, 10 * self.rank + 1});
  });
}

}  // namespace
}  // namespace fusecomm::test
