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

TEST_CASE("ranks of one machine with no transport in common do not take each other for dead",
          "[ucx]") {
  using Pair = std::array<const char*, 2>;
  const Pair transports = GENERATE(Pair{"self", "self"}, Pair{"tcp", "sm"});
  RunRanks(World("ab").With("FUSECOMM_BACKEND", "ucx"), [&transports](Rank& self) {
    setenv("UCX_TLS", transports[self.rank], 1);
    EXPECT_ERROR(fusecomm_barrier(self.comm(), nullptr, nullptr), FUSECOMM_PEER_LOST,
                 "rank " + std::to_string(1 - self.rank) + " cannot be reached", "UCX_TLS");
    self.Meet();
    const fusecomm_comm_options over_tcp{.struct_size = sizeof(over_tcp),
                                         .backend = FUSECOMM_BACKEND_TCP};
    const cpp::Comm both = cpp::Create(fusecomm_comm_shrink, self.comm(), 0, &over_tcp);
    EXPECT(fusecomm_comm_size(both.get()) == 2);
    ExpectWorking(both.get());
  });
}

TEST_CASE("one of two ranks goes on if it has seen the other die, or if it is the lower") {
  const int dead = GENERATE(0, 1);
  const World world = GENERATE(World("aa"), EveryBackend(2)[1], World("ab"));
  RunRanks(Losing(dead, world), [dead](Rank& self) {
    ExpectWorking(self.comm());
    self.Meet();
    if (self.rank == dead) raise(SIGKILL);
    fusecomm_comm* alone = nullptr;
    if (self.world.hosts == "ab" && dead == 0)
      return EXPECT_ERROR(fusecomm_comm_shrink(self.comm(), 0.5, nullptr, &alone), FUSECOMM_TIMEOUT,
                          "without rank 0");
    // Within the test's patience, which is shorter than this wait.
    ExpectWorking(cpp::Create(fusecomm_comm_shrink, self.comm(), 1000, nullptr).get());
  });
}

TEST_CASE("a rank on another host that has destroyed the communicator counts as dead") {
  RunRanks("ab", [](Rank& self) {
    ExpectWorking(self.comm());
    if (self.rank == 0) return EXPECT_OK(self.Destroy());
    EXPECT_ERROR(fusecomm_barrier(self.comm(), nullptr, nullptr), FUSECOMM_PEER_LOST, "destroyed");
    ExpectWorking(cpp::Create(fusecomm_comm_shrink, self.comm(), 1000, nullptr).get());
  });
}

TEST_CASE("a rank that was left out never forms a job, even when all the others have ended") {
  const int late = GENERATE(0, 2);
  RunRanks(
      GENERATE(World("aaa"), EveryBackend(3)[1], World("aab"), World("abc")), [late](Rank& self) {
        cpp::Comm comm = cpp::Create(fusecomm_comm_create, nullptr);
        ExpectWorking(comm.get());
        self.Meet();
        if (self.rank == late) {
          self.AwaitSignals(2);
          SleepMs(200);
          fusecomm_comm* alone = nullptr;
          return EXPECT_ERROR(fusecomm_comm_shrink(comm.get(), 0.5, nullptr, &alone),
                              FUSECOMM_TIMEOUT, "without rank");
        }
        for (int generation = 0; generation < 2; ++generation) {
          comm = cpp::Create(fusecomm_comm_shrink, comm.get(), generation == 0 ? 1 : 0, nullptr);
          EXPECT(fusecomm_comm_size(comm.get()) == 2);
          ExpectWorking(comm.get());
        }
        self.Signal();
      });
}

}  // namespace
}  // namespace fusecomm::test
