// Agreeing through deaths, growing, and moving a sync.
#include <unistd.h>

#include <csignal>
#include <random>

#include "comm/bootstrap/hello.h"
#include "comm/bootstrap/rendezvous_address.h"
#include "comm/core/numbers.h"
#include "comm/core/wire.h"
#include "comm/membership/numbering.h"
#include "tests/support/gpus.h"
#include "tests/support/values.h"

namespace fusecomm::test {
namespace {

constexpr fusecomm_join_options kTerms{
    .struct_size = sizeof(kTerms), .secret = "ours", .plan = "gpt"};

// All but the last rank, which is to join.
cpp::Comm CreateWithoutLast(const Rank& self) {
  const fusecomm_comm_options options{
      .struct_size = sizeof(options), .rank = self.rank, .world_size = self.size - 1};
  return cpp::Create(fusecomm_comm_create, &options);
}

void Replace(cpp::Comm& comm, fusecomm_comm* next) {
  if (next != nullptr) comm.reset(next);
}

void GrowTo(int size, cpp::Comm& comm, fusecomm_listener* listener) {
  while (fusecomm_comm_size(comm.get()) < size) {
    Replace(comm, cpp::Get(fusecomm_comm_grow, comm.get(), listener, 0));
    SleepMs(1);
  }
}

TEST_CASE("a group across hosts shrinks") {
  World world("abab");
  world.may_die = 3;
  RunRanks(world, [](Rank& self) {
    const cpp::Comm group = cpp::Create(fusecomm_comm_split, self.comm(), 0, -self.rank, nullptr);
    self.Meet();
    if (self.rank == 3) raise(SIGKILL);
    const cpp::Comm shrunk = cpp::Create(fusecomm_comm_shrink, group.get(), 0, nullptr);
    EXPECT(fusecomm_comm_rank(shrunk.get()) == 2 - self.rank);
    ExpectWorking(shrunk.get());
  });
}

TEST_CASE("survivors count the same steps, at whatever moment a rank dies") {
  const int seed = GENERATE(range(0, 6));
  World world = GENERATE(from_range(EveryBackend(4)));
  world.may_die = seed % 4;
  RunRanks(world, [seed](Rank& self) {
    cpp::Comm comm = cpp::Create(fusecomm_comm_create, nullptr);
    ExpectWorking(comm.get());
    if (self.rank == self.world.may_die) {
      std::signal(SIGALRM, [](int) { raise(SIGKILL); });
      ualarm(1 + std::mt19937(seed)() % 20'000, 0);
    }
    int64_t counted = 0;
    for (int64_t step = 0; fusecomm_comm_size(comm.get()) == 4; ++step) {
      const bool is_vetoed = step % 5 == 4;
      int yes = is_vetoed && self.rank == step % 4 ? 0 : 1;
      Replace(comm, cpp::Get(fusecomm_comm_agree, comm.get(), &yes, 0));
      if (yes != 0 || fusecomm_comm_size(comm.get()) != 3) EXPECT(yes == (is_vetoed ? 0 : 1));
      counted += yes;
    }
    std::array bounds = {counted, -counted};
    EXPECT_OK(fusecomm_all_reduce(comm.get(), bounds.data(), bounds.data(), 2, FUSECOMM_INT64,
                                  FUSECOMM_MAX, nullptr, nullptr));
    EXPECT(bounds[0] == -bounds[1]);
  });
}

TEST_CASE("a joiner is admitted after those that are refused, and a sync moves to take it in") {
  RunRanks(GENERATE(from_range(EveryPlace(3))), [](Rank& self) {
    const fusecomm_tensor tensor{.count = 1000};
    const fusecomm_sync_options options{.struct_size = sizeof(options),
                                        .memory = self.world.memory};
    cpp::Comm comm;
    cpp::Sync sync;
    setenv("SLURM_JOB_ID", "41", 1);
    if (self.rank < 2) {
      comm = CreateWithoutLast(self);
      const cpp::Sync first = cpp::Create(fusecomm_sync_create, comm.get(), &tensor, 1, &options);
      fusecomm_listener* const listener = cpp::Get(fusecomm_listener_create, &kTerms);
      self.Signal();
      GrowTo(3, comm, listener);
      fusecomm_listener_destroy(listener);
      sync = cpp::Create(fusecomm_sync_move, first.get(), comm.get());
    } else {
      self.AwaitSignals(2);
      fusecomm_comm* refused = nullptr;
      for (const auto& [secret, plan, reason] : {std::array{"theirs", "gpt", "FUSECOMM_SECRET"},
                                                 std::array{"ours", "bert", "another model"}}) {
        const fusecomm_join_options wrong{
            .struct_size = sizeof(wrong), .secret = secret, .plan = plan};
        EXPECT_ERROR(fusecomm_comm_join(&wrong, nullptr, &refused), FUSECOMM_MISMATCH, reason);
      }
      setenv("SLURM_JOB_ID", "42", 1);
      EXPECT_ERROR(fusecomm_comm_join(&kTerms, nullptr, &refused), FUSECOMM_MISMATCH, "another job",
                   "FUSECOMM_JOB_ID");
      setenv("FUSECOMM_JOB_ID", "a replacement", 1);
      comm = cpp::Create(fusecomm_comm_join, &kTerms, nullptr);
      sync = cpp::Create(fusecomm_sync_create, comm.get(), &tensor, 1, &options);
    }
    EXPECT(fusecomm_comm_rank(comm.get()) == self.rank);
    if (self.world.memory == FUSECOMM_DEVICE) tools::OpenGpu(comm.get());
    void* const view = cpp::Get(fusecomm_sync_view, sync.get(), 0);
    Put(self, view, Floats(tensor.count, static_cast<float>(3 * self.rank)));
    EXPECT_OK(fusecomm_sync_mark_ready(sync.get(), 0));
    EXPECT_OK(fusecomm_sync_finish(sync.get()));
    EXPECT(Fetch(self, view, tensor.count) == Floats(tensor.count, 3));
  });
}

TEST_CASE("a joiner of another version, or one that leaves halfway, harms nobody") {
  RunRanks(GENERATE(from_range(EveryBackend(3))), [](Rank& self) {
    if (self.rank < 2) {
      cpp::Comm comm = CreateWithoutLast(self);
      fusecomm_listener* const listener = cpp::Get(fusecomm_listener_create, &kTerms);
      self.Signal();
      GrowTo(3, comm, listener);
      fusecomm_listener_destroy(listener);
      return ExpectWorking(comm.get());
    }
    self.AwaitSignals(2);
    const HostPort where = ParseHostPort(getenv("FUSECOMM_RENDEZVOUS")).value();
    for (const uint64_t version : {kProtocolVersion + 1, kProtocolVersion}) {
      Deadline deadline(std::chrono::minutes(1));
      const SocketAddress job = ResolveAddress(where.host, where.port).value()[0];
      FramedSocket socket =
          ProveSecret(Connect(job, Time::max()).value(), job, kTerms.secret, deadline).value();
      const Hello hello{.version = version, .job_hash = MixHash(0, std::string_view(kTerms.plan))};
      EXPECT(socket.Send(hello.Encode(), deadline).ok());
      EXPECT(WireReader(socket.Receive(4096, deadline).value()).Status().ok() ==
             (version == kProtocolVersion));
    }
    ExpectWorking(cpp::Create(fusecomm_comm_join, &kTerms, nullptr).get());
  });
}

TEST_CASE("a joiner takes the number that it asks for, the lowest vacant one, or the last") {
  Numbering numbering = Numbering::Fresh(6).Keeping(std::array{1, 4});
  CHECK(numbering.Admit(3) == 1);
  CHECK(numbering.Admit(3) == 0);
  CHECK(numbering.Admit(std::nullopt) == 4);
  CHECK(numbering.Admit(99) == 2);
  CHECK(Numbering::Decode(numbering.Encode()).originals == std::vector{0, 1, 2, 3, 4, 6});
}

TEST_CASE("a rank that waits in a group of a group comes to shrink with the others") {
  RunRanks(GENERATE(from_range(EveryBackend(3))), [](Rank& self) {
    const cpp::Comm all = cpp::Create(fusecomm_comm_split, self.comm(), 0, 0, nullptr);
    const cpp::Comm pair = cpp::Create(fusecomm_comm_split, all.get(), self.rank / 2, 0, nullptr);
    self.Meet();
    if (self.rank == 0)
      EXPECT_ERROR(fusecomm_barrier(pair.get(), nullptr, nullptr), FUSECOMM_ABORTED, "enough");
    EXPECT_OK(fusecomm_comm_abort_with_groups(self.comm(), "enough"));
    const cpp::Comm shrunk = cpp::Create(fusecomm_comm_shrink, self.comm(), 0, nullptr);
    EXPECT(fusecomm_comm_size(shrunk.get()) == 3);
    EXPECT_ERROR(fusecomm_barrier(all.get(), nullptr, nullptr), FUSECOMM_ABORTED, "enough");
  });
}

TEST_CASE("a sync moves to another sharding with its parameters") {
  RunRanks(GENERATE(from_range(EveryPlace(4))), [](Rank& self) {
    const fusecomm_tensor tensor{.count = 1000};
    auto options = cpp::Sized<fusecomm_sync_options>();
    options.memory = self.world.memory;
    options.sharding = 2;
    if (self.world.memory == FUSECOMM_DEVICE) tools::OpenGpu(self.comm());
    const cpp::Sync first = cpp::Create(fusecomm_sync_create, self.comm(), &tensor, 1, &options);
    Put(self, cpp::Get(fusecomm_sync_parameter_view, first.get(), 0), Floats(tensor.count, 7));
    const cpp::Comm three =
        cpp::Create(fusecomm_comm_split, self.comm(), self.rank < 3 ? 0 : -1, 0, nullptr);
    if (three == nullptr) return;
    const cpp::Sync whole = cpp::Create(fusecomm_sync_move, first.get(), three.get());
    EXPECT(cpp::Get(fusecomm_sync_shard, whole.get(), 0).count == 1000U);
    fusecomm_sync* refused = nullptr;
    EXPECT_ERROR(fusecomm_sync_reshard(first.get(), three.get(), 2, &refused),
                 FUSECOMM_INVALID_ARGUMENT, "does not divide");
    const cpp::Sync moved = cpp::Create(fusecomm_sync_reshard, first.get(), three.get(), 3);
    auto shard = cpp::Sized<fusecomm_shard>();
    EXPECT_OK(fusecomm_sync_shard(moved.get(), 0, &shard));
    EXPECT(Fetch(self, shard.parameter, shard.count) == Floats(shard.count, 7));
    auto count = static_cast<int64_t>(shard.count);
    EXPECT_OK(fusecomm_all_reduce(three.get(), &count, &count, 1, FUSECOMM_INT64, FUSECOMM_SUM,
                                  nullptr, nullptr));
    EXPECT(count == 1000);
  });
}

TEST_CASE("a spare waits for its rank, and cannot start a job of its own") {
  RunRanks(World("a"), [](Rank& /*self*/) {
    std::array<int, 2> ends{};
    EXPECT(pipe(ends.data()) == 0);
    setenv("FUSECOMM_SPARE", absl::StrCat("/dev/fd/", ends[0]).c_str(), 1);
    fusecomm_comm* refused = nullptr;
    EXPECT_ERROR(fusecomm_comm_create(nullptr, &refused), FUSECOMM_INVALID_ARGUMENT, "a spare");
    dprintf(ends[1], "FUSECOMM_RANK=5\nFUSECOMM_JOIN=a:1,b:1\n");
    close(ends[1]);
    EXPECT_OK(fusecomm_await_rank());
    EXPECT(absl::StrCat(getenv("FUSECOMM_RANK"), getenv("FUSECOMM_JOIN")) == "5a:1,b:1");
  });
}

TEST_CASE("nobody listens without a secret") {
  RunRanks(World("a").With("FUSECOMM_SECRET", ""), [](Rank& /*self*/) {
    fusecomm_listener* listener = nullptr;
    EXPECT_ERROR(fusecomm_listener_create(nullptr, &listener), FUSECOMM_INVALID_ARGUMENT,
                 "FUSECOMM_SECRET");
  });
}

}  // namespace
}  // namespace fusecomm::test
