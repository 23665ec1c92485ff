#include <mutex>

#include "absl/strings/match.h"
#include "tests/support/ranks.h"

namespace fusecomm::test {
namespace {

using absl::StrContains;

TEST_CASE("counters tell the calls, the bytes and the rank that the others wait for") {
  RunRanks(GENERATE(from_range(EveryBackend(2))), [](Rank& self) {
    ExpectWorking(self.comm());
    self.Meet();
    const auto before = cpp::Get(fusecomm_comm_get_counters, self.comm());
    for (int i = 0; i < 3; ++i) {
      if (self.rank == 1) SleepMs(200);
      ExpectWorking(self.comm());
    }
    const auto after = cpp::Get(fusecomm_comm_get_counters, self.comm());
    EXPECT(after.collectives == before.collectives + 3);
    EXPECT(after.collective_bytes == before.collective_bytes + 12);
    if (self.rank == 0) {
      EXPECT(after.slowest_rank == 1);
      EXPECT(after.slowest_rank_seconds > 0.1);
    }
  });
}

TEST_CASE("the log warns of a stall, and a failure comes with the last calls") {
  RunRanks(GENERATE(from_range(EveryBackend(2))), [](Rank& self) {
    static std::mutex mutex;
    static std::array<std::string, 3> logged;
    const fusecomm_comm_options options{
        .struct_size = sizeof(options),
        .log = [](fusecomm_log_level level, const char* message, void*) {
          const std::scoped_lock lock(mutex);
          logged.at(level) += message;
        }};
    const cpp::Comm comm = cpp::Create(fusecomm_comm_create, &options);
    for (int i = 0; i < 100; ++i) ExpectWorking(comm.get());
    if (self.rank == 1) return self.AwaitSignals(1);
    const fusecomm_call_options call{
        .struct_size = sizeof(call), .label = "epoch end", .timeout_seconds = 1};
    EXPECT_ERROR(fusecomm_barrier(comm.get(), &call, nullptr), FUSECOMM_TIMEOUT,
                 "all_reduce (call 100) of 1 x int32");
    self.Signal();

    const std::string calls = cpp::Get(fusecomm_comm_last_calls, comm.get());
    EXPECT(std::ranges::count(calls, '\n') == 64);
    EXPECT(calls.ends_with("of 1 x int32, sum: done\nbarrier (call 101, \"epoch end\"): failed\n"));
    const std::scoped_lock lock(mutex);
    EXPECT(StrContains(logged[FUSECOMM_LOG_WARNING], " s for rank 1"));
    EXPECT(StrContains(logged[FUSECOMM_LOG_ERROR], "all_reduce (call 40)"));
    EXPECT(!logged[FUSECOMM_LOG_INFO].empty());
  });
}

}  // namespace
}  // namespace fusecomm::test
