// What becomes of pending work when its communicator is destroyed, or its process forks.
#include <sys/wait.h>
#include <unistd.h>

#include "comm/os/clock.h"
#include "tests/support/model.h"

namespace fusecomm::test {
namespace {

constexpr size_t kCount = 100'000;

fusecomm_request* StartSum(Rank& self, float* data) {
  std::fill_n(data, kCount, 1.0F);
  return cpp::Get(fusecomm_all_reduce, self.comm(), data, data, kCount, FUSECOMM_FLOAT32,
                  FUSECOMM_SUM, nullptr);
}

fusecomm_request* StartMessage(Rank& self, bool is_send, int peer, Floats& data) {
  const fusecomm_message message{is_send ? 1 : 0, peer,        0,
                                 data.data(),     data.size(), FUSECOMM_FLOAT32};
  return cpp::Get(fusecomm_send_recv, self.comm(), &message, 1, nullptr);
}

TEST_CASE("destroying waits for a slow peer, and loses nothing", "[long]") {
  RunRanks(GENERATE(from_range(EveryBackend(2))), [](Rank& self) {
    Floats summed(kCount);
    Floats sent(kCount, static_cast<float>(self.rank));
    Floats received(kCount, -1);
    ExpectWorking(self.comm());
    if (self.rank == 1) SleepMs(1300);
    std::array requests = {StartSum(self, summed.data()),
                           StartMessage(self, true, 1 - self.rank, sent),
                           StartMessage(self, false, 1 - self.rank, received)};
    EXPECT_OK(self.Destroy());
    EXPECT_OK(fusecomm_wait_all(requests.data(), requests.size()));
    EXPECT(summed == Floats(kCount, 2));
    EXPECT(received == Floats(kCount, static_cast<float>(1 - self.rank)));
  });
}

TEST_CASE("the reason for an abort outlives a rank that exits with a small call pending") {
  RunRanks("aa", [](Rank& self) {
    ExpectWorking(self.comm());
    self.Meet();
    if (self.rank == 0) {
      fusecomm_request* const request = cpp::Get(fusecomm_barrier, self.comm(), nullptr);
      EXPECT(fusecomm_wait_for(request, 0.01) == FUSECOMM_PENDING);
      fusecomm_comm_abort(self.comm(), "the loss is NaN");
      self.Signal();
      _exit(0);
    }
    self.AwaitSignals(1);
    fusecomm_barrier(self.comm(), nullptr, nullptr);
    EXPECT_ERROR(fusecomm_barrier(self.comm(), nullptr, nullptr), FUSECOMM_ABORTED, "loss is NaN");
  });
}

TEST_CASE("destroying a sync waits for its started buckets", "[long]") {
  RunRanks("aa", [](Rank& self) {
    const Model model(self, {kCount}, {});
    if (self.rank == 1) SleepMs(1300);
    model.Produce(0, 2.0F * static_cast<float>(self.rank));
    if (self.rank == 0) return;
    model.Finish();
    EXPECT(model.Gradient(0) == Floats(kCount, 1));
  });
}

TEST_CASE("destroying does not wait for what can never complete") {
  enum Stuck { kRecv, kAnyRecv, kSend, kRecvBesideCollective };
  const Stuck stuck = GENERATE(kRecv, kAnyRecv, kSend, kRecvBesideCollective);
  RunRanks(GENERATE(from_range(EveryBackend(3))), [stuck](Rank& self) {
    Floats data(kCount);
    ExpectWorking(self.comm());
    self.Meet();
    const Time start = Now();
    if (stuck == kRecvBesideCollective && self.rank > 0) {
      EXPECT_ERROR(fusecomm_wait(StartSum(self, data.data())), FUSECOMM_PEER_LOST, "rank 0",
                   "destroy");
    } else {
      fusecomm_request* const request =
          StartMessage(self, stuck == kSend, stuck == kAnyRecv ? -1 : (self.rank + 1) % 3, data);
      self.Destroy();
      EXPECT_ERROR(fusecomm_wait(request), FUSECOMM_PEER_LOST, "destroy");
    }
    EXPECT(ToSeconds(Now() - start) < 50);  // Half of the deadline.
  });
}

TEST_CASE("a forked child is refused at every entry point, and leaves its parent's sum alone") {
  RunRanks(GENERATE(from_range(EveryBackend(2))), [](Rank& self) {
    fusecomm_comm* const comm = self.comm();
    const Model model(self, {4}, {});
    const auto queue = cpp::Create(fusecomm_queue_create, comm, nullptr);
    const auto exchange = cpp::Create(fusecomm_exchange_create, comm, nullptr);
    const auto pipeline = cpp::Create(fusecomm_pipeline_create, comm, nullptr);
    auto* const data = static_cast<float*>(cpp::Get(fusecomm_alloc_local, comm, 4 * kCount));
    if (self.rank == 1) self.AwaitSignals(1);
    fusecomm_request* request = StartSum(self, data);
    if (self.rank == 0) {
      const pid_t child = fork();
      if (child == 0) {
        int number = 0;
        size_t index = 0;
        double loss = 0;
        void* memory = nullptr;
        fusecomm_comm* group = nullptr;
        fusecomm_grid* grid = nullptr;
        const auto never = [](fusecomm_status, const char*, void*) { _exit(2); };
        const std::array statuses = {
            fusecomm_test(request, &number),
            fusecomm_wait_for(request, 1),
            fusecomm_wait(request),
            fusecomm_wait_all(&request, 1),
            fusecomm_wait_any(&request, 1, &index),
            fusecomm_on_completion(request, never, nullptr),
            fusecomm_stream_wait(request, nullptr),
            fusecomm_barrier(comm, nullptr, nullptr),
            fusecomm_comm_check(comm),
            fusecomm_comm_abort(comm, ""),
            fusecomm_comm_split(comm, 0, 0, nullptr, &group),
            fusecomm_comm_shrink(comm, 1, nullptr, &group),
            fusecomm_comm_agree(comm, &number, 1, &group),
            fusecomm_comm_grow(comm, nullptr, 1, &group),
            fusecomm_grid_create(comm, nullptr, &grid),
            fusecomm_alloc(comm, 1, nullptr, &memory),
            fusecomm_alloc_local(comm, 1, &memory),
            fusecomm_sync_finish(model.sync()),
            fusecomm_queue_all_reduce(queue.get(), data, data, 1, FUSECOMM_FLOAT32, FUSECOMM_SUM,
                                      nullptr, nullptr),
            fusecomm_queue_flush(queue.get()),
            fusecomm_exchange_post(exchange.get(), nullptr, 0, nullptr),
            fusecomm_relay_loss(comm, &loss, 0, nullptr),
            fusecomm_pipeline_set_micro_batches(pipeline.get(), 2),
            fusecomm_pipeline_train(pipeline.get(), nullptr, nullptr)};
        fusecomm_request_release(request);
        fusecomm_free_local(data);
        fusecomm_sync_destroy(model.sync());
        fusecomm_comm_destroy(comm);
        const auto* const taken = std::ranges::find_if(
            statuses, [](fusecomm_status each) { return each != FUSECOMM_INVALID_ARGUMENT; });
        _exit(taken == statuses.end() ? 0 : static_cast<int>(10 + (taken - statuses.begin())));
      }
      int status = 0;
      EXPECT(waitpid(child, &status, 0) == child);
      EXPECT(status == 0);
      self.Signal();
    }
    EXPECT_OK(fusecomm_wait(request));
    EXPECT(Floats(data, data + kCount) == Floats(kCount, 2));
    EXPECT_OK(fusecomm_free_local(data));
  });
}

}  // namespace
}  // namespace fusecomm::test
