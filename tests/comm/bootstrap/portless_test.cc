// Start-up through a host framework's all-gather, and by a unique id.
#include <sys/mman.h>

#include <thread>

#include "capi/boundary.h"
#include "tests/support/ranks.h"

namespace fusecomm::test {
namespace {

// Memory that forked ranks share.
template <typename T>
std::shared_ptr<T> Shared() {
  void* const memory =
      mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  return {new (memory) T, [](T* shared) { munmap(shared, sizeof(T)); }};
}

// A host's all-gather, which keeps all that has passed through it.
struct Channel {
  std::atomic<int> arrivals = 0;
  std::array<char, 4 << 20> log;
};

struct HostRank {
  fusecomm_status Create(cpp::Comm& comm, fusecomm_comm_options options = {}) {
    const fusecomm_bootstrap bootstrap{sizeof(bootstrap), this, AllGather};
    options.struct_size = sizeof(options);
    options.bootstrap = &bootstrap;
    if (options.world_size == 0) options.rank = rank;
    options.world_size = size;
    fusecomm_comm* created = nullptr;
    const fusecomm_status status = fusecomm_comm_create(&options, &created);
    comm.reset(created);
    return status;
  }

  static int AllGather(void* context, const void* in, void* out, size_t bytes) {
    HostRank& self = *static_cast<HostRank*>(context);
    if (self.used + self.size * bytes > self.channel.log.size()) return 7;
    char* const row = &self.channel.log[self.used];
    std::memcpy(row + self.rank * bytes, in, bytes);
    ++self.channel.arrivals;
    for (++self.rounds; self.channel.arrivals < self.rounds * self.size;) SleepMs(1);
    std::memcpy(out, row, self.size * bytes);
    self.used += self.size * bytes;
    return 0;
  }

