// Random work and random kills. SOAK_OPERATIONS and SOAK_KILLS make them longer.
#include <sys/mman.h>

#include <csignal>
#include <fstream>
#include <iostream>
#include <list>
#include <thread>

#include "comm/core/numbers.h"
#include "comm/os/clock.h"
#include "tests/support/ranks.h"
#include "tests/support/trial.h"

namespace fusecomm::test {
namespace {

int Setting(const char* variable, int otherwise) {
  const char* const value = std::getenv(variable);
  return value != nullptr ? std::stoi(value) : otherwise;
}

size_t ResidentBytes() {
  size_t total = 0;
  size_t resident = 0;
  std::ifstream("/proc/self/statm") >> total >> resident;
  return resident * getpagesize();
}

// A new group, and then batches of calls in flight on it and on the world, with random delays.
int RunRound(Rank& self, const Subject& world, std::mt19937_64& random) {
  const int colour = static_cast<int>(random() >> self.rank & 1);
  const cpp::Comm group =
      cpp::Create(fusecomm_comm_split, self.comm(), colour, self.rank % 3, nullptr);
  const Subject part(group.get());
  std::mt19937_64 group_random(random() + colour);
  std::mt19937 own_random(random() + self.rank);
  int done = 0;
  while (done < 1000) {
    std::list<Trial> trials;
    for (size_t count = 1 + random() % 6; trials.size() < count; ++done) {
      const size_t most_bytes = random() % 1000 == 0 ? 2 * kMiB
                                : random() % 10 == 0 ? 64 * kKiB
                                                     : kKiB;
      const bool in_group = random() % 2 == 0;
      TrialSpec spec =
          TrialSpec::Random(in_group ? group_random : random,
                            fusecomm_comm_size(in_group ? part.comm : world.comm), most_bytes);
      // Allocating would take most of the time of a small call.
      if (spec.seed % 32 != 0 && most_bytes == kKiB) spec.bucket_ranks = 0;
      trials.emplace_back(in_group ? part : world, spec);
    }
    std::vector<fusecomm_request*> requests;
    for (Trial& trial : trials) {
      if (own_random() % 400 == 0)
        std::this_thread::sleep_for(std::chrono::microseconds(own_random() % 2000));
      EXPECT_OK(trial.Start(&requests.emplace_back()));
    }
    std::ranges::shuffle(requests, own_random);
    EXPECT_OK(fusecomm_wait_all(requests.data(), requests.size()));
    for (const Trial& trial : trials) trial.Verify();
  }
  return done;
}

TEST_CASE("random operations are all right, and memory stays flat") {
  const int operations = Setting("SOAK_OPERATIONS", 10'000) / 2;
  World world = GENERATE("aaaa", "aabc");
  world.patience_seconds += operations / 100;
  RunRanks(world, [operations](Rank& self) {
    const Subject subject(self.comm());
    std::mt19937_64 random(8);
    std::array<size_t, 2> peaks{};
    int done = 0;
    while (done < operations) {
      done += RunRound(self, subject, random);
      size_t& peak = peaks[done > operations / 2 ? 1 : 0];
      peak = std::max(peak, ResidentBytes());
    }
    // Not std::cout, which Catch2 captures in a buffer that ends with this process.
    if (self.rank == 0)
      absl::FPrintF(stderr, "%s: %d operations; peak memory of each half: %d and %d KiB\n",
                    self.world.hosts, done, peaks[0] / kKiB, peaks[1] / kKiB);
    EXPECT(peaks[1] < peaks[0] + 16 * kMiB);
  });
}

// All of a rank's life, so that a kill can fall into start-up, a collective, a split or shutdown.
fusecomm_status Live() {
  fusecomm_comm* comm = nullptr;
  fusecomm_status status = fusecomm_comm_create(nullptr, &comm);
  std::vector<float> data(200'000);
  for (int i = 0; i < 12 && status == FUSECOMM_OK; ++i) {
    fusecomm_comm* group = nullptr;
    status = i % 3 == 2
                 ? fusecomm_comm_split(comm, 0, 0, nullptr, &group)
                 : fusecomm_all_reduce(comm, data.data(), data.data(), i % 3 == 0 ? 1 : data.size(),
                                       FUSECOMM_FLOAT32, FUSECOMM_SUM, nullptr, nullptr);
    fusecomm_comm_destroy(group);
  }
  fusecomm_comm_destroy(comm);
  return status;
}

TEST_CASE("a kill at a random moment never hangs the others, and they name the rank") {
  struct Outcomes {
    std::atomic<Time> killed;
    std::atomic<int> noticed, at_deadline, unaffected;
    std::atomic<double> slowest_seconds;
  };
  auto* const counts = static_cast<Outcomes*>(
      mmap(nullptr, sizeof(Outcomes), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  std::mt19937_64 random(9);
  const std::vector<World> worlds = EveryBackend(3);
  std::vector<Duration> lifetimes;
  for (const World& world : worlds) {
    const Time start = Now();
    RunRanks(world, [](Rank&) { EXPECT_OK(Live()); });
    lifetimes.push_back(Now() - start);
  }
  const int kills = Setting("SOAK_KILLS", 24);
  for (int kill = 0; kill < kills; ++kill) {
    World world = worlds[kill % worlds.size()].With("FUSECOMM_TIMEOUT", "3");
    world.may_die = static_cast<int>(random() % 3);
    const Duration delay =
        lifetimes[kill % worlds.size()] * static_cast<int>(random() % 1000) / 1000;
    RunRanks(world, [&](Rank& self) {
      if (self.rank == world.may_die) {
        std::thread([&] {
          std::this_thread::sleep_for(delay);
          counts->killed = Now();
          raise(SIGKILL);
        }).detach();
        Live();
        SleepMs(100'000);
      }
      const fusecomm_status status = Live();
      ++(status == FUSECOMM_OK        ? counts->unaffected
         : status == FUSECOMM_TIMEOUT ? counts->at_deadline
                                      : counts->noticed);
      if (status == FUSECOMM_OK) return;
      // A rank that is killed before it has reached anyone has never joined.
      EXPECT_ERROR(status, status == FUSECOMM_TIMEOUT ? status : FUSECOMM_PEER_LOST,
                   "rank " + std::to_string(world.may_die),
                   status == FUSECOMM_TIMEOUT ? "start-up" : "");
      if (status == FUSECOMM_PEER_LOST)
        counts->slowest_seconds =
            std::max(counts->slowest_seconds.load(), ToSeconds(Now() - counts->killed.load()));
    });
  }
  std::cout << kills << " kills; survivors that noticed: " << counts->noticed
            << " (all done within " << counts->slowest_seconds
            << " s), that timed out in start-up: " << counts->at_deadline
            << ", that had finished: " << counts->unaffected << "\n";
  CHECK(counts->noticed > 0);
  CHECK(counts->slowest_seconds < 1);  // The promise of docs/reliability.md.
}

}  // namespace
}  // namespace fusecomm::test
