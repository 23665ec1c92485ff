// Start-up through a host framework's store.
#include <csignal>
#include <filesystem>
#include <fstream>

#include "absl/strings/str_replace.h"
#include "capi/comm.h"
#include "comm/membership/secret.h"
#include "comm/os/clock.h"
#include "tests/support/ranks.h"

namespace fusecomm::test {
namespace {

// Files in one folder.
class FolderStore {
 public:
  FolderStore() {
    std::string name = std::filesystem::temp_directory_path() / "storeXXXXXX";
    folder_ = mkdtemp(name.data());
  }
  ~FolderStore() { std::filesystem::remove_all(folder_); }

  fusecomm_store Callbacks() { return {sizeof(fusecomm_store), this, Set, Get}; }

  fusecomm_status Create(fusecomm_comm_options options = {}) {
    // A process knows its start only to a tick, and takes what is older for an earlier launch's.
    SleepMs(30);
    const fusecomm_store store = Callbacks();
    options.struct_size = sizeof(options);
    options.store = &store;
    fusecomm_comm* comm = nullptr;
    const fusecomm_status status = fusecomm_comm_create(&options, &comm);
    if (status != FUSECOMM_OK) return status;
    ExpectWorking(comm);
    return fusecomm_comm_destroy(comm);
  }

  std::string Contents() const {
    std::string all;
    for (const auto& entry : std::filesystem::directory_iterator(folder_)) {
      std::ifstream file(entry.path());
      all.append(std::istreambuf_iterator<char>(file), {});
    }
    return all;
  }

  std::function<void(std::string_view key)> before_set = [](std::string_view) {};

 private:
  static std::string PathOf(void* self, const char* key) {
    return static_cast<FolderStore*>(self)->folder_ / absl::StrReplaceAll(key, {{"/", "_"}});
  }
  static int Set(void* self, const char* key, const void* value, size_t bytes) {
    static_cast<FolderStore*>(self)->before_set(key);
    const std::string draft = absl::StrCat(PathOf(self, key), ".", getpid());
    std::ofstream(draft).write(static_cast<const char*>(value),
                               static_cast<std::streamsize>(bytes));
    return std::rename(draft.c_str(), PathOf(self, key).c_str());
  }
  static int64_t Get(void* self, const char* key, void* value, size_t capacity) {
    std::ifstream file(PathOf(self, key));
    if (!file) return FUSECOMM_STORE_MISSING;
    const std::string all(std::istreambuf_iterator<char>(file), {});
    all.copy(static_cast<char*>(value), capacity);
    return std::ssize(all);
  }