  Channel& channel;
  int rank;
  int size;
  int rounds = 0;
  size_t used = 0;
};

fusecomm_status CreateById(const fusecomm_unique_id& id, int rank, int size, cpp::Comm& comm,
                           double timeout_seconds = 0) {
  const fusecomm_comm_options options{.struct_size = sizeof(options),
                                      .rank = rank,
                                      .world_size = size,
                                      .timeout_seconds = timeout_seconds,
                                      .unique_id = &id};
  fusecomm_comm* created = nullptr;
  const fusecomm_status status = fusecomm_comm_create(&options, &created);
  comm.reset(created);
  return status;
}

World WithoutRendezvous(const std::string& hosts) {
  return {hosts, {{"FUSECOMM_RENDEZVOUS", ""}, {"HOME", "/nonexistent"}}};
}

TEST_CASE("a host's all-gather starts a job, and never carries its key") {
  const auto channel = Shared<Channel>();
  // With 35 ranks, the key reaches some at second hand.
  const std::string hosts = GENERATE("a", "aa", "aab", "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaabb");
  RunRanks(WithoutRendezvous(hosts), [&](Rank& self) {
    HostRank host{*channel, self.rank, self.size};
    cpp::Comm comm;
    EXPECT_OK(host.Create(comm));
    ExpectWorking(comm.get());
    const std::string& key = comm->comm->backends().admission().job_key.bytes();
    EXPECT(std::string_view(channel->log.data(), host.used).find(key) == std::string_view::npos);
  });
}

TEST_CASE("no rank is left waiting in the host's all-gather") {
  const auto channel = Shared<Channel>();
  RunRanks(WithoutRendezvous("aaa"), [&](Rank& self) {
    HostRank host{*channel, self.rank, self.size};
    cpp::Comm comm;
    EXPECT_ERROR(host.Create(comm, {.backend = self.rank == 2 ? 99 : 0}), FUSECOMM_INVALID_ARGUMENT,
                 self.rank == 2 ? "backend 99" : "rank 2: backend 99");
    EXPECT_ERROR(host.Create(comm, {.secret = self.rank == 1 ? "another" : nullptr}),
                 FUSECOMM_MISMATCH, "different keys");
    EXPECT_ERROR(host.Create(comm, {.rank = std::min(self.rank, 1), .world_size = 3}),
                 FUSECOMM_MISMATCH, "rank 2 of the host's all-gather claims to be rank 1");
    EXPECT_ERROR(host.Create(comm, {.urgent_lane = self.rank / 2}), FUSECOMM_MISMATCH,
                 "the urgent lane: rank 2 has on");
    EXPECT_OK(host.Create(comm, {.urgent_lane = 1}));
    ExpectWorking(comm.get());
    host.used = channel->log.size();
    EXPECT_ERROR(host.Create(comm), FUSECOMM_SYSTEM_ERROR, "all-gather returned 7");
  });
}

TEST_CASE("a unique id from any process starts one job") {
  const auto id = Shared<fusecomm_unique_id>();
  const int maker = GENERATE(0, 2, 3);  // The last is no rank.
  const char* const secret = GENERATE("", "a typed one");
  RunRanks(WithoutRendezvous("aaba").With("FUSECOMM_SECRET", secret), [&](Rank& self) {
    if (self.rank == maker) EXPECT_OK(fusecomm_get_unique_id(id.get()));
    self.Meet();
    EXPECT(std::string_view(id->bytes, sizeof(id->bytes)).find("typed") == std::string_view::npos);
    if (self.rank < 3) {
      cpp::Comm comm;
      EXPECT_OK(CreateById(*id, self.rank, 3, comm));
      ExpectWorking(comm.get());
    }
    self.Meet();
  });
}

TEST_CASE("the maker of a unique id may exit as soon as it has its communicator") {
  const auto id = Shared<fusecomm_unique_id>();
  RunRanks(WithoutRendezvous("aaaaaa"), [&](Rank& self) {
    if (self.rank == 0) EXPECT_OK(fusecomm_get_unique_id(id.get()));
    self.Meet();
    cpp::Comm comm;
    EXPECT_OK(CreateById(*id, self.rank, self.size, comm));
    if (self.rank == 0) _exit(0);
  });
}

TEST_CASE("a unique id that is used up or damaged is refused, and an absent rank is named") {
  const auto id = Shared<fusecomm_unique_id>();
  RunRanks(WithoutRendezvous("aa"), [&](Rank& self) {
    cpp::Comm comm;
    if (self.rank == 1) EXPECT_OK(fusecomm_get_unique_id(id.get()));
    self.Meet();
    EXPECT_ERROR(CreateById(*id, 2 * self.rank, 3, comm, 1), FUSECOMM_TIMEOUT,
                 "rank 1 has not arrived");
    SleepMs(300);
    EXPECT_ERROR(CreateById(*id, self.rank, 2, comm, 1), FUSECOMM_PEER_LOST, "has been used");
    fusecomm_unique_id cut_short{};
    std::memcpy(cut_short.bytes, id->bytes, 128);  // As many as NCCL's has.
    EXPECT_ERROR(CreateById(cut_short, self.rank, 2, comm), FUSECOMM_INVALID_ARGUMENT, "512 bytes");
    self.Meet();
  });
}

TEST_CASE("ranks that are threads each have an engine, however they start") {
  const bool by_id = GENERATE(false, true);
  RunRanks(WithoutRendezvous("a"), [by_id](Rank& /*self*/) {
    const auto channel = std::make_unique<Channel>();
    fusecomm_unique_id id;
    if (by_id) EXPECT_OK(fusecomm_get_unique_id(&id));
    std::array<cpp::Comm, 2> comms;
    const auto run = [&](int rank) {
      HostRank host{*channel, rank, 2};
      EXPECT_OK(by_id ? CreateById(id, rank, 2, comms[rank]) : host.Create(comms[rank]));
      ExpectWorking(comms[rank].get());
    };
    std::thread other(run, 1);
    run(0);
    other.join();
    EXPECT(comms[0]->comm->runtime().get() != comms[1]->comm->runtime().get());
  });
}

}  // namespace
}  // namespace fusecomm::test
