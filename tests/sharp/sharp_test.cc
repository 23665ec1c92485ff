#include <unistd.h>

#include <set>

#include "comm/core/numbers.h"
#include "tests/support/gpus.h"
#include "tests/support/trial.h"

namespace fusecomm::test {
namespace {

World WithFabric(const char* hosts, const char* fabric) {
  World world = OnDoubles(hosts).With("DOUBLES_FABRIC", fabric).With("NCCL_NET_PLUGIN", kDoubles);
  world.memory = FUSECOMM_HOST;  // The tests open the GPU themselves.
  return world;
}

fusecomm_status Open(fusecomm_sharp sharp, cpp::Comm& comm, int reproducible = 0) {
  const fusecomm_comm_options options{
      .struct_size = sizeof(options), .sharp = sharp, .reproducible = reproducible};
  fusecomm_comm* created = nullptr;
  const fusecomm_status status = fusecomm_comm_create(&options, &created);
  comm.reset(created);
  return status;
}

fusecomm_sharp_status StatusOf(fusecomm_comm* comm) {
  return cpp::Get(fusecomm_comm_get_sharp, comm);
}

void Reduce(fusecomm_comm* comm, size_t count, Op op) {
  Trial::Run(Subject(comm, FUSECOMM_DEVICE, false), {.op = op, .count = count});
}

void ExpectFallback(const char* reason, fusecomm_evidence active = FUSECOMM_NO) {
  cpp::Comm comm;
  EXPECT_ERROR(Open(FUSECOMM_SHARP_REQUIRE, comm), FUSECOMM_UNSUPPORTED, reason);
  EXPECT_OK(Open(FUSECOMM_SHARP_AUTO, comm));
  Reduce(comm.get(), 10'000, Op::kSum);
  const fusecomm_sharp_status status = StatusOf(comm.get());
  EXPECT(status.requested == FUSECOMM_SHARP_AUTO);
  EXPECT(status.active == active);
  EXPECT(status.in_switch == 0);
  EXPECT(status.largest_bytes == 0);
  EXPECT(std::string(status.reason).find(reason) != std::string::npos);
}

void* StartForeignCommunicator() {
  std::array<char, 128> id{};
  void* foreign = nullptr;
  CallDriver("ncclGetUniqueId", &id);
  CallDriver("ncclCommInitRankConfig", &foreign, 1, id, 0, nullptr);
  return foreign;
}

std::set<std::string> Environment() {
  std::set<std::string> all;
  for (char** variable = environ; *variable != nullptr; ++variable) all.insert(*variable);
  return all;
}

TEST_CASE(
    "SHARP is active on NCCL's evidence, for that group alone, and later fallbacks are counted") {
  RunRanks(
      WithFabric("ab", "sharp").With("DOUBLES_NCCL_VERSION", GENERATE("22707", "22809")),
      [](Rank&) {
        const std::set<std::string> before = Environment();
        cpp::Comm comm;
        EXPECT_OK(Open(FUSECOMM_SHARP_REQUIRE, comm));
        EXPECT(Environment() == before);
        Reduce(comm.get(), 10'000, Op::kAvg);
        EXPECT(StatusOf(comm.get()).active == FUSECOMM_YES);
        EXPECT(StatusOf(comm.get()).in_switch == 1);
        EXPECT(StatusOf(comm.get()).fallbacks == 0);
        Reduce(comm.get(), 10'000, Op::kProd);
        EXPECT(StatusOf(comm.get()).fallbacks == 1);
        EXPECT(std::string(StatusOf(comm.get()).reason).ends_with("that the switch cannot do"));

        const cpp::Comm other = cpp::Create(fusecomm_comm_split, comm.get(), 0, 0, nullptr);
        Reduce(other.get(), 10'000, Op::kSum);
        EXPECT(StatusOf(other.get()).requested == FUSECOMM_SHARP_OFF);
        EXPECT(StatusOf(other.get()).in_switch == 0);
      });
}

struct Fallback {
  World world;
  const char* reason;
  fusecomm_evidence active = FUSECOMM_NO;
};

TEST_CASE("auto falls back and require fails, on every rank and with the reason") {
  const std::vector<Fallback> fallbacks = {
      {WithFabric("ab", "refusing"), "the switch has refused the group"},
      {WithFabric("ab", "sharp").With("DOUBLES_TOPOLOGY", "slow"),
       "no refusal, but NCCL prefers RING"},
      {WithFabric("ab", "sharp").With("NCCL_NET_PLUGIN", ""), "no plugin"},
      {WithFabric("aa", "sharp"), "too few nodes"},
      {WithFabric("ab", "sharp").With("NCCL_COLLNET_ENABLE", "0"),
       "NCCL_COLLNET_ENABLE=0 overrides"},
      {WithFabric("ab", "sharp").With("NCCL_NET", "Socket"), "NCCL_NET=Socket overrides"},
      {WithFabric("ab", "sharp").With("NCCL_PROTO", "^Simple"), "NCCL_PROTO=^Simple overrides"},
      {WithFabric("ab", "sharp").With("DOUBLES_NCCL_VERSION", "22600"), "before release 2.27"},
      {WithFabric("ab", "except-rank-1"), "rank 1: NCCL reports no refusal"},
      {WithFabric("ab", "stuck").With("FUSECOMM_TIMEOUT", "2"),
       "the probe has failed: it has not ended"},
      {WithFabric("ab", "no-device"), "has found no device"},
      {WithFabric("ab", "refusing").With("NCCL_NET_PLUGIN", std::string("absent,") + kDoubles),
       "has refused"},
      {WithFabric("ab", "refusing").With("NCCL_ALGO", "^CollNetChain"), "has refused"},
      {WithFabric("ab", "sharp").With("NCCL_ALGO", "CollNetDirect;allreduce:Ring,Tree"),
       "allreduce:Ring,Tree overrides"},
      {WithFabric("ab", "sharp").With("NCCL_PROFILER_PLUGIN", "theirs.so"),
       "NCCL_PROFILER_PLUGIN is set", FUSECOMM_UNKNOWN},
  };
  const Fallback& fallback = fallbacks[GENERATE_COPY(range<size_t>(0, fallbacks.size()))];
  RunRanks(fallback.world, [&](Rank&) { ExpectFallback(fallback.reason, fallback.active); });
}

TEST_CASE("the reason is that of the rank which knows") {
  const auto [variable, value, reason] = GENERATE(table<const char*, const char*, const char*>(
      {{"NCCL_COLLNET_ENABLE", "0", "rank 1: NCCL_COLLNET_ENABLE=0 overrides"},
       {"DOUBLES_FABRIC", "no-device", "rank 1: the plugin has found no device"}}));
  RunRanks(WithFabric("ab", "sharp"), [&](Rank& self) {
    if (self.rank == 1) setenv(variable, value, 1);
    ExpectFallback(reason);
  });
}

TEST_CASE("a switch that refuses one node crashes no rank, in either of NCCL's modes") {
  const World world = WithFabric("ab", "refusing-node-1").With("FUSECOMM_TIMEOUT", "2");
  RunRanks(world.With("NCCL_COMM_BLOCKING", GENERATE("0", "1")), [](Rank&) {
    ExpectFallback("the switch refuses only some nodes; it seems to have refused that of rank 1");
    SleepMs(500);
  });
}

TEST_CASE("the status has the sizes at which NCCL uses the switch, and what it prefers beyond") {
  const auto [hosts, algorithms, largest] = GENERATE(table<const char*, const char*, size_t>(
      {{"ab", "", 16 * kMiB}, {"ab", "allreduce:^nvlstree", 32 * kMiB}, {"abc", "", 32 * kMiB}}));
  const World world = WithFabric(hosts, "sharp").With("DOUBLES_TOPOLOGY", "h100x8");
  RunRanks(world.With("NCCL_ALGO", algorithms), [&](Rank&) {
    cpp::Comm comm;
    EXPECT_OK(Open(FUSECOMM_SHARP_REQUIRE, comm));
    const fusecomm_sharp_status status = StatusOf(comm.get());
    EXPECT(status.smallest_bytes == 256 * kKiB);
    EXPECT(status.largest_bytes == largest);
    EXPECT(
        std::string(status.reason) ==
        (largest == 32 * kMiB
             ? ""
             : "the switch works, but NCCL prefers NVLS_TREE for the all-reduce at 32 MiB; choose "
               "buckets of at most 16 MiB, or set NCCL_ALGO='allreduce:^nvlstree'"));
  });
}

TEST_CASE("forcing the switch fails no call that the user has not made") {
  const char* const algorithm = GENERATE("CollNetChain", "CollNetDirect");
  RunRanks(WithFabric("ab", "all-reduce-only").With("NCCL_ALGO", algorithm), [](Rank&) {
    cpp::Comm comm;
    EXPECT_OK(Open(FUSECOMM_SHARP_REQUIRE, comm));
    Reduce(comm.get(), 10'000, Op::kSum);
    EXPECT(StatusOf(comm.get()).in_switch == 1);
  });
  RunRanks(WithFabric("ab", "refusing").With("NCCL_ALGO", algorithm), [](Rank&) {
    cpp::Comm comm;
    EXPECT_OK(Open(FUSECOMM_SHARP_AUTO, comm));
    EXPECT(std::string(StatusOf(comm.get()).reason).starts_with("the switch has refused"));
    ExpectWorking(comm.get());
  });
}

TEST_CASE(
    "the plugin outlasts another library's communicator if fusecomm came first, or is missed") {
  const bool offered = GENERATE(true, false);
  RunRanks(WithFabric("ab", "sharp").With("NCCL_NET_PLUGIN", "tests/gpu/libnccl-net-soft.so"),
           [offered](Rank&) {
             if (offered) fusecomm_offer_profiler();
             CallDriver("ncclCommDestroy", StartForeignCommunicator());
             cpp::Comm comm;
             if (offered) return EXPECT_OK(Open(FUSECOMM_SHARP_REQUIRE, comm));
             EXPECT_ERROR(Open(FUSECOMM_SHARP_REQUIRE, comm), FUSECOMM_UNSUPPORTED,
                          "forgotten NCCL_NET_PLUGIN");
           });
}

TEST_CASE(
    "with the profiler offered in time, the verdict is true after another library's NCCL "
    "communicator") {
  const bool offered = GENERATE(true, false);
  RunRanks(WithFabric("ab", "sharp"), [offered](Rank&) {
    if (offered) fusecomm_offer_profiler();
    StartForeignCommunicator();
    cpp::Comm comm;
    EXPECT_OK(Open(FUSECOMM_SHARP_AUTO, comm));
    EXPECT(StatusOf(comm.get()).active == (offered ? FUSECOMM_YES : FUSECOMM_UNKNOWN));
    if (!offered)
      EXPECT_ERROR(Open(FUSECOMM_SHARP_REQUIRE, comm), FUSECOMM_UNSUPPORTED,
                   "fusecomm_offer_profiler");
  });
}

TEST_CASE("the network plugin outlasts the last communicator") {
  RunRanks(WithFabric("ab", "sharp"), [](Rank&) {
    for (int turn = 0; turn < 2; ++turn) {
      cpp::Comm comm;
      EXPECT_OK(Open(FUSECOMM_SHARP_REQUIRE, comm));
    }
  });
}

TEST_CASE("a sharding group needs the switch for its own calls, and uneven shards are fallbacks") {
  const auto [fabric, topology, reason] = GENERATE(table<const char*, const char*, const char*>(
      {{"sharp", "", ""},
       {"all-reduce-only", "", "the plugin cannot do the reduce-scatter"},
       {"sharp", "h100x1", "the switch works, but NCCL prefers RING for the reduce-scatter"}}));
  const bool does_shards = *reason == '\0';
  RunRanks(WithFabric("ab", fabric).With("DOUBLES_TOPOLOGY", topology), [&](Rank&) {
    cpp::Comm comm;
    EXPECT_OK(Open(FUSECOMM_SHARP_REQUIRE, comm));
    const fusecomm_evidence expected = does_shards ? FUSECOMM_YES : FUSECOMM_NO;
    EXPECT(StatusOf(comm.get()).reduce_scatter == expected);
    EXPECT(StatusOf(comm.get()).all_gather == expected);
    const fusecomm_grid_options options{
        .struct_size = sizeof(options), .sharding = 2, .sharp = FUSECOMM_SHARP_REQUIRE};
    fusecomm_grid* grid = nullptr;
    if (!does_shards)
      return EXPECT_ERROR(fusecomm_grid_create(comm.get(), &options, &grid), FUSECOMM_UNSUPPORTED,
                          reason);

    const fusecomm_alloc_options on_device{.struct_size = sizeof(on_device),
                                           .memory = FUSECOMM_DEVICE};
    auto* const data =
        static_cast<float*>(cpp::Get(fusecomm_alloc, comm.get(), 40'000, &on_device));
    const std::array<size_t, 2> counts = {1000, 2000};
    EXPECT_OK(fusecomm_reduce_scatterv(comm.get(), data, data + 5000, counts.data(),
                                       FUSECOMM_FLOAT32, FUSECOMM_SUM, &kOnDevice, nullptr));
    EXPECT(StatusOf(comm.get()).fallbacks == 1);
    EXPECT(std::string(StatusOf(comm.get()).reason).find("uneven") != std::string::npos);
  });
}

TEST_CASE("NVLink SHARP is reported apart") {
  RunRanks(WithFabric("aa", "nvls"), [](Rank&) {
    cpp::Comm comm;
    EXPECT_OK(Open(FUSECOMM_SHARP_AUTO, comm));
    EXPECT(StatusOf(comm.get()).nvls == FUSECOMM_YES);
    EXPECT(StatusOf(comm.get()).active == FUSECOMM_NO);
  });
}

TEST_CASE("the grid gives SHARP to its data-parallel groups alone") {
  RunRanks(WithFabric("abcd", "sharp").With("FUSECOMM_SHARP", "require"), [](Rank& self) {
    const fusecomm_grid_options options{.struct_size = sizeof(options), .pp = 2, .sharding = 2};
    const auto grid = cpp::Create(fusecomm_grid_create, self.comm(), &options);
    const auto along = [&](fusecomm_axis axis) {
      return StatusOf(fusecomm_grid_comm(grid.get(), axis));
    };
    EXPECT(along(FUSECOMM_AXIS_DP).active == FUSECOMM_YES);
    EXPECT(along(FUSECOMM_AXIS_SHARDING).active == FUSECOMM_YES);
    EXPECT(along(FUSECOMM_AXIS_PP).requested == FUSECOMM_SHARP_OFF);
    EXPECT(StatusOf(self.comm()).requested == FUSECOMM_SHARP_OFF);
  });
}

TEST_CASE("disagreeing on the mode, asking for reproducibility too, or having no GPU are errors") {
  RunRanks(World("aa").With("FUSECOMM_CUDA_LIBRARY", "absent.so"), [](Rank& self) {
    cpp::Comm comm;
    EXPECT_ERROR(Open(FUSECOMM_SHARP_REQUIRE, comm, 1), FUSECOMM_INVALID_ARGUMENT, "SHARP",
                 "reproducible");
    EXPECT_OK(Open(FUSECOMM_SHARP_AUTO, comm, 1));
    EXPECT(std::string(StatusOf(comm.get()).reason).starts_with("reproducible mode excludes"));
    EXPECT_ERROR(Open(self.rank == 0 ? FUSECOMM_SHARP_AUTO : FUSECOMM_SHARP_OFF, comm),
                 FUSECOMM_MISMATCH, "auto", "off");
    EXPECT_ERROR(Open(FUSECOMM_SHARP_REQUIRE, comm), FUSECOMM_UNSUPPORTED, "no NVIDIA driver");
    EXPECT_OK(Open(FUSECOMM_SHARP_AUTO, comm));
    ExpectWorking(comm.get());
  });
}

}  // namespace
}  // namespace fusecomm::test