  std::filesystem::path folder_;
};

TEST_CASE("a store replaces the rendezvous, again and again") {
  FolderStore store;
  RunRanks(GENERATE(from_range(EveryBackend(3))).With("FUSECOMM_RENDEZVOUS", ""), [&](Rank& self) {
    for (int i = 0; i < 3; ++i) EXPECT_OK(store.Create());
    if (self.rank == 1) return;
    // Rank 2 gives up first, and is not blamed for it.
    EXPECT_ERROR(store.Create({.timeout_seconds = self.rank == 2 ? 0.5 : 60}), FUSECOMM_TIMEOUT,
                 "rank 1 has not arrived");
  });
}

TEST_CASE("a death in any round of a start-up through a store is named before the deadline") {
  World world = GENERATE(World("aaa"), World("abc"));
  world.may_die = GENERATE(0, 1);
  const int round = GENERATE(1, 2, 3);
  FolderStore store;
  RunRanks(world, [&](Rank& self) {
    store.before_set = [&](std::string_view key) {
      if (self.rank == world.may_die && key == absl::StrCat("fusecomm/1/", round, "/", self.rank)) {
        raise(SIGKILL);
      }
    };
    EXPECT_ERROR(store.Create({.timeout_seconds = 60}), FUSECOMM_PEER_LOST,
                 absl::StrCat("rank ", world.may_die, " is gone"));
  });
}

TEST_CASE("a death is named while another rank has yet to come, and to that rank too") {
  World world("aaa");
  world.may_die = 1;
  const int late = GENERATE(0, 2);
  FolderStore store;
  RunRanks(world, [&](Rank& self) {
    if (self.rank == world.may_die) alarm(1);
    if (self.rank == late) self.AwaitSignals(1);
    EXPECT_ERROR(store.Create({.timeout_seconds = 60}), FUSECOMM_PEER_LOST, "rank 1 is gone");
    self.Signal();
  });
}

TEST_CASE("ranks of different jobs that share a store are refused") {
  const auto [variable, first, second, words] =
      GENERATE(table<const char*, const char*, const char*, const char*>({
          {"FUSECOMM_SECRET", "ours", "theirs", "different keys"},
          {"FUSECOMM_SECRET", "ours", "", "different keys"},
          {"FUSECOMM_SECRET", "", "theirs", "different keys"},
          {"SLURM_JOB_ID", "100", "101", "SLURM_JOB_ID is 100 for the job and 101"},
      }));
  FolderStore store;
  RunRanks("ab",
           [&, variable = variable, values = std::array{first, second}, words = words](Rank& self) {
             setenv(variable, values[self.rank], 1);
             EXPECT_ERROR(store.Create(), FUSECOMM_MISMATCH, words);
           });
}

TEST_CASE("a store never holds the secret or a key") {
  const std::string secret =
      GENERATE(std::string(), std::string("open sesame"), std::string(64, '7'));
  FolderStore store;
  RunRanks(World("ab").With("FUSECOMM_SECRET", secret), [&](Rank& self) {
    const fusecomm_store callbacks = store.Callbacks();
    const fusecomm_comm_options options{.struct_size = sizeof(options), .store = &callbacks};
    const cpp::Comm comm = cpp::Create(fusecomm_comm_create, &options);
    ExpectWorking(comm.get());
    const Key& job_key = comm->comm->backends().admission().job_key;
    EXPECT(job_key.bytes() != Key().bytes());
    const std::string contents = store.Contents();
    EXPECT(contents.find(job_key.bytes()) == std::string::npos);
    if (!secret.empty()) {
      EXPECT(contents.find(secret) == std::string::npos);
      EXPECT(contents.find(KeyOfSecret(secret, SaltFor(secret))->bytes()) == std::string::npos);
    }
    self.Meet();
  });
}

TEST_CASE(
    "a new launch works in a store where any ranks of the last were killed while they waited") {
  const int came = GENERATE(range(1, 7));  // A bit for each rank.
  const int comes_last = GENERATE(0, 2);
  const bool timed_out = came % 3 == 0;
  FolderStore store;
  RunRanks("aab", [&](Rank& self) {
    if ((came >> self.rank & 1) == 0) return;
    if (timed_out)
      return EXPECT_ERROR(store.Create({.timeout_seconds = 0.2}), FUSECOMM_TIMEOUT, "not arrived");
    std::signal(SIGALRM, [](int) { _exit(0); });
    ualarm(100'000, 0);
    store.Create();
  });
  RunRanks("aab", [&](Rank& self) {
    if (self.rank == comes_last) SleepMs(100);
    EXPECT_OK(store.Create({.timeout_seconds = 20}));
  });
}

TEST_CASE("a rank that is slow in the store is not taken for dead") {
  FolderStore store;
  RunRanks("aab", [&](Rank& self) {
    if (self.rank == 1) store.before_set = [](std::string_view) { SleepMs(250); };
    EXPECT_OK(store.Create());
  });
}

TEST_CASE("two processes with one rank in a store fail at once") {
  const int delay_ms = GENERATE(0, 300);
  FolderStore store;
  RunRanks("aaa", [&](Rank& self) {
    self.Meet();
    if (self.rank == 2) SleepMs(delay_ms);
    EXPECT_ERROR(
        store.Create({.rank = std::min(self.rank, 1), .world_size = 3, .timeout_seconds = 60}),
        FUSECOMM_MISMATCH, "two processes claim to be rank 1");
  });
}

TEST_CASE("a second process with one rank is refused while the first is missing from the roster") {
  enum Step { kRosterRead, kFirstIsIn, kRosterOverwritten, kSecondIsOut };
  FolderStore store;
  RunRanks("aaa", [&](Rank& self) {
    store.before_set = [&](std::string_view key) {
      if (self.rank == 0 && key.starts_with("fusecomm/1/host/")) {
        self.Signal();
        self.AwaitSignals(kFirstIsIn + 1);
      } else if (self.rank == 0 && key == "fusecomm/attempts/0") {
        self.Signal();
      } else if (self.rank == 1 && key == "fusecomm/1/0/1") {
        self.Signal();
        self.AwaitSignals(kSecondIsOut + 1);
      }
    };
    if (self.rank > 0) self.AwaitSignals((self.rank == 1 ? kRosterRead : kRosterOverwritten) + 1);
    EXPECT_ERROR(
        store.Create({.rank = std::min(self.rank, 1), .world_size = 3, .timeout_seconds = 20}),
        FUSECOMM_MISMATCH, "two processes claim to be rank 1");
    self.Signal();
  });
}

}  // namespace
}  // namespace fusecomm::test
