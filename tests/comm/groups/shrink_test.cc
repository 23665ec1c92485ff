#include <array>
#include <csignal>

#include "tests/support/ranks.h"

namespace fusecomm::test {
namespace {

World Losing(int rank, World world) {
  world.may_die = rank;
  return world;
}

TEST_CASE("the survivors of a death go on in the old order") {
  const int dead = GENERATE(0, 2);
  RunRanks(Losing(dead, GENERATE(from_range(EveryBackend(4)))), [dead](Rank& self) {
    ExpectWorking(self.comm());
    self.Meet();
    if (self.rank == dead) raise(SIGKILL);
    EXPECT_ERROR(fusecomm_barrier(self.comm(), nullptr, nullptr), FUSECOMM_PEER_LOST,
                 "rank " + std::to_string(dead));
    const cpp::Comm shrunk = cpp::Create(fusecomm_comm_shrink, self.comm(), 0, nullptr);
    EXPECT_OK(self.Destroy());
    EXPECT(fusecomm_comm_size(shrunk.get()) == 3);
    EXPECT(fusecomm_comm_rank(shrunk.get()) == self.rank - (self.rank > dead ? 1 : 0));
    ExpectWorking(shrunk.get());
    // And again, with nobody missing.
    self.Signal();
    self.AwaitSignals(3);
    ExpectWorking(cpp::Create(fusecomm_comm_shrink, shrunk.get(), 0, nullptr).get());
  });
}

TEST_CASE("a rank that comes too late is left out, and cannot go on alone") {
  RunRanks(GENERATE(from_range(EveryBackend(3))), [](Rank& self) {
    ExpectWorking(self.comm());
    self.Meet();
    if (self.rank == 1) {
      self.AwaitSignals(2);
      fusecomm_comm* alone = nullptr;
      EXPECT_ERROR(fusecomm_comm_shrink(self.comm(), 0.3, nullptr, &alone), FUSECOMM_TIMEOUT,
                   "without rank");
      return self.Signal();
    }
    const cpp::Comm shrunk = cpp::Create(fusecomm_comm_shrink, self.comm(), 1, nullptr);
    EXPECT(fusecomm_comm_size(shrunk.get()) == 2);
    ExpectWorking(shrunk.get());
    self.Signal();
    self.AwaitSignals(3);
  });
}

TEST_CASE("ranks of one machine with no transport in common do not take each other for dead") {
  using Pair = std::array<const char*, 2>;
  const Pair transports = GENERATE(Pair{"self", "self"}, Pair{"tcp", "sm"});
  RunRanks("ab", [&transports](Rank& self) {
    setenv("UCX_TLS", transports[self.rank], 1);
    EXPECT_ERROR(fusecomm_barrier(self.comm(), nullptr, nullptr), FUSECOMM_PEER_LOST,
                 "rank " + std::to_string(1 - self.rank) + " cannot be reached", "UCX_TLS");
    self.Meet();
    fusecomm_comm* shrunk = nullptr;
    const fusecomm_status shrink = fusecomm_comm_shrink(self.comm(), 0.3, nullptr, &shrunk);
    const cpp::Comm owner(shrunk);
    EXPECT(shrink == (self.rank == 0 ? FUSECOMM_OK : FUSECOMM_TIMEOUT));
    self.Meet();
  });
}

}  // namespace
}  // namespace fusecomm::test
