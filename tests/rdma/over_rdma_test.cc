// What only RDMA has. It runs in the machine of machine.py.
#include <sys/wait.h>

#include <csignal>
#include <fstream>

#include "comm/core/numbers.h"
#include "comm/os/clock.h"
#include "tests/support/ranks.h"
#include "tests/support/trial.h"

// NOLINTBEGIN(bugprone-command-processor): other programs are the oracles here.
namespace fusecomm::test {
namespace {

size_t PinnedBytes() {
  std::ifstream status("/proc/self/status");
  size_t kibibytes = 0;
  for (std::string word; status >> word && word != "VmPin:";) {
  }
  status >> kibibytes;
  return kibibytes * kKiB;
}

// The output of a command that prints one number.
int Count(const std::string& command) {
  FILE* const program = popen(command.c_str(), "r");
  std::array<char, 32> line{};
  EXPECT(fgets(line.data(), line.size(), program) != nullptr);
  pclose(program);
  return std::stoi(line.data());
}

void Sum(Rank& self, void* data, size_t bytes) {
  EXPECT_OK(fusecomm_all_reduce(self.comm(), data, data, bytes, FUSECOMM_UINT8, FUSECOMM_SUM,
                                nullptr, nullptr));
}

// Expects a job that works over TCP, and a warning with these words.
void ExpectFallback(const std::string& words) {
  std::string warnings;
  const fusecomm_comm_options options{
      .struct_size = sizeof(options),
      .log =
          [](fusecomm_log_level level, const char* message, void* all) {
            if (level == FUSECOMM_LOG_WARNING) *static_cast<std::string*>(all) += message;
          },
      .log_context = &warnings};
  const cpp::Comm comm = cpp::Create(fusecomm_comm_create, &options);
  EXPECT(BackendOf(comm.get()) == "tcp");
  EXPECT_OK(fusecomm_barrier(comm.get(), nullptr, nullptr));
  Expect(warnings.find("is not used") != std::string::npos &&
             warnings.find(words) != std::string::npos,
         words + " in: " + warnings, __FILE__, __LINE__);
}

TEST_CASE("UCX opens no TCP port, even where its settings would allow one") {
  RunRanks(World("ab").With("UCX_TLS", GENERATE(as<std::string>(), getenv("UCX_TLS"), "all")),
           [](Rank& self) {
             ExpectWorking(cpp::Create(fusecomm_comm_split, self.comm(), 0, 0, nullptr).get());
             EXPECT(Count(absl::StrCat("ss -Hltnp | grep -c pid=", getpid(), ",")) == 1);
           });
}

// Calls have a deadline of 100 s, and UCX alone would take 30.
TEST_CASE("a death is noticed by its TCP connection") {
  World world("abc");
  world.may_die = 1;
  RunRanks(world, [](Rank& self) {
    std::vector<std::byte> data(kMiB);
    Sum(self, data.data(), data.size());
    self.Meet();
    if (self.rank == 1) raise(SIGKILL);
    const Time start = Now();
    const fusecomm_call_options options{.struct_size = sizeof(options), .timeout_seconds = 2};
    EXPECT_ERROR(fusecomm_all_reduce(self.comm(), data.data(), data.data(), data.size(),
                                     FUSECOMM_UINT8, FUSECOMM_SUM, &options, nullptr),
                 FUSECOMM_PEER_LOST, "rank 1 is gone");
    const Time noticed = Now();
    ExpectWorking(cpp::Create(fusecomm_comm_shrink, self.comm(), 1000, nullptr).get());
    absl::FPrintF(stderr, "noticed in %.2f s, shrunk in %.2f s\n", ToSeconds(noticed - start),
                  ToSeconds(Now() - noticed));
  });
}

TEST_CASE("a stopped peer is waited for beyond UCX's own limits") {
  RunRanks("ab", [](Rank& self) {
    std::vector<std::byte> data(4 * kMiB);
    ExpectWorking(self.comm());
    if (const pid_t rank = getpid(); self.rank == 1) {
      if (fork() == 0) {
        SleepMs(45'000);
        _exit(kill(rank, SIGCONT));
      }
      raise(SIGSTOP);
    }
    Sum(self, data.data(), data.size());
  });
}

TEST_CASE("bucket memory is registered once, whatever forks, and is let go when it is freed") {
  constexpr size_t kBytes = 16 * kMiB;
  const bool is_local = GENERATE(false, true);
  RunRanks("ab", [is_local](Rank& self) {
    const auto regions = [] {
      return Count(absl::StrCat("rdma resource show mr | grep -c 'pid ", getpid(), " '"));
    };
    std::vector<std::byte> warm_up(2 * kMiB);
    Sum(self, warm_up.data(), warm_up.size());
    const size_t before = PinnedBytes();
    void* const bucket = is_local ? cpp::Get(fusecomm_alloc_local, self.comm(), kBytes)
                                  : cpp::Get(fusecomm_alloc, self.comm(), kBytes, nullptr);
    EXPECT(PinnedBytes() + warm_up.size() >= before + kBytes);
    const int regions_before = regions();  // This forks.
    Sum(self, bucket, kBytes);
    Expect(regions() <= regions_before + 4,
           absl::StrCat("about ", regions_before, " regions, not ", regions()), __FILE__, __LINE__);
    const size_t in_use = PinnedBytes();
    EXPECT_OK(is_local ? fusecomm_free_local(bucket) : fusecomm_free(self.comm(), bucket));
    Sum(self, warm_up.data(), warm_up.size());
    EXPECT(PinnedBytes() + kBytes / 2 < in_use);
  });
}

TEST_CASE("a device without events is polled") {
  RunRanks(World("abc").With("FUSECOMM_UCX_WAKEUP", "off"), [](Rank& self) {
    const Subject subject(self.comm());
    SleepMs(300 * self.rank);
    Trial::Run(subject, {.collective = "all_reduce", .count = 300'000});
  });
}

TEST_CASE("all ranks use TCP, and say why, if one cannot use its device") {
  RunRanks("ab", [](Rank& self) {
    if (self.rank == 1) setenv("UCX_TLS", "tcp", 1);
    ExpectFallback("rank 1: ");
  });
}

TEST_CASE("all ranks use TCP if their devices do not reach each other") {
  REQUIRE(system("rdma link add rxe1 type rxe netdev net1 && sleep 2") == 0);
  RunRanks("ab", [](Rank& self) {
    setenv("UCX_NET_DEVICES", self.rank == 0 ? "rxe0:1" : "rxe1:1", 1);
    ExpectFallback("rank ");
  });
  REQUIRE(system("rdma link delete rxe1") == 0);
}

}  // namespace
}  // namespace fusecomm::test
// NOLINTEND(bugprone-command-processor)
