// Every survivor gets an error that names the rank at fault, and can then start afresh.
#include <csignal>
#include <thread>

#include "comm/os/clock.h"
#include "tests/support/ranks.h"
#include "tests/support/trial.h"

namespace fusecomm::test {
namespace {

constexpr int kCulprit = 2;

World WithCulprit(World world) {
  world.may_die = kCulprit;
  return world;
}

fusecomm_status SumOf(Rank& self, std::vector<float>& data,
                      const fusecomm_call_options* options = nullptr) {
  return fusecomm_all_reduce(self.comm(), data.data(), data.data(), data.size(), FUSECOMM_FLOAT32,
                             FUSECOMM_SUM, options, nullptr);
}

// The failure stays, destroy works, and the survivors can form a new communicator.
void ExpectRecovery(Rank& self, fusecomm_status failure, bool culprit_is_gone) {
  EXPECT_ERROR(fusecomm_barrier(self.comm(), nullptr, nullptr), failure, "rank 2");
  EXPECT_OK(self.Destroy());
  const fusecomm_comm_options options{
      .struct_size = sizeof(options),
      .rank = self.rank - (culprit_is_gone && self.rank > kCulprit ? 1 : 0),
      .world_size = self.size - (culprit_is_gone ? 1 : 0),
      .timeout_seconds = 100};
  ExpectWorking(cpp::Create(fusecomm_comm_create, &options).get());
}

TEST_CASE("a rank killed or stopped amid collectives is named") {
  const int signal = GENERATE(SIGKILL, SIGSTOP);
  const size_t count = GENERATE(4, 3'000'000);
  RunRanks(WithCulprit(GENERATE(from_range(EveryBackend(4)))), [=](Rank& self) {
    std::vector<float> data(count);
    ExpectWorking(self.comm());
    if (self.rank == kCulprit) {
      std::thread([signal] {
        SleepMs(100);
        kill(getpid(), signal);
      }).detach();
    }
    const double timeout = IsOverRdma() ? 6 : 1;  // Emulated, a first connection takes seconds.
    const fusecomm_call_options options{.struct_size = sizeof(options),
                                        .timeout_seconds = signal == SIGSTOP ? timeout : 0};
    fusecomm_status status = FUSECOMM_OK;
    while (status == FUSECOMM_OK) status = SumOf(self, data, &options);
    EXPECT_ERROR(status, signal == SIGKILL ? FUSECOMM_PEER_LOST : FUSECOMM_TIMEOUT,
                 "all_reduce (call ", ": rank 2 ");
    for (const char* bystander : {"rank 0", "rank 1", "rank 3"})
      Expect(std::string(fusecomm_last_error()).find(bystander) == std::string::npos,
             std::string("no bystander in: ") + fusecomm_last_error(), __FILE__, __LINE__);
    ExpectRecovery(self, status, true);
  });
}

TEST_CASE("a death is noticed even while another rank is late") {
  RunRanks(WithCulprit(GENERATE(from_range(EveryBackend(3)))), [](Rank& self) {
    ExpectWorking(self.comm());
    if (self.rank == kCulprit) _exit(3);
    if (self.rank == 1) self.AwaitSignals(1);
    EXPECT_ERROR(fusecomm_barrier(self.comm(), nullptr, nullptr), FUSECOMM_PEER_LOST,
                 "rank 2 is gone");
    self.Signal();
  });
}

TEST_CASE("a rank that never makes the call is named at the deadline, with the call") {
  RunRanks(GENERATE(from_range(EveryBackend(4))), [](Rank& self) {
    ExpectWorking(self.comm());
    if (self.rank == kCulprit) self.AwaitSignals(3);
    const fusecomm_call_options options{
        .struct_size = sizeof(options), .label = "loss", .timeout_seconds = 0.6};
    std::vector<float> data(5);
    const Time start = Now();
    EXPECT_ERROR(SumOf(self, data, &options), FUSECOMM_TIMEOUT, "all_reduce (call 2, \"loss\")",
                 "0.6 s: rank 2 has not arrived");
    if (self.rank != kCulprit) EXPECT(ToSeconds(Now() - start) > 0.3);
    self.Signal();
    ExpectRecovery(self, FUSECOMM_TIMEOUT, false);
  });
}

TEST_CASE("a recv that waits behind a stopped rank names that one") {
  RunRanks(WithCulprit(GENERATE(from_range(EveryBackend(3)))), [](Rank& self) {
    ExpectWorking(self.comm());
    if (self.rank == kCulprit) raise(SIGSTOP);
    int32_t value = 0;
    const fusecomm_call_options options{.struct_size = sizeof(options), .timeout_seconds = 1};
    EXPECT_ERROR(fusecomm_recv(self.comm(), &value, 1, FUSECOMM_INT32, self.rank + 1, 0, nullptr,
                               &options, nullptr),
                 FUSECOMM_TIMEOUT, "rank 2 has not answered");
  });
}

TEST_CASE("a death is passed down a chain of recvs that have carried nothing yet") {
  RunRanks(WithCulprit(GENERATE(from_range(EveryBackend(3)))), [](Rank& self) {
    self.comm();
    if (self.rank == kCulprit) {
      SleepMs(400);
      _exit(3);
    }
    int32_t value = 0;
    EXPECT_ERROR(fusecomm_recv(self.comm(), &value, 1, FUSECOMM_INT32, self.rank + 1, 0, nullptr,
                               nullptr, nullptr),
                 FUSECOMM_PEER_LOST, "rank 2 is gone");
  });
}

TEST_CASE("a rank that dies during a split is named") {
  RunRanks(WithCulprit(GENERATE(from_range(EveryBackend(3)))), [](Rank& self) {
    ExpectWorking(self.comm());
    if (self.rank == kCulprit) ualarm(30'000, 0);
    fusecomm_status status = FUSECOMM_OK;
    while (status == FUSECOMM_OK) {
      fusecomm_comm* group = nullptr;
      status = fusecomm_comm_split(self.comm(), 0, 0, nullptr, &group);
      fusecomm_comm_destroy(group);
    }
    EXPECT_ERROR(status, FUSECOMM_PEER_LOST, "rank 2");
  });
}

struct Disagreement {
  std::function<void(TrialSpec&)> change;
  std::string field;
  std::string odd;
  std::string usual;
  const char* collective = "all_reduce";
};

TEST_CASE("a disagreement fails every rank at once, with both values") {
  const Disagreement disagreement = GENERATE(values<Disagreement>({
      {[](TrialSpec& spec) { spec.count = 101; }, "count", "101", "100"},
      {[](TrialSpec& spec) { spec.count = 5'000'000; }, "count", "5000000", "100"},
      {[](TrialSpec& spec) { spec.count = 0; }, "count", "0", "100"},
      {[](TrialSpec& spec) { spec.dtype = DType::kInt32; }, "dtype", "int32", "float32"},
      {[](TrialSpec& spec) { spec.op = Op::kMax; }, "op", "max", "sum"},
      {[](TrialSpec& spec) { spec.scale = 0.25; }, "scale", "0.25", "1"},
      {[](TrialSpec& spec) { spec.collective = "barrier"; }, "collective", "barrier", "all_reduce"},
      {[](TrialSpec& spec) { spec.root = 1; }, "root", "1", "0", "broadcast"},
      {[](TrialSpec& spec) { spec.count = 8; }, "count", "[1, 2, 3, 1]", "[12, 25, 37, 12]",
       "all_gatherv"},
  }));
  RunRanks(GENERATE(from_range(EveryBackend(4))), [&](Rank& self) {
    const Subject subject(self.comm());
    self.Meet();
    TrialSpec spec{.collective = disagreement.collective, .count = 100};
    if (self.rank == kCulprit) disagreement.change(spec);
    EXPECT_ERROR(Trial(subject, spec).Start(nullptr), FUSECOMM_MISMATCH,
                 "the " + disagreement.field + " of call 2", "rank 2 has " + disagreement.odd,
                 " " + disagreement.usual);
    ExpectRecovery(self, FUSECOMM_MISMATCH, false);
  });
}

TEST_CASE("labels tell swapped calls of equal shape apart") {
  RunRanks(GENERATE(from_range(EveryBackend(3))), [](Rank& self) {
    std::vector<float> data(8);
    const fusecomm_call_options options{.struct_size = sizeof(options),
                                        .label = self.rank == kCulprit ? "bias" : "gain"};
    EXPECT_ERROR(SumOf(self, data, &options), FUSECOMM_MISMATCH, "rank 2 has \"bias\"", "\"gain\"");
  });
}

TEST_CASE("an uneven all-to-all compares the counts of each pair") {
  RunRanks(GENERATE(from_range(EveryBackend(3))), [](Rank& self) {
    const std::array<size_t, 3> sent = {self.rank == kCulprit ? 2U : 1U, 1, 1};
    const std::array<size_t, 3> expected = {1, 1, 1};
    std::array<int32_t, 4> in{};
    std::array<int32_t, 3> out{};
    EXPECT_ERROR(fusecomm_alltoallv(self.comm(), &in, sent.data(), &out, expected.data(),
                                    FUSECOMM_INT32, nullptr, nullptr),
                 FUSECOMM_MISMATCH, "rank 2 sends 2 elements to rank 0, which expects 1");
  });
}

TEST_CASE("an abort from another thread ends the waits of all ranks, and spares other groups") {
  RunRanks(GENERATE(from_range(EveryBackend(3))), [](Rank& self) {
    const cpp::Comm other = cpp::Create(fusecomm_comm_split, self.comm(), 0, 0, nullptr);
    const std::jthread aborter([&] {
      SleepMs(100);
      if (self.rank == kCulprit) fusecomm_comm_abort(self.comm(), "the loss is NaN");
    });
    int32_t value = 0;
    EXPECT_ERROR(fusecomm_recv(self.comm(), &value, 1, FUSECOMM_INT32, kCulprit, 0, nullptr,
                               nullptr, nullptr),
                 FUSECOMM_ABORTED, "rank 2 aborted", "the loss is NaN");
    ExpectWorking(other.get());
  });
}

TEST_CASE("an abort before any traffic reaches ranks that it has no connection to") {
  RunRanks(GENERATE(from_range(EveryBackend(3))), [](Rank& self) {
    self.comm();
    self.Meet();
    if (self.rank == kCulprit) {
      fusecomm_comm_abort(self.comm(), "no data set");
      self.Destroy();
      return self.Signal();
    }
    self.AwaitSignals(1);
    EXPECT_ERROR(fusecomm_barrier(self.comm(), nullptr, nullptr), FUSECOMM_ABORTED,
                 "rank 2 aborted", "no data set");
  });
}

TEST_CASE("a rank that gives up aborts what is still pending") {
  RunRanks(GENERATE(from_range(EveryBackend(3))), [](Rank& self) {
    ExpectWorking(self.comm());
    if (self.rank == kCulprit) {
      fusecomm_request* const request = cpp::Get(fusecomm_barrier, self.comm(), nullptr);
      EXPECT_ERROR(fusecomm_comm_destroy_within(self.Release(), 0.1), FUSECOMM_ABORTED,
                   "1 requests pending");
      EXPECT_ERROR(fusecomm_wait(request), FUSECOMM_ABORTED, "destroyed");
      return self.Signal();
    }
    self.AwaitSignals(1);
    EXPECT_ERROR(fusecomm_barrier(self.comm(), nullptr, nullptr), FUSECOMM_ABORTED,
                 "rank 2 aborted");
  });
}

}  // namespace
}  // namespace fusecomm::test
