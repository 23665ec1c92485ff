// The contract of requests, and the progress engine behind it.
#include <filesystem>
#include <thread>

#include "tests/support/ranks.h"

namespace fusecomm::test {
namespace {

struct Sum {
  Sum(fusecomm_comm* comm, size_t count) : size(fusecomm_comm_size(comm)), data(count, 1) {
    EXPECT_OK(fusecomm_all_reduce(comm, data.data(), data.data(), count, FUSECOMM_INT32,
                                  FUSECOMM_SUM, nullptr, &request));
  }
  bool right() const { return data == std::vector<int32_t>(data.size(), size); }

  int size;
  std::vector<int32_t> data;
  fusecomm_request* request = nullptr;
};

size_t ThreadCount() {
  return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/task"));
}

void Count(fusecomm_status status, const char* /*message*/, void* counter) {
  if (status == FUSECOMM_OK) ++*static_cast<std::atomic<int>*>(counter);
}

TEST_CASE("polling alone completes a request, without any thread") {
  RunRanks({"aaa", {{"FUSECOMM_PROGRESS_THREAD", "0"}}}, [](Rank& self) {
    const size_t threads = ThreadCount();
    const Sum sum(self.comm(), 300'000);
    while (cpp::Get(fusecomm_test, sum.request) == 0) std::this_thread::yield();
    EXPECT(sum.right());
    EXPECT(ThreadCount() == threads);
    EXPECT_OK(fusecomm_wait(sum.request));
  });
}

TEST_CASE("a released request completes while the caller never enters the library") {
  RunRanks(GENERATE(from_range(EveryBackend(3))), [](Rank& self) {
    const Sum sum(self.comm(), 1'000'000);
    std::atomic<int> completions = 0;
    EXPECT_OK(fusecomm_on_completion(sum.request, Count, &completions));
    fusecomm_request_release(sum.request);
    while (completions == 0) SleepMs(1);
    EXPECT(sum.right());
  });
}

TEST_CASE("a wait with a deadline gives up without harm") {
  RunRanks(GENERATE(from_range(EveryBackend(2))), [](Rank& self) {
    self.comm();
    if (self.rank == 1) self.AwaitSignals(1);
    const Sum sum(self.comm(), 10);
    if (self.rank == 0) {
      EXPECT(fusecomm_wait_for(sum.request, 0) == FUSECOMM_PENDING);
      EXPECT(fusecomm_wait_for(sum.request, 0.05) == FUSECOMM_PENDING);
      self.Signal();
    }
    EXPECT_OK(fusecomm_wait_for(sum.request, 1e18));
    EXPECT(sum.right());
    EXPECT_OK(fusecomm_wait(sum.request));
  });
}

TEST_CASE("wait-any returns the one that is done, and wait-all the rest") {
  RunRanks(GENERATE(from_range(EveryBackend(2))), [](Rank& self) {
    std::array<int32_t, 3> values{};
    if (self.rank == 1) {
      for (const int32_t tag : {2, 0, 1}) {
        EXPECT_OK(fusecomm_send(self.comm(), &tag, 1, FUSECOMM_INT32, 0, tag, nullptr, nullptr));
        self.AwaitSignals(1);
      }
      return;
    }
    std::array<fusecomm_request*, 3> requests{};
    for (int tag = 0; tag < 3; ++tag)
      requests[tag] = cpp::Get(fusecomm_recv, self.comm(), &values[tag], 1, FUSECOMM_INT32, 1, tag,
                               nullptr, nullptr);
    EXPECT(cpp::Get(fusecomm_wait_any, requests.data(), 3) == 2);
    EXPECT(requests[2] == nullptr);
    self.Signal();
    EXPECT_OK(fusecomm_wait_all(requests.data(), 3));
    EXPECT(values == std::array{0, 1, 2});
    EXPECT(cpp::Get(fusecomm_wait_any, requests.data(), 3) == 3);
  });
}

TEST_CASE("a callback runs once before any wait returns, and may call the library") {
  RunRanks("aa", [](Rank& self) {
    struct Chain {
      fusecomm_comm* comm;
      fusecomm_request* own;
      std::optional<Sum> next;
    };
    for (int round = 0; round < 200; ++round) {
      const Sum first(self.comm(), round * size_t{300});
      Chain chain{self.comm(), first.request};
      const auto start_next = [](fusecomm_status, const char*, void* context) {
        auto& chain = *static_cast<Chain*>(context);
        EXPECT_OK(fusecomm_wait_for(chain.own, 100));
        chain.next.emplace(chain.comm, 5);
      };
      EXPECT_OK(fusecomm_on_completion(first.request, start_next, &chain));
      EXPECT_OK(fusecomm_wait_for(first.request, 100));
      EXPECT(chain.next);
      EXPECT(fusecomm_wait(chain.next->request) == FUSECOMM_OK);
      EXPECT(chain.next->right());
      std::atomic<int> late = 0;
      EXPECT_OK(fusecomm_on_completion(first.request, Count, &late));
      EXPECT(late == 1);
      fusecomm_request_release(first.request);
    }
  });
}

TEST_CASE(
    "a barrier completes after earlier collectives, and requests outlive their communicator") {
  RunRanks(GENERATE(from_range(EveryBackend(3))), [](Rank& self) {
    const Sum sum(self.comm(), 500'000);
    EXPECT_OK(fusecomm_barrier(self.comm(), nullptr, nullptr));
    EXPECT(sum.right());
    EXPECT_OK(self.Destroy());
    EXPECT_OK(fusecomm_wait(sum.request));
  });
}

TEST_CASE("other threads may wait for a request, even together") {
  RunRanks(GENERATE(from_range(EveryBackend(2))), [](Rank& self) {
    for (int round = 0; round < 30; ++round) {
      SleepMs(self.rank * (round % 4));
      const Sum sum(self.comm(), 20'000);
      std::array<std::jthread, 3> waiters;
      for (std::jthread& waiter : waiters)
        waiter = std::jthread([&] {
          EXPECT(fusecomm_wait_for(sum.request, 100) == FUSECOMM_OK);
          EXPECT(sum.right());
        });
      waiters = {};
      fusecomm_request_release(sum.request);
    }
  });
}

TEST_CASE("overlapping groups work from several threads at once") {
  RunRanks(GENERATE(from_range(EveryBackend(3))), [](Rank& self) {
    fusecomm_comm* const world = self.comm();
    std::vector<std::jthread> threads;
    for (const std::vector<int>& members : {std::vector{0, 1}, {1, 2}, {2, 0}, {2, 1, 0}}) {
      if (std::ranges::find(members, self.rank) == members.end()) continue;
      threads.emplace_back([world, members] {
        const cpp::Comm group =
            cpp::Create(fusecomm_comm_create_group, world, members.data(), members.size(), nullptr);
        for (size_t i = 0; i < 100; ++i) {
          const Sum sum(group.get(), i * 700);
          ExpectWorking(group.get());
          EXPECT(fusecomm_wait(sum.request) == FUSECOMM_OK);
          EXPECT(sum.right());
        }
      });
    }
  });
}

TEST_CASE("waiting on one communicator advances the others") {
  RunRanks({"aa", {{"FUSECOMM_PROGRESS_THREAD", "off"}}}, [](Rank& self) {
    self.comm();
    const cpp::Comm other = cpp::Create(fusecomm_comm_create, nullptr);
    const Sum sum(other.get(), 2'000'000);
    if (self.rank == 1)
      EXPECT_OK(fusecomm_wait_for(sum.request, 100));  // Needs rank 0, which waits below.
    ExpectWorking(self.comm());
    EXPECT_OK(fusecomm_wait(sum.request));
  });
}

TEST_CASE("a slow rank is waited for asleep") {
  RunRanks(GENERATE(from_range(EveryBackend(2))), [](Rank& self) {
    const auto cpu_seconds = [] { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; };
    ExpectWorking(self.comm());
    if (self.rank == 1) SleepMs(2000);
    const double before = cpu_seconds();
    const Sum sum(self.comm(), 10);
    EXPECT_OK(fusecomm_wait(sum.request));
    EXPECT(cpu_seconds() - before < 0.05 * 2);
  });
}

}  // namespace
}  // namespace fusecomm::test
