// Copies of the ranks' state, and a C trainer's way through a death with them.
#include <unistd.h>

#include <csignal>
#include <random>
#include <set>

#include "snapshot/placement.h"
#include "tests/support/ranks.h"

namespace fusecomm::test {
namespace {

using Values = std::vector<int64_t>;
using cpp::Snapshots;
constexpr size_t kLarge = 40'000;  // Values, which are too many for more than one copy.

TEST_CASE("every block ends up in two places, and nothing is sent that is there") {
  std::mt19937 random(GENERATE(range(0, 200)));
  std::vector<std::string> hosts(2 + random() % 11);
  const auto host_count = 1 + random() % 4;
  for (std::string& host : hosts) host = std::to_string(random() % host_count);
  const Topology topology(hosts);
  std::vector<BlockList> held(hosts.size());
  std::vector<BlockList> wanted(hosts.size());
  for (uint64_t number = 0; number < 20; ++number) {
    const BlockId block{{number, 0}, random() % 2 == 0 ? 100U : 1'000'000U};
    for (auto left = 1 + random() % 3; left > 0; --left)
      held[random() % held.size()].push_back(block);
    wanted[random() % wanted.size()].push_back(block);
  }
  const std::vector<BlockList> before = held;
  for (const auto& [block, from, to] : PlaceCopies(before, wanted, topology)) {
    REQUIRE(std::ranges::count(before[from], block) > 0);
    REQUIRE(std::ranges::count(held[to], block) == 0);
    held[to].push_back(block);
  }
  for (const auto& [block, ranks] : HoldersOf(held)) {
    std::set<int> places;
    for (const int rank : ranks)
      places.insert(topology.host_count() > 1 ? topology.HostOf(rank) : rank);
    REQUIRE(places.size() >= 2);
  }
  for (size_t rank = 0; rank < wanted.size(); ++rank) {
    for (const BlockId& block : wanted[rank]) REQUIRE(std::ranges::count(held[rank], block) > 0);
  }
}

fusecomm_status Commit(const Snapshots& snapshots, fusecomm_comm* comm,
                       const std::vector<Values>& blocks) {
  for (size_t i = 0; i < blocks.size(); ++i)
    EXPECT_OK(fusecomm_snapshots_add(snapshots.get(), i, blocks[i].data(),
                                     blocks[i].size() * sizeof(int64_t)));
  return fusecomm_snapshots_commit(snapshots.get(), comm);
}

Values Read(const Snapshots& snapshots, fusecomm_comm* comm, int rank, size_t index) {
  auto info = cpp::Sized<fusecomm_block_info>();
  EXPECT_OK(fusecomm_snapshots_block(snapshots.get(), rank, index, &info));
  Values values(info.bytes / sizeof(int64_t));
  const fusecomm_block_read read{.rank = rank, .index = index, .into = values.data()};
  EXPECT_OK(fusecomm_snapshots_read(snapshots.get(), comm, &read, 1));
  return values;
}

fusecomm_commit_info InfoOf(const Snapshots& snapshots, fusecomm_comm* comm) {
  auto info = cpp::Sized<fusecomm_commit_info>();
  EXPECT_OK(fusecomm_snapshots_info(snapshots.get(), comm, &info));
  return info;
}

TEST_CASE("what ranks have alike is not copied, and any rank reads any block") {
  RunRanks(GENERATE(from_range(EveryBackend(4))), [](Rank& self) {
    const Snapshots snapshots(cpp::Get(fusecomm_snapshots_create));
    EXPECT_OK(
        Commit(snapshots, self.comm(), {Values(3 * kLarge, -1), Values(kLarge, self.rank), {}}));
    EXPECT(InfoOf(snapshots, self.comm()).bytes_held == (3 + 2) * kLarge * sizeof(int64_t));
    EXPECT(fusecomm_snapshots_block_count(snapshots.get(), 3) == 3U);
    for (int rank = 0; rank < self.size; ++rank)
      EXPECT(Read(snapshots, self.comm(), (rank + self.rank) % 4, 1) ==
             Values(kLarge, (rank + self.rank) % 4));
    EXPECT(Read(snapshots, self.comm(), 0, 2).empty());

    fusecomm_block_read beyond{.rank = 4};
    EXPECT_ERROR(fusecomm_snapshots_read(snapshots.get(), self.comm(), &beyond, 1),
                 FUSECOMM_INVALID_ARGUMENT, "no rank 4");
    EXPECT_ERROR(fusecomm_snapshots_add(snapshots.get(), 5, &beyond, 1), FUSECOMM_INVALID_ARGUMENT,
                 "the next block is 0");
  });
}

TEST_CASE("state that has died with its copy is named") {
  RunRanks(World("aaaa"), [](Rank& self) {
    const Snapshots snapshots(cpp::Get(fusecomm_snapshots_create));
    EXPECT_OK(Commit(snapshots, self.comm(), {Values(kLarge, self.rank)}));
    self.Meet();
    if (self.rank == 1 || self.rank == 2) return;
    const cpp::Comm shrunk = cpp::Create(fusecomm_comm_shrink, self.comm(), 0, nullptr);
    EXPECT_ERROR(fusecomm_snapshots_recover(snapshots.get(), shrunk.get()), FUSECOMM_STATE_LOST,
                 "rank 1 was lost", "checkpoint");
  });
}

// The last process of the test replaces the rank that dies.
TEST_CASE("whenever a rank dies, its replacement gets its number and the state of one commit") {
  const int seed = GENERATE(range(0, 6));
  World world = GENERATE(World("aaaa"), World("abaa"));
  world.may_die = seed % 3;
  world.hosts[3] = world.hosts[world.may_die];
  if (world.hosts[3] == 'b') world.hosts[2] = 'b';  // So that its death has a witness.
  RunRanks(world, [seed](Rank& self) {
    const fusecomm_join_options terms{.struct_size = sizeof(terms), .secret = "ours", .replace = 1};
    const Snapshots snapshots(cpp::Get(fusecomm_snapshots_create));
    const auto state_at = [](int64_t step, int rank) { return Values(kLarge, 10 * step + rank); };
    cpp::Comm comm;
    if (self.rank == 3) {
      self.AwaitSignals(2);
      comm = cpp::Create(fusecomm_comm_join, &terms, nullptr);
    } else {
      const fusecomm_comm_options options{
          .struct_size = sizeof(options), .rank = self.rank, .world_size = 3};
      comm = cpp::Create(fusecomm_comm_create, &options);
      for (int64_t step = 1;
           Commit(snapshots, comm.get(), {state_at(step, self.rank)}) == FUSECOMM_OK; ++step) {
        if (step > 1 || self.rank != self.world.may_die) continue;
        std::signal(SIGALRM, [](int) { raise(SIGKILL); });
        ualarm(1 + std::mt19937(seed)() % 20'000, 0);
      }
      comm = cpp::Create(fusecomm_comm_shrink, comm.get(), 0, nullptr);
      EXPECT(fusecomm_comm_original_rank(comm.get(), fusecomm_comm_rank(comm.get())) == self.rank);
      const cpp::Listener listener(cpp::Get(fusecomm_listener_create, &terms));
      self.Signal();
      fusecomm_comm* grown = nullptr;
      while ((grown = cpp::Get(fusecomm_comm_grow, comm.get(), listener.get(), 0)) == nullptr)
        SleepMs(1);
      comm.reset(grown);
    }
    const int rank = fusecomm_comm_rank(comm.get());
    EXPECT(rank == (self.rank == 3 ? self.world.may_die : self.rank));
    EXPECT_OK(fusecomm_snapshots_recover(snapshots.get(), comm.get()));
    const fusecomm_commit_info info = InfoOf(snapshots, comm.get());
    EXPECT((info.ranks == 3 && info.former_rank == rank));
    EXPECT(Read(snapshots, comm.get(), rank, 0) ==
           state_at(static_cast<int64_t>(info.number), rank));
    EXPECT_OK(Commit(snapshots, comm.get(), {}));  // It compares their numbers.
  });
}

}  // namespace
}  // namespace fusecomm::test
