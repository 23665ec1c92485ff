#include "tests/support/ranks.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <sstream>
#include <thread>

#include "comm/os/socket.h"
#include "tools/measure/buffers.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

namespace fusecomm::test {
namespace {

constexpr int kMostRanks = 64;

struct Board {
  std::array<std::atomic<int>, 4> signals;
  std::array<std::array<char, 4096>, kMostRanks> complaints;
};

[[noreturn]] void RunRank(const World& world, int rank, int port, Board& board,
                          const std::function<void(Rank&)>& body) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  for (const int signal : {SIGINT, SIGTERM, SIGABRT})
    std::signal(signal, SIG_DFL);  // Not Catch2's.
  std::vector<std::pair<std::string, std::string>> variables = {
      {"FUSECOMM_RANK", std::to_string(rank)},
      {"FUSECOMM_WORLD_SIZE", std::to_string(world.size())},
      {"FUSECOMM_RENDEZVOUS", absl::StrCat("127.0.0.1:", port)},
      {"FUSECOMM_HOST", world.hosts.substr(rank, 1)},
      {"FUSECOMM_TIMEOUT", "100"},
      // NCCL takes several ranks on one GPU only if it thinks that they are on different hosts.
      {"NCCL_HOSTID", std::to_string(rank)},
      {"HOME", getenv("TEST_TMPDIR") != nullptr ? getenv("TEST_TMPDIR") : "/nonexistent"}};
  if (!IsOverRdma()) variables.emplace_back("UCX_NET_DEVICES", "lo");
  variables.insert(variables.end(), world.variables.begin(), world.variables.end());
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
  try {
    Rank self(world, rank, board.signals.data());
    body(self);
  } catch (const std::exception& error) {
    std::string_view(error.what())
        .copy(board.complaints[rank].data(), board.complaints[rank].size() - 1);
    _exit(1);
  }
#ifdef __SANITIZE_ADDRESS__
  __lsan_do_leak_check();
#endif
  _exit(0);
}

bool Has(const World& world, const char* name, const char* value) {
  return std::ranges::count(world.variables, std::pair<std::string, std::string>(name, value)) > 0;
}

// It spans hosts, leaves their transport to the machine, and is small enough to emulate.
bool SuitsRdma(const World& world) {
  const bool spans_hosts = world.hosts.find_first_not_of('a') != std::string::npos ||
                           Has(world, "FUSECOMM_BACKEND", "ucx");
  return spans_hosts && world.size() <= 5 && !Has(world, "FUSECOMM_ENCRYPT", "off") &&
         !Has(world, "UCX_TLS", "tcp") && !Has(world, "UCX_TLS", "sm,self");
}

}  // namespace

void Expect(bool holds, const std::string& claim, const char* file, int line) {
  if (!holds) throw std::runtime_error(absl::StrCat(file, ":", line, ": expected ", claim));
}

void Expect(const Catch::ITransientExpression& values, const char* claim, const char* file,
            int line) {
  if (values.getResult()) return;
  std::ostringstream shown;
  shown << claim << ", but it is " << values;
  Expect(false, shown.str(), file, line);
}

void ExpectStatus(fusecomm_status actual, fusecomm_status wanted,
                  std::initializer_list<std::string> words, const char* file, int line) {
  if (actual == FUSECOMM_OK && wanted == FUSECOMM_OK) return;
  const std::string got = absl::StrCat(", but got ", fusecomm_status_name(actual), ": ",
                                       actual == FUSECOMM_OK ? "" : fusecomm_last_error());
  Expect(actual == wanted, fusecomm_status_name(wanted) + got, file, line);
  for (const std::string& word : words)
    Expect(got.find(word) != std::string::npos, absl::StrCat("'", word, "'", got), file, line);
}

World World::With(const std::string& name, const std::string& value) const {
  World changed = *this;
  changed.variables.emplace_back(name, value);
  return changed;
}

bool IsOverRdma() { return getenv("TEST_RDMA") != nullptr; }

