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

}  // namespace
}  // namespace fusecomm::test
