// Agreeing through deaths, growing, and moving a sync.
#include <unistd.h>

#include <csignal>
#include <random>

#include "comm/bootstrap/hello.h"
#include "comm/bootstrap/rendezvous_address.h"
#include "comm/core/numbers.h"
#include "comm/core/wire.h"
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

TEST_CASE("nobody listens without a secret") {
  RunRanks(World("a").With("FUSECOMM_SECRET", ""), [](Rank& /*self*/) {
    fusecomm_listener* listener = nullptr;
    EXPECT_ERROR(fusecomm_listener_create(nullptr, &listener), FUSECOMM_INVALID_ARGUMENT,
                 "FUSECOMM_SECRET");
  });
}

}  // namespace
}  // namespace fusecomm::test
