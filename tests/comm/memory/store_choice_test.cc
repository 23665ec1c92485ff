// The choice among ways of storing, on pretended processors.
#include "comm/memory/host/store_choice.h"

#include <sys/mman.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <functional>

#include "comm/os/pages.h"

namespace fusecomm::kernels {
namespace {

constexpr size_t kPiece = 64 * kKiB;
using Costs = std::array<int, 3>;

// The share of `pieces` that were written in the `wanted` way.
double ShareOf(Stores wanted, StoreChoice& choice, size_t whole_bytes, int pieces,
               const std::function<int(Stores)>& microseconds) {
  Time clock;
  int hits = 0;
  for (int piece = 0; piece < pieces; ++piece) {
    const auto write = [&](Stores stores) {
      hits += stores == wanted ? 1 : 0;
      clock += std::chrono::microseconds(microseconds(stores) + (piece % 11 == 0 ? 4000 : 0));
    };
    choice.Run(kPiece, whole_bytes, write, nullptr, [&] { return clock; });
  }
  return static_cast<double>(hits) / pieces;
}

auto Fixed(Costs costs) {
  return [costs](Stores stores) { return costs[static_cast<size_t>(stores)]; };
}

TEST_CASE("the fastest way is found in spite of interruptions, and again after a change") {
  const size_t whole_bytes = GENERATE(kPiece, kMiB, 1024 * kMiB);
  StoreChoice choice(0.9F);
  for (const auto& [wanted, costs] : {std::pair(Stores::kPrefetched, Costs{10, 8, 20}),
                                      std::pair(Stores::kStreamed, Costs{10, 10, 6}),
                                      std::pair(Stores::kPlain, Costs{20, 22, 19})}) {
    ShareOf(wanted, choice, whole_bytes, 7000, Fixed(costs));
    CHECK(ShareOf(wanted, choice, whole_bytes, 7000, Fixed(costs)) > 0.95);
  }
}

TEST_CASE("each size has its own answer, and streaming can be ruled out") {
  StoreChoice choice(0.9F);
  ShareOf(Stores::kStreamed, choice, 64 * kMiB, 100, Fixed({10, 10, 5}));
  CHECK(ShareOf(Stores::kPlain, choice, kMiB, 1000, Fixed({5, 10, 10})) > 0.9);
  CHECK(ShareOf(Stores::kStreamed, choice, 64 * kMiB, 100, Fixed({10, 10, 5})) == 1);
  StoreChoice never(0);
  CHECK(ShareOf(Stores::kStreamed, never, kMiB, 5000, Fixed({10, 10, 1})) == 0);
}

TEST_CASE("streaming does not win by leaving the buffer out of the cache for the others") {
  StoreChoice choice(0.9F);
  size_t uncached = kMiB;
  const auto cost = [&](Stores stores) {
    if (stores == Stores::kStreamed) return uncached = kMiB, 8;
    return std::exchange(uncached, uncached - std::min(uncached, kPiece)) > 0 ? 12 : 4;
  };
  CHECK(ShareOf(Stores::kStreamed, choice, kMiB, 10'000, cost) < 0.05);
}

TEST_CASE("populating keeps the bytes, and touches no page beyond the memory") {
  const size_t page = getpagesize();
  auto* const data = static_cast<std::byte*>(
      mmap(nullptr, 8 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  data[2 * page] = std::byte{7};
  CHECK(LacksPage(data + page + 16));
  CHECK(!LacksPage(data + 2 * page + 16));
  PopulateForWriting({data + page + 16, 4 * page});
  CHECK(data[2 * page] == std::byte{7});
  CHECK(LacksPage(data));
  CHECK(LacksPage(data + 6 * page));
  munmap(data, 8 * page);
}

}  // namespace
}  // namespace fusecomm::kernels
