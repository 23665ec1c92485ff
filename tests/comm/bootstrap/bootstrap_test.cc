// How ranks find each other.
#include <map>

#include "comm/bootstrap/hello.h"
#include "comm/bootstrap/rendezvous_address.h"
#include "comm/core/wire.h"
#include "comm/membership/secret.h"
#include "tests/support/ranks.h"

namespace fusecomm::test {
namespace {

using Variables = std::map<std::string, std::string>;

absl::StatusOr<std::optional<RankInfo>> SeatWith(const Variables& variables) {
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
  absl::StatusOr<std::optional<RankInfo>> rank_info = RankInfoFromEnvironment();
  for (const auto& [name, value] : variables) unsetenv(name.c_str());
  return rank_info;
}

RendezvousAddress VenueWith(const Variables& variables, int rank, int size) {
  const RankInfo rank_info = SeatWith(variables).value().value_or(RankInfo());
  CHECK(rank_info.rank == rank);
  CHECK(rank_info.size == size);
  return RendezvousAddress::Of(rank_info).value();
}

TEST_CASE("each launcher's variables give the rank and the size") {
  CHECK(!SeatWith({})->has_value());
  CHECK(!SeatWith({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "4"}})->has_value());  // A batch script.
  const Variables slurm = {
      {"SLURM_PROCID", "3"}, {"SLURM_STEP_NUM_TASKS", "4"}, {"SLURM_STEP_TASKS_PER_NODE", "4"}};
  CHECK(VenueWith(slurm, 3, 4).is_local_socket());
  CHECK(VenueWith({{"PMI_RANK", "1"}, {"PMI_SIZE", "2"}, {"MPI_LOCALNRANKS", "2"}}, 1, 2)
            .is_local_socket());
  Variables pmi2 = {{"PMI_RANK", "3"}, {"PMI_SIZE", "4"}};
  pmi2.insert(slurm.begin(), slurm.end());
  CHECK(VenueWith(pmi2, 3, 4).is_local_socket());
  Variables torchrun = {{"RANK", "5"},
                        {"WORLD_SIZE", "8"},
                        {"LOCAL_WORLD_SIZE", "4"},
                        {"MASTER_ADDR", "127.0.0.2"},
                        {"MASTER_PORT", "29500"}};
  torchrun.insert(slurm.begin(), slurm.end());
  CHECK(VenueWith(torchrun, 5, 8).text() == "127.0.0.2:29501");
  const Variables local = {{"OMPI_COMM_WORLD_RANK", "1"},
                           {"OMPI_COMM_WORLD_SIZE", "2"},
                           {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"},
                           {"FUSECOMM_RENDEZVOUS", "node7:1234"}};
  CHECK(VenueWith(local, 1, 2).text() == "127.0.0.1:1234");
}

TEST_CASE("bad variables are named") {
  const auto [name, value, words] = GENERATE(table<const char*, const char*, const char*>({
      {"FUSECOMM_RANK", "two", "FUSECOMM_RANK is 'two'"},
      {"FUSECOMM_RANK", "2", "from 0 to 1"},
      {"FUSECOMM_WORLD_SIZE", "", "FUSECOMM_WORLD_SIZE is not set"},
      {"FUSECOMM_RENDEZVOUS", "", "set FUSECOMM_RENDEZVOUS"},
      {"FUSECOMM_RENDEZVOUS", "localhost", "host:port"},
      {"FUSECOMM_BACKEND", "mpi", "auto, shm, ucx, tcp"},
      {"FUSECOMM_ENCRYPT", "maybe", "off, on"},
      {"FUSECOMM_PORT_RANGE", "9-8", "FUSECOMM_PORT_RANGE is '9-8'"},
      {"FUSECOMM_TIMEOUT", "-1", "FUSECOMM_TIMEOUT is '-1'"},
  }));
  RunRanks({"aa", {{name, value}}}, [words = words](Rank&) {
    fusecomm_comm* comm = nullptr;
    EXPECT_ERROR(fusecomm_comm_create(nullptr, &comm), FUSECOMM_INVALID_ARGUMENT, words);
  });
}

fusecomm_status TryToCreate(fusecomm_comm_options options = {}) {
  options.struct_size = sizeof(options);
  fusecomm_comm* comm = nullptr;
  const fusecomm_status status = fusecomm_comm_create(&options, &comm);
  if (status == FUSECOMM_OK) ExpectWorking(cpp::Comm(comm).get());
  return status;
}

RendezvousAddress OwnRendezvous() {
  return RendezvousAddress::Of(RankInfoFromEnvironment().value().value_or(RankInfo())).value();
}

Descriptor ConnectToHub() {
  for (const SocketAddress hub = OwnRendezvous().Resolve().value()[0];; SleepMs(1)) {
    if (absl::StatusOr<Descriptor> socket = Connect(hub, Time::max()); socket.ok())
      return *std::move(socket);
  }
}

TEST_CASE("torchrun's nodes meet though they have counted different restarts") {
  RunRanks("ab", [](Rank& self) {
    setenv("RANK", getenv("FUSECOMM_RANK"), 1);
    setenv("WORLD_SIZE", "2", 1);
    setenv("TORCHELASTIC_RESTART_COUNT", getenv("FUSECOMM_RANK"), 1);
    for (const char* name : {"FUSECOMM_RANK", "FUSECOMM_WORLD_SIZE"}) unsetenv(name);
    EXPECT(fusecomm_comm_size(self.comm()) == 2);
  });
}

TEST_CASE("a rank that never joins is named") {
  const int absent = GENERATE(0, 2);
  RunRanks("aaa", [absent](Rank& self) {
    if (self.rank == absent) return;
    EXPECT_ERROR(TryToCreate({.timeout_seconds = absent == 2 && self.rank == 0 ? 50 : 0.5}),
                 FUSECOMM_TIMEOUT, "rank " + std::to_string(absent) + " has not arrived");
  });
}

TEST_CASE("a rank that dies while the others wait for a late one is named") {
  World world("aaaa");
  world.may_die = 2;
  RunRanks(world, [](Rank& self) {
    if (self.rank == 3) return;
    if (self.rank == 2) ualarm(300'000, 0);
    EXPECT_ERROR(TryToCreate(), FUSECOMM_PEER_LOST, "rank 2 is gone");
  });
}

TEST_CASE("disagreements at start-up fail every rank") {
  RunRanks("aaa", [](Rank& self) {
    EXPECT_ERROR(TryToCreate({.rank = self.rank, .world_size = self.rank == 2 ? 4 : 3}),
                 FUSECOMM_MISMATCH, "rank 2 has 4", "rank 0 has 3");
  });
  RunRanks("aaa", [](Rank& self) {
    EXPECT_ERROR(TryToCreate({.rank = std::min(self.rank, 1), .world_size = 3}), FUSECOMM_MISMATCH,
                 "two processes claim to be rank 1");
  });
  RunRanks("aaa", [](Rank& self) {
    EXPECT_ERROR(TryToCreate({.backend = self.rank == 2 ? FUSECOMM_BACKEND_UCX : 0}),
                 FUSECOMM_MISMATCH, "rank 2 has ucx");
  });
  RunRanks("ab", [](Rank&) {
    EXPECT_ERROR(TryToCreate({.backend = FUSECOMM_BACKEND_SHM}), FUSECOMM_INVALID_ARGUMENT,
                 "rank 1 cannot share memory");
  });
}

TEST_CASE("another protocol version is named") {
  RunRanks("aa", [](Rank& self) {
    if (self.rank == 0)
      return EXPECT_ERROR(TryToCreate(), FUSECOMM_MISMATCH, "protocol version: rank 1 has 99");
    Deadline deadline(std::chrono::minutes(1));
    FramedSocket hub = ProveSecret(ConnectToHub(), {}, SecretOfUser().value(), deadline).value();
    EXPECT(hub.Send(Hello{99, 1, 2}.Encode(), deadline).ok());
    while (hub.Receive(4096, deadline).ok()) {
    }
  });
}

TEST_CASE("garbage, oversized frames and idle connections do not disturb the rendezvous") {
  RunRanks("aa", [](Rank& self) {
    std::vector<Descriptor> strangers;
    for (int i = 0; i < 100 && self.rank == 1; ++i) {
      const Descriptor& stranger = strangers.emplace_back(ConnectToHub());
      const std::array<std::string, 4> noises = {
          "", "GET / HTTP/1.1\r\n\r\n", std::string(8, '\xff'), WireWriter().Text("hello").bytes()};
      const std::string& noise = noises[i % noises.size()];
      EXPECT(write(stranger.get(), noise.data(), noise.size()) >= 0);
    }
    EXPECT_OK(TryToCreate());
  });
}

TEST_CASE("only ranks that hold the secret are admitted") {
  RunRanks({"aa", {{"FUSECOMM_SECRET", "open sesame"}}}, [](Rank& self) {
    if (self.rank == 1) {
      for (const char* guess : {"", "open barley"})
        EXPECT_ERROR(TryToCreate({.secret = guess}), FUSECOMM_MISMATCH, "FUSECOMM_SECRET");
    }
    EXPECT_OK(TryToCreate());
  });
}

TEST_CASE("a rank of the scheduler's other job is refused, with or without a secret") {
  const char* const variable = GENERATE("SLURM_JOB_ID", "PBS_JOBID", "PMIX_NAMESPACE",
                                        "TORCHELASTIC_RUN_ID", "FUSECOMM_JOB_ID");
  const std::string secret = GENERATE(std::string(), std::string(64, '7'));
  RunRanks({"aa", {{variable, "41"}, {"FUSECOMM_SECRET", secret}}}, [variable](Rank& self) {
    if (self.rank == 1) {
      setenv(variable, "42", 1);
      EXPECT_ERROR(TryToCreate(), FUSECOMM_MISMATCH, "another job", variable, "41", "42");
      unsetenv(variable);  // As for a rank that was started through ssh.
    }
    EXPECT_OK(TryToCreate());
  });
}

TEST_CASE("a busy port is a clear error") {
  RunRanks("aa", [](Rank& self) {
    if (self.rank == 1) return;
    const absl::StatusOr<Descriptor> squatter = OwnRendezvous().Listen();
    EXPECT_ERROR(TryToCreate(), FUSECOMM_SYSTEM_ERROR,
                 "cannot listen on 127.0.0.1:", "FUSECOMM_RENDEZVOUS");
  });
}

TEST_CASE("only the back end ucx needs UCX") {
  const World no_ucx("aab", {{"FUSECOMM_UCX_LIBRARY", "/nonexistent/libucp.so"}});
  RunRanks(no_ucx, [](Rank&) { EXPECT_OK(TryToCreate()); });
  RunRanks(no_ucx.With("FUSECOMM_BACKEND", "ucx"), [](Rank&) {
    EXPECT_ERROR(TryToCreate(), FUSECOMM_UNSUPPORTED, "UCX", "install", "/nonexistent");
  });
}

TEST_CASE("ranks must agree on encryption") {
  RunRanks("ab", [](Rank& self) {
    if (self.rank == 1) setenv("FUSECOMM_ENCRYPT", "off", 1);
    EXPECT_ERROR(TryToCreate(), FUSECOMM_MISMATCH, "FUSECOMM_ENCRYPT: rank 1 has off");
  });
}

TEST_CASE("a job on one host needs no home folder, and one that leaves it says that it does") {
  const World homeless = World("aa").With("HOME", "/proc/nobody");
  RunRanks(homeless, [](Rank&) { EXPECT_OK(TryToCreate()); });
  RunRanks(homeless.With("FUSECOMM_RENDEZVOUS", "198.51.100.1:29400"), [](Rank&) {
    EXPECT_ERROR(TryToCreate(), FUSECOMM_SYSTEM_ERROR, "/proc/nobody/.fusecomm", "FUSECOMM_SECRET");
  });
}

}  // namespace
}  // namespace fusecomm::test
