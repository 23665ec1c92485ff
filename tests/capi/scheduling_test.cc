// What callers that schedule their own communication use: cancelling, descriptors, the wait hook
// and the urgent lane.
#include <fcntl.h>
#include <poll.h>
#include <sys/epoll.h>

#include <csignal>
#include <random>

#include "tests/support/ranks.h"

namespace fusecomm::test {
namespace {

constexpr fusecomm_call_options kUrgent{.struct_size = sizeof(kUrgent), .urgent = 1};

cpp::Comm WithUrgentLane() {
  const fusecomm_comm_options options{.struct_size = sizeof(options), .urgent_lane = 1};
  return cpp::Create(fusecomm_comm_create, &options);
}

fusecomm_status UrgentSum(fusecomm_comm* comm, int32_t& value) {
  return fusecomm_all_reduce(comm, &value, &value, 1, FUSECOMM_INT32, FUSECOMM_SUM, &kUrgent,
                             nullptr);
}

TEST_CASE("a recv that is cancelled in a race with its message loses and repeats nothing") {
  const size_t count = GENERATE(1, 50'000);
  RunRanks(GENERATE(from_range(EveryBackend(2))), [count](Rank& self) {
    constexpr int kMessages = 100;
    std::mt19937 random(1);
    std::vector<int32_t> data(count);
    int cancellations = 0;
    ExpectWorking(self.comm());
    if (self.rank == 0) self.AwaitSignals(1);
    for (int next = 0; next < kMessages;) {
      if (self.rank == 0) {
        data.assign(count, next++);
        cpp::Wait(cpp::Send(self.comm(), data, 1, 5));
        continue;
      }
      data.assign(count, -1);
      cpp::Request recv =
          cpp::Recv(self.comm(), data, random() % 2 == 0 ? 0 : FUSECOMM_ANY_SOURCE, 5);
      fusecomm_wait_for(recv.get(), static_cast<double>(random() % 100) * 1e-6);
      if (cpp::Cancel(recv)) {
        EXPECT_ERROR(fusecomm_wait(recv.release()), FUSECOMM_CANCELLED, "(tag 5) was cancelled");
        EXPECT(data.front() == -1);
        if (++cancellations == 1) self.Signal();
      } else {
        cpp::Wait(std::move(recv));
        EXPECT(data.back() == next++);
      }
    }
    ExpectWorking(self.comm());
  });
}

TEST_CASE("cancelling takes out one recv among many, and refuses other requests") {
  RunRanks(World("aa"), [](Rank& self) {
    std::array<std::array<int32_t, 1>, 3> got{};
    std::vector<cpp::Request> recvs;
    recvs.reserve(got.size());
    for (auto& each : got) recvs.push_back(cpp::Recv(self.comm(), each, self.rank, 0));
    EXPECT(cpp::Cancel(recvs[1]));
    EXPECT(!cpp::Cancel(recvs[1]));
    for (const int32_t value : {7, 8})
      cpp::Wait(cpp::Send(self.comm(), std::array{value}, self.rank, 0));
    recvs.clear();
    EXPECT(std::array{got[0][0], got[1][0], got[2][0]} == std::array{7, 0, 8});

    if (self.rank == 1) self.AwaitSignals(1);
    const cpp::Request barrier = cpp::Create(fusecomm_barrier, self.comm(), nullptr);
    int cancelled = 1;
    if (self.rank == 0) {
      EXPECT_ERROR(fusecomm_cancel(barrier.get(), &cancelled), FUSECOMM_INVALID_ARGUMENT,
                   "barrier (call 1) cannot be cancelled");
      EXPECT(cancelled == 0);
    }
    self.Signal();
  });
}

TEST_CASE("epoll hears of a request's success or failure, with nobody waiting for it") {
  World world = GENERATE(from_range(EveryBackend(2)));
  world.may_die = 1;
  RunRanks(world, [](Rank& self) {
    std::vector<float> data(100'000, 1);
    if (self.comm() != nullptr && self.rank == 1) {
      self.AwaitSignals(1);
      cpp::Wait(cpp::AllReduce(self.comm(), data, data, FUSECOMM_SUM));
      self.AwaitSignals(2);
      raise(SIGKILL);
    }
    const int loop = epoll_create1(0);
    for (const fusecomm_status outcome : {FUSECOMM_OK, FUSECOMM_PEER_LOST}) {
      cpp::Request request = cpp::AllReduce(self.comm(), data, data, FUSECOMM_SUM);
      const int descriptor = cpp::Get(fusecomm_request_descriptor, request.get());
      epoll_event event{.events = EPOLLIN | EPOLLET};
      EXPECT(epoll_ctl(loop, EPOLL_CTL_ADD, descriptor, &event) == 0);
      EXPECT(epoll_wait(loop, &event, 1, 30) == 0);
      self.Signal();
      EXPECT(epoll_wait(loop, &event, 1, 50'000) == 1);
      int done = 0;
      EXPECT_ERROR(fusecomm_test(request.get(), &done), outcome);
      EXPECT(done == 1);
      if (outcome == FUSECOMM_OK) EXPECT(data.back() == 2);
      EXPECT(cpp::Get(fusecomm_request_descriptor, request.get()) == descriptor);
      request.reset();
      EXPECT(fcntl(descriptor, F_GETFD) == -1);
    }
  });
}

TEST_CASE("a descriptor is readable at once if its request is complete, and needs the thread") {
  const bool has_thread = GENERATE(true, false);
  RunRanks(World("a").With("FUSECOMM_PROGRESS_THREAD", has_thread ? "on" : "off"), [&](Rank& self) {
    const cpp::Request request = cpp::Create(fusecomm_barrier, self.comm(), nullptr);
    EXPECT_OK(fusecomm_wait_for(request.get(), 10));
    pollfd watched{.events = POLLIN};
    const fusecomm_status status = fusecomm_request_descriptor(request.get(), &watched.fd);
    if (!has_thread) return EXPECT_ERROR(status, FUSECOMM_INVALID_ARGUMENT, "progress thread");
    EXPECT(poll(&watched, 1, 0) == 1);
  });
}

TEST_CASE("a blocking call runs the wait hook, on which its peer depends") {
  const int polls = GENERATE(0, 1);
  RunRanks(GENERATE(from_range(EveryBackend(2))), [polls](Rank& self) {
    struct Host {
      Rank& self;
      int polls;
      int calls = 0;
    } host{self, polls};
    const auto hook = [](void* context) {
      Host& its = *static_cast<Host*>(context);
      const int calls = ++its.calls;
      // A wait inside the hook must not come here again.
      if (calls == 1) cpp::Wait(cpp::Recv(its.self.comm(), std::array<char, 0>{}, 1, 0));
      EXPECT(its.calls == calls);
      if (calls == 300) its.self.Signal();
      return its.polls;
    };
    if (self.comm() != nullptr && self.rank == 0) {
      fusecomm_set_wait_hook(hook, &host);
    } else {
      SleepMs(20);
      cpp::Wait(cpp::Send(self.comm(), std::array<char, 0>{}, 0, 0));
      self.AwaitSignals(1);
    }
    ExpectWorking(self.comm());
    void* context = nullptr;
    fusecomm_get_wait_hook(nullptr, &context);
    EXPECT(context == (self.rank == 0 ? &host : nullptr));
    fusecomm_set_wait_hook(nullptr, nullptr);
  });
}

TEST_CASE("an urgent call passes one that cannot finish, in groups too") {
  RunRanks(GENERATE(from_range(EveryBackend(3))), [](Rank& self) {
    const cpp::Comm world = WithUrgentLane();
    const cpp::Comm group = cpp::Create(fusecomm_comm_split, world.get(), 0, 0, nullptr);
    for (fusecomm_comm* comm : {world.get(), group.get()}) {
      std::vector<float> large(1 << 20, 1);
      cpp::Request slow;
      if (self.rank != 2) slow = cpp::AllReduce(comm, large, large, FUSECOMM_SUM);
      int32_t value = self.rank;
      EXPECT_OK(UrgentSum(comm, value));
      EXPECT(value == 3);
      if (self.rank == 2) slow = cpp::AllReduce(comm, large, large, FUSECOMM_SUM);
      cpp::Wait(std::move(slow));
      EXPECT(large.back() == 3);
    }
  });
}

TEST_CASE("a failure in either lane ends both, and shrinking keeps the lane") {
  const bool in_urgent_lane = GENERATE(false, true);
  RunRanks(GENERATE(from_range(EveryBackend(3))), [in_urgent_lane](Rank& self) {
    const cpp::Comm comm = WithUrgentLane();
    std::array<int32_t, 2> data{};
    std::array<int32_t, 1> never{};
    cpp::Request pending =
        cpp::Recv(comm.get(), never, 0, 0, nullptr, in_urgent_lane ? nullptr : &kUrgent);
    self.Meet();
    EXPECT_ERROR(fusecomm_all_reduce(comm.get(), data.data(), data.data(), self.rank == 1 ? 2 : 1,
                                     FUSECOMM_INT32, FUSECOMM_SUM,
                                     in_urgent_lane ? &kUrgent : nullptr, nullptr),
                 FUSECOMM_MISMATCH, "rank 1 has 2");
    EXPECT_ERROR(fusecomm_wait(pending.release()), FUSECOMM_MISMATCH, "rank 1 has 2");
    const cpp::Comm next = cpp::Create(fusecomm_comm_shrink, comm.get(), 0.0, nullptr);
    int32_t value = 1;
    EXPECT_OK(UrgentSum(next.get(), value));
    EXPECT(value == 3);
  });
}

TEST_CASE("an urgent call needs the lane, and keeps its memory from being freed") {
  RunRanks(World("a"), [](Rank& self) {
    int32_t value = 0;
    EXPECT_ERROR(UrgentSum(self.comm(), value), FUSECOMM_INVALID_ARGUMENT, "urgent_lane");
    const cpp::Comm comm = WithUrgentLane();
    const cpp::Allocation memory = cpp::Allocate(comm.get(), 64);
    const cpp::Request recv = cpp::Create(fusecomm_recv, comm.get(), memory.get(), 1,
                                          FUSECOMM_UINT8, 0, 0, nullptr, &kUrgent);
    EXPECT_ERROR(fusecomm_free(comm.get(), memory.get()), FUSECOMM_INVALID_ARGUMENT, "pending");
    EXPECT(cpp::Cancel(recv));
  });
}

}  // namespace
}  // namespace fusecomm::test
