#include <malloc.h>

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "tests/support/ranks.h"

namespace fusecomm::test {
namespace {

std::vector<int> WorldRanksOf(fusecomm_comm* group, int world_rank) {
  std::vector<int> members(fusecomm_comm_size(group));
  EXPECT_OK(
      fusecomm_all_gather(group, &world_rank, members.data(), 1, FUSECOMM_INT32, nullptr, nullptr));
  return members;
}

std::vector<int> GridRanks(const fusecomm_grid_options& options, int world, int rank,
                           fusecomm_axis axis) {
  std::vector<int> ranks(world);
  ranks.resize(
      cpp::Get(fusecomm_grid_ranks, &options, world, rank, axis, ranks.data(), ranks.size()));
  return ranks;
}

TEST_CASE("split orders by key and then by rank, and finds each group's own locality") {
  RunRanks("aabba", [](Rank& self) {
    const std::array colours = {7, 7, 3, -1, 3};
    const std::array keys = {5, 1, 0, 0, 0};
    const cpp::Comm group =
        cpp::Create(fusecomm_comm_split, self.comm(), colours[self.rank], keys[self.rank], nullptr);
    EXPECT((group == nullptr) == (self.rank == 3));
    EXPECT_OK(self.Destroy());  // Groups outlive their parent.
    if (group == nullptr) return;
    EXPECT(WorldRanksOf(group.get(), self.rank) ==
           (self.rank < 2 ? std::vector{1, 0} : std::vector{2, 4}));
    EXPECT(std::string(cpp::Get(fusecomm_comm_get_info, group.get()).backend) ==
           (self.rank < 2 ? "shm" : "tcp"));
  });
}

TEST_CASE("only the members create a group from a list") {
  RunRanks(GENERATE(from_range(EveryBackend(4))), [](Rank& self) {
    const std::vector members = {3, 0, 2};
    fusecomm_comm* group = nullptr;
    const fusecomm_status status =
        fusecomm_comm_create_group(self.comm(), members.data(), members.size(), nullptr, &group);
    if (self.rank == 1)
      return EXPECT_ERROR(status, FUSECOMM_INVALID_ARGUMENT, "rank 1 is not in the list");
    EXPECT_OK(status);
    EXPECT(WorldRanksOf(group, self.rank) == members);
    EXPECT_OK(fusecomm_comm_destroy(group));
  });
}

TEST_CASE("members who disagree on their order get an error") {
  RunRanks("aa", [](Rank& self) {
    const std::array members = {self.rank, 1 - self.rank};
    fusecomm_comm* group = nullptr;
    EXPECT_ERROR(fusecomm_comm_create_group(self.comm(), members.data(), 2, nullptr, &group),
                 FUSECOMM_MISMATCH, "order");
  });
}

TEST_CASE("creating and destroying 1,000 groups leaks nothing", "[long]") {
  RunRanks(GENERATE(from_range(EveryBackend(2))), [](Rank& self) {
    const auto entries = [](const char* folder) {
      return std::ranges::distance(std::filesystem::directory_iterator(folder));
    };
    const auto churn = [&](int groups) {
      for (int i = 0; i < groups; ++i)
        ExpectWorking(cpp::Create(fusecomm_comm_split, self.comm(), 0, 0, nullptr).get());
      return std::tuple(entries("/proc/self/fd"), entries("/proc/self/task"),
                        entries("/proc/self/map_files"));
    };
    const auto before = churn(20);
    const size_t heap_before = mallinfo2().uordblks;
    EXPECT(churn(1000) == before);
    EXPECT(mallinfo2().uordblks < heap_before + 32'000);
  });
}

TEST_CASE("the grid numbers ranks as Megatron-LM does") {
  const nlohmann::json configs =
      nlohmann::json::parse(std::ifstream("tests/data/grids.json"))["configs"];
  REQUIRE(configs.size() == 4);
  for (const nlohmann::json& config : configs) {
    const std::string order = config["order"];
    const fusecomm_grid_options options{
        sizeof(options), config["tp"], config["dp"], config["pp"], 0, order.c_str()};
    for (const auto& [name, axis] :
         {std::pair("tp", FUSECOMM_AXIS_TP), {"dp", FUSECOMM_AXIS_DP}, {"pp", FUSECOMM_AXIS_PP}}) {
      for (const std::vector<int> group : config["groups"][name]) {
        for (const int rank : group)
          CHECK(GridRanks(options, config["world"], rank, axis) == group);
      }
    }
  }
}

TEST_CASE("a grid's communicators are its groups") {
  RunRanks("aaaabbbb", [](Rank& self) {
    const fusecomm_grid_options options{.struct_size = sizeof(options), .tp = 2, .sharding = 2};
    const auto grid = cpp::Create(fusecomm_grid_create, self.comm(), &options);
    for (fusecomm_axis axis = 0; axis <= FUSECOMM_AXIS_REPLICA; ++axis) {
      EXPECT(WorldRanksOf(fusecomm_grid_comm(grid.get(), axis), self.rank) ==
             GridRanks(options, 8, self.rank, axis));
    }
    EXPECT(GridRanks(options, 8, 5, FUSECOMM_AXIS_SHARDING) == std::vector{5, 7});
    EXPECT(GridRanks(options, 8, 5, FUSECOMM_AXIS_REPLICA) == std::vector{1, 5});
  });
}

TEST_CASE("grids that do not fit or agree are refused") {
  RunRanks("aa", [](Rank& self) {
    fusecomm_grid* grid = nullptr;
    fusecomm_grid_options options{.struct_size = sizeof(options), .tp = 2, .dp = 3};
    EXPECT_ERROR(fusecomm_grid_create(self.comm(), &options, &grid), FUSECOMM_INVALID_ARGUMENT,
                 "tp 2 x dp 3 x pp 1 = 6", "world size is 2");
    options = {.struct_size = sizeof(options), .tp = 1 + self.rank};
    EXPECT_ERROR(fusecomm_grid_create(self.comm(), &options, &grid), FUSECOMM_MISMATCH,
                 "tp 1, dp 2", "tp 2, dp 1");
  });
}

}  // namespace
}  // namespace fusecomm::test
