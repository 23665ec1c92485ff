// Bucket memory that a rank allocates by itself.
#include <sys/resource.h>

#include <fstream>
#include <random>

#include "comm/core/numbers.h"
#include "tests/support/ranks.h"

namespace fusecomm::test {
namespace {

float* Allocate(fusecomm_comm* comm, size_t count) {
  return static_cast<float*>(cpp::Get(fusecomm_alloc_local, comm, count * sizeof(float)));
}

size_t BytesOf(const std::string& field) {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != field;) {
  }
  size_t kibibytes = 0;
  status >> kibibytes;
  return kibibytes * kKiB;
}

void ExpectSum(Rank& self, fusecomm_comm* comm, float* data, size_t count) {
  std::fill_n(data, count, static_cast<float>(self.rank + 1));
  EXPECT_OK(fusecomm_all_reduce(comm, data, data, count, FUSECOMM_FLOAT32, FUSECOMM_SUM, nullptr,
                                nullptr));
  EXPECT(std::count(data, data + count, static_cast<float>(self.size * (self.size + 1) / 2.0)) ==
         static_cast<ptrdiff_t>(count));
}

TEST_CASE("allocations that come and go are zeroed, apart, and reduced rightly") {
  RunRanks(GENERATE(from_range(EveryBackend(3))), [](Rank& self) {
    std::mt19937 common(1);
    std::mt19937 own(self.rank);
    std::vector<std::span<float>> alive;
    for (int round = 0; round < 60; ++round) {
      const size_t count = 5000 + common() % (8000 * (round + 1));
      const std::span fresh(Allocate(self.comm(), count + own() % 100'000), count);
      EXPECT(std::ranges::count(fresh, 0.0F) == std::ssize(fresh));
      ExpectSum(self, self.comm(), fresh.data(), count);
      alive.push_back(fresh);
      if (own() % 3 == 0) continue;
      const auto oldest = alive.begin() + static_cast<ptrdiff_t>(own() % alive.size());
      EXPECT(std::ranges::count(*oldest, 6.0F) == std::ssize(*oldest));
      EXPECT_OK(fusecomm_free_local(oldest->data()));
      alive.erase(oldest);
    }
    for (const std::span<float> each : alive) EXPECT_OK(fusecomm_free_local(each.data()));
  });
}

TEST_CASE("what has been freed or refused costs neither addresses nor page tables", "[long]") {
  RunRanks("aa", [](Rank& self) {
    constexpr size_t kCount = kMiB / sizeof(float);
    ExpectWorking(self.comm());
    const size_t tables = BytesOf("VmPTE:");
    const rlimit tight{BytesOf("VmSize:") + 256 * kMiB, RLIM_INFINITY};
    EXPECT(setrlimit(RLIMIT_AS, &tight) == 0);
    for (int round = 0; round < 600; ++round) {
      void* refused = nullptr;
      if (round % 50 == 0)
        EXPECT_ERROR(fusecomm_alloc_local(self.comm(), 512 * kMiB, &refused),
                     FUSECOMM_OUT_OF_RESOURCES);
      float* const data = Allocate(self.comm(), kCount);
      ExpectSum(self, self.comm(), data, kCount);
      EXPECT_OK(fusecomm_free_local(data));
    }
    EXPECT(BytesOf("VmPTE:") < tables + 256 * kKiB);
  });
}

TEST_CASE("many groups each have some", "[long]") {
  RunRanks("aaaaaaaa", [](Rank& self) {
    std::vector<cpp::Comm> groups;
    for (int i = 0; i < 70; ++i) {
      groups.push_back(cpp::Create(fusecomm_comm_split, self.comm(), 0, 0, nullptr));
      ExpectSum(self, groups.back().get(), Allocate(groups.back().get(), 10'000), 10'000);
    }
  });
}

TEST_CASE("freeing is refused under a pending request of any communicator or queue") {
  RunRanks("aa", [](Rank& self) {
    const auto group = cpp::Create(fusecomm_comm_split, self.comm(), 0, 0, nullptr);
    const auto queue = cpp::Create(fusecomm_queue_create, self.comm(), nullptr);
    for (int way = 0; way < 3; ++way) {
      float* const data = Allocate(self.comm(), 100'000);
      if (self.rank == 1) self.AwaitSignals(way + 1);
      cpp::Request request =
          way == 2
              ? cpp::Create(fusecomm_queue_all_reduce, queue.get(), data + 8, data + 8, 100,
                            FUSECOMM_FLOAT32, FUSECOMM_SUM, nullptr)
              : cpp::Create(fusecomm_all_reduce, way == 0 ? self.comm() : group.get(), data + 8,
                            data + 8, 90'000, FUSECOMM_FLOAT32, FUSECOMM_SUM, nullptr);
      if (self.rank == 0) {
        EXPECT_ERROR(fusecomm_free_local(data), FUSECOMM_INVALID_ARGUMENT, "pending request");
        EXPECT_OK(fusecomm_queue_flush(queue.get()));
        EXPECT_ERROR(fusecomm_free_local(data), FUSECOMM_INVALID_ARGUMENT, "pending request");
        self.Signal();
      }
      cpp::Wait(std::move(request));
      EXPECT_OK(fusecomm_free_local(data));
    }
  });
}

}  // namespace
}  // namespace fusecomm::test