std::vector<World> EveryBackend(int ranks) {
  const World together(std::string(ranks, 'a'), {});
  std::vector<World> worlds = {together,
                               together.With("FUSECOMM_BACKEND", IsOverRdma() ? "ucx" : "tcp")};
  if (ranks > 2) worlds.push_back({"aa" + std::string(ranks - 2, 'b'), {}});
  return worlds;
}

fusecomm_comm* Rank::comm() {
  if (comm_ != nullptr) return comm_.get();
  comm_ = cpp::Create(fusecomm_comm_create, nullptr);
  if (IsOverRdma()) EXPECT(!BackendOf(comm_.get()).ends_with("tcp"));
  if (world.memory == FUSECOMM_DEVICE) tools::OpenGpu(comm_.get());
  return comm_.get();
}

void Rank::AwaitSignals(int count, int counter) const {
  while (signals_[counter] < count) SleepMs(1);
}

void Rank::Meet() {
  constexpr int kCounter = 3;
  Signal(kCounter);
  AwaitSignals(++meetings_ * size, kCounter);
}

void RunRanks(const World& world, const std::function<void(Rank&)>& body) {
  if (IsOverRdma() && !SuitsRdma(world)) return;
  if (world.why_skipped != nullptr) SKIP(world.why_skipped);
  if (std::getenv("TEST_WITHOUT_UCX") != nullptr && Has(world, "FUSECOMM_BACKEND", "ucx"))
    SKIP("there is no UCX");
  const absl::StatusOr<ReservedPort> rendezvous = ReserveLoopbackPort();
  REQUIRE(rendezvous.ok());
  auto* board = static_cast<Board*>(
      mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  std::vector<pid_t> pids;
  std::fflush(nullptr);
  for (int rank = 0; rank < world.size(); ++rank) {
    pids.push_back(fork());
    if (pids.back() == 0) RunRank(world, rank, rendezvous->port, *board, body);
  }

  std::string failures;
  Time deadline = Now() + std::chrono::seconds(world.patience_seconds);
  for (bool running = true; running && Now() < deadline; SleepMs(1)) {
    running = false;
    for (int rank = 0; rank < world.size(); ++rank) {
      if (pids[rank] == 0 || rank == world.may_die) continue;
      int status = 0;
      if (waitpid(pids[rank], &status, WNOHANG) == 0) {
        running = true;
        continue;
      }
      pids[rank] = 0;
      if (status == 0) continue;
      absl::StrAppend(&failures, "rank ", rank, " ended with status ", status, ": ",
                      board->complaints[rank].data(), "\n");
      deadline = std::min(deadline, Now() + std::chrono::seconds(2));
    }
  }
  for (int rank = 0; rank < world.size(); ++rank) {
    if (pids[rank] == 0) continue;
    kill(pids[rank], SIGKILL);
    waitpid(pids[rank], nullptr, 0);
    if (rank != world.may_die) absl::StrAppend(&failures, "rank ", rank, " did not finish\n");
  }
  munmap(board, sizeof(Board));
  std::string where = world.hosts;
  for (const auto& [name, value] : world.variables) absl::StrAppend(&where, " ", name, "=", value);
  INFO(where << "\n" << failures);
  CHECK(failures.empty());
}

std::string BackendOf(fusecomm_comm* comm) {
  fusecomm_comm_info info{.struct_size = sizeof(info)};
  EXPECT_OK(fusecomm_comm_get_info(comm, &info));
  return info.backend;
}

void ExpectWorking(fusecomm_comm* comm) {
  const int size = fusecomm_comm_size(comm);
  int32_t value = fusecomm_comm_rank(comm) + 1;
  EXPECT_OK(
      fusecomm_all_reduce(comm, &value, &value, 1, FUSECOMM_INT32, FUSECOMM_SUM, nullptr, nullptr));
  EXPECT(value == size * (size + 1) / 2);
  if (IsOverRdma()) EXPECT(!BackendOf(comm).ends_with("tcp"));
}

void SleepMs(int milliseconds) {
  std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
}

}  // namespace fusecomm::test
