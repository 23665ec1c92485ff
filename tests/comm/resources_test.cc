// Tight limits, forks and signals: each works, or gives a clear error.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <fstream>

#include "comm/core/numbers.h"
#include "tests/support/ranks.h"
#include "tests/support/trial.h"

namespace fusecomm::test {
namespace {

void Limit(int resource, rlim_t value) {
  rlimit limit{};
  getrlimit(resource, &limit);
  limit.rlim_cur = std::min(value, limit.rlim_max);
  EXPECT(setrlimit(resource, &limit) == 0);
}

void Forbid(uint32_t system_call, uint32_t error) {
  auto filter = std::to_array<sock_filter>(
      {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
       BPF_JUMP(BPF_JMP | BPF_JEQ, system_call, 1, 0), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
       BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | error)});
  const sock_fprog program{filter.size(), filter.data()};
  EXPECT(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
  EXPECT(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0);
}

void RunLargeAndSmall(Rank& self) {
  const Subject subject(self.comm());
  for (const char* collective : {"all_reduce", "sendrecv", "alltoall"}) {
    for (const size_t count : {6, 300'000})
      Trial::Run(subject, {.collective = collective, .count = count, .bucket_ranks = 1});
  }
}

TEST_CASE("every limit on open files works or is a clear error") {
  const int files = GENERATE(5, 6, 7, 8, 9, 10, 12, 14, 18, 24, 32, 36, 40, 48);
  RunRanks(World(GENERATE("aa", "ab")).With("FUSECOMM_TIMEOUT", "2"), [files](Rank& self) {
    Limit(RLIMIT_NOFILE, files);
    fusecomm_comm* comm = nullptr;
    fusecomm_status status = fusecomm_comm_create(nullptr, &comm);
    if (status == FUSECOMM_OK) status = fusecomm_barrier(comm, nullptr, nullptr);
    if (status != FUSECOMM_OK)
      Expect(std::string(fusecomm_last_error()).find("ulimit -n") != std::string::npos ||
                 std::string(fusecomm_last_error()).find("rank " + std::to_string(1 - self.rank)) !=
                     std::string::npos,
             fusecomm_last_error(), __FILE__, __LINE__);
    fusecomm_comm_destroy(comm);
  });
}

TEST_CASE("memory that one rank may not have is an error on all, and harms nothing") {
  const int resource = GENERATE(as<int>(), RLIMIT_AS, RLIMIT_FSIZE);
  RunRanks("aa", [resource](Rank& self) {
    ExpectWorking(self.comm());
    size_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    if (self.rank == 1)
      Limit(resource, (resource == RLIMIT_AS ? pages * getpagesize() : 0) + 64 * kMiB);
    void* data = nullptr;
    EXPECT_ERROR(fusecomm_alloc(self.comm(), 128 * kMiB, nullptr, &data), FUSECOMM_OUT_OF_RESOURCES,
                 "rank 1", "shared memory");
    Limit(resource, RLIM_INFINITY);
    RunLargeAndSmall(self);
  });
}

#ifndef __SANITIZE_ADDRESS__  // Its own allocator cannot work under such a limit.
TEST_CASE("a rank with little address space for the network works, or is named with the cause") {
  const size_t spare = GENERATE(as<size_t>(), 0, 4, 16, 40, 100) * kMiB;
  const bool from_the_start = GENERATE(false, true);
  const World world = World("ab")
                          .With("FUSECOMM_BACKEND", GENERATE("auto", "ucx"))
                          .With("FUSECOMM_TIMEOUT", "2")
                          .With("MALLOC_ARENA_MAX", "1");
  RunRanks(world, [=](Rank& self) {
    std::vector<float> data(300'000);
    fusecomm_comm* comm = nullptr;
    if (!from_the_start) EXPECT_OK(fusecomm_comm_create(nullptr, &comm));
    size_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    if (self.rank == 1)
      Limit(RLIMIT_AS, pages * getpagesize() + spare + (from_the_start ? 16 * kMiB : 0));
    fusecomm_status status = from_the_start ? fusecomm_comm_create(nullptr, &comm) : FUSECOMM_OK;
    for (int i = 0; i < 5 && status == FUSECOMM_OK; ++i)
      status = fusecomm_all_reduce(comm, data.data(), data.data(), data.size(), FUSECOMM_FLOAT32,
                                   FUSECOMM_SUM, nullptr, nullptr);
    Limit(RLIMIT_AS, RLIM_INFINITY);
    if (status != FUSECOMM_OK)
      EXPECT_ERROR(status, self.rank == 1 ? FUSECOMM_OUT_OF_RESOURCES : status, "rank 1");
    self.Meet();
    fusecomm_comm_destroy(comm);
  });
}
#endif

TEST_CASE("nothing needs cross-memory attach") {
  RunRanks(GENERATE(from_range(EveryBackend(3))), [](Rank& self) {
    for (const int call : {SYS_process_vm_readv, SYS_process_vm_writev}) Forbid(call, EPERM);
    // A receiver first tries it on its second long message.
    for (int turn = 0; turn < 3; ++turn) RunLargeAndSmall(self);
  });
}

TEST_CASE("a storm of signals interrupts nothing") {
  RunRanks(GENERATE(from_range(EveryBackend(3))), [](Rank& self) {
    struct sigaction without_restart{};
    without_restart.sa_handler = [](int) {};
    sigaction(SIGALRM, &without_restart, nullptr);
    ualarm(300, 300);
    SleepMs(20 * self.rank);
    RunLargeAndSmall(self);
    ExpectWorking(cpp::Create(fusecomm_comm_split, self.comm(), 0, 0, nullptr).get());
  });
}

TEST_CASE("a rank that is frozen for most of each period, as under a CPU quota, is only slow") {
  RunRanks(GENERATE(from_range(EveryBackend(3))), [](Rank& self) {
    const pid_t rank = getpid();
    const pid_t throttle = self.rank == 1 ? fork() : -1;
    if (throttle == 0) {
      for (int period = 0; period < 20 && getppid() == rank; ++period) {
        kill(rank, SIGSTOP);
        SleepMs(90);
        kill(rank, SIGCONT);
        SleepMs(10);
      }
      _exit(0);
    }
    for (int i = 0; i < 3; ++i) RunLargeAndSmall(self);
    if (throttle > 0) waitpid(throttle, nullptr, 0);
  });
}

TEST_CASE("a job that is suspended for longer than its timeout goes on") {
  const bool in_start_up = GENERATE(false, true);
  RunRanks(GENERATE(World("aa"), World("ab")).With("FUSECOMM_TIMEOUT", "2"), [=](Rank& self) {
    const pid_t rank = getpid();
    const int waiter = self.world.hosts == "aa" ? 0 : 1;
    if (!in_start_up) ExpectWorking(self.comm());
    self.Meet();
    const pid_t scheduler = fork();
    if (scheduler == 0) {
      SleepMs(200);
      kill(rank, SIGSTOP);
      SleepMs(self.rank == waiter ? 2200 : 2800);
      _exit(kill(rank, SIGCONT));
    }
    if (self.rank != waiter) waitpid(scheduler, nullptr, 0);
    ExpectWorking(self.comm());
  });
}

TEST_CASE("a forked child cannot use or tear down its parent's communicator") {
  RunRanks(GENERATE(from_range(EveryBackend(3))), [](Rank& self) {
    cpp::Wait(cpp::Create(fusecomm_barrier, self.comm(), nullptr));
    const pid_t child = fork();
    if (child == 0) {
      EXPECT_ERROR(fusecomm_barrier(self.comm(), nullptr, nullptr), FUSECOMM_INVALID_ARGUMENT,
                   "fork");
      EXPECT_OK(self.Destroy());
      _exit(0);
    }
    int status = -1;
    EXPECT(waitpid(child, &status, 0) == child);
    EXPECT(status == 0);
    RunLargeAndSmall(self);
  });
}

TEST_CASE("a forked child does not hide its parent's death") {
  World world = GENERATE(from_range(EveryBackend(3)));
  world.may_die = 2;
  const bool has_pidfd = GENERATE(true, false);
  RunRanks(world, [has_pidfd](Rank& self) {
    if (!has_pidfd) Forbid(SYS_pidfd_open, ENOSYS);
    ExpectWorking(self.comm());
    self.Meet();
    if (self.rank == 2) {
      if (fork() != 0) raise(SIGKILL);
      alarm(30);
      self.AwaitSignals(2);
      _exit(0);
    }
    const fusecomm_call_options options{.struct_size = sizeof(options), .timeout_seconds = 20};
    EXPECT_ERROR(fusecomm_barrier(self.comm(), &options, nullptr), FUSECOMM_PEER_LOST, "rank 2");
    self.Signal();
  });
}

TEST_CASE("shared memory has no name that could outlive a kill, and is its user's alone") {
  RunRanks("aa", [](Rank& self) {
    const cpp::Allocation bucket = cpp::Allocate(self.comm(), 100 * kMiB);
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
      if (line.find(" rw-s ") != std::string::npos) EXPECT(line.ends_with("(deleted)"));
    }
    int files = 0;
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      if (!read_symlink(entry).string().starts_with("/memfd:fusecomm")) continue;
      EXPECT(status(entry).permissions() ==
             (std::filesystem::perms::owner_read | std::filesystem::perms::owner_write));
      ++files;
    }
    EXPECT(files == 1);
  });
}

}  // namespace
}  // namespace fusecomm::test
