#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <numeric>
// Send and recv.
#include <list>
#include <random>

#include "comm/os/peer_memory.h"
#include "comm/os/processes.h"
#include "tests/support/ranks.h"
#include "tests/support/reference.h"

namespace fusecomm::test {
namespace {

fusecomm_request* Send(Rank& self, const Bytes& data, int peer, int64_t tag) {
  return cpp::Get(fusecomm_send, self.comm(), data.data(), data.size(), FUSECOMM_UINT8, peer, tag,
                  nullptr);
}

fusecomm_request* Recv(Rank& self, Bytes& data, int peer, int64_t tag,
                       fusecomm_receipt* receipt = nullptr) {
  return cpp::Get(fusecomm_recv, self.comm(), data.data(), data.size(), FUSECOMM_UINT8, peer, tag,
                  receipt, nullptr);
}

TEST_CASE("messages match in order for each peer and tag, whatever their sizes") {
  RunRanks(GENERATE(from_range(EveryBackend(3))), [](Rank& self) {
    constexpr int kTags = 3;
    constexpr int kMessages = 150;
    const auto message = [](int sender, int receiver, int index) {
      constexpr std::array<size_t, 7> kSizes = {0, 1, 25, 3000, 32768, 32769, 700'001};
      const uint64_t seed = (sender * uint64_t{10} + receiver) * 1000 + index;
      return RandomElements(DType::kUint8, kSizes[std::mt19937(seed)() % kSizes.size()], seed);
    };
    std::vector<fusecomm_request*> requests;
    std::vector<std::vector<Bytes>> sent(self.size);
    std::vector<std::vector<Bytes>> received(self.size, std::vector<Bytes>(kMessages));
    for (int peer = 0; peer < self.size; ++peer) {  // Itself too.
      for (int i = 0; i < kMessages; ++i)
        requests.push_back(
            Send(self, sent[peer].emplace_back(message(self.rank, peer, i)), peer, i % kTags));
    }
    ExpectWorking(self.comm());
    for (int peer = 0; peer < self.size; ++peer) {
      for (int tag = kTags - 1; tag >= 0; --tag) {
        for (int i = tag; i < kMessages; i += kTags) {
          received[peer][i].resize(message(peer, self.rank, i).size());
          requests.push_back(Recv(self, received[peer][i], peer, tag));
        }
      }
    }
    EXPECT_OK(fusecomm_wait_all(requests.data(), requests.size()));
    for (int peer = 0; peer < self.size; ++peer) {
      for (int i = 0; i < kMessages; ++i) EXPECT(received[peer][i] == message(peer, self.rank, i));
    }
  });
}

TEST_CASE("a message in bucket memory arrives while its sender does nothing") {
  const bool local = GENERATE(false, true);
  RunRanks(World("aa").With("FUSECOMM_PROGRESS_THREAD", "0"), [local](Rank& self) {
    const Bytes expected = RandomElements(DType::kUint8, 3'000'001, 0);
    void* const shared = cpp::Get(fusecomm_alloc, self.comm(), expected.size(), nullptr);
    if (self.rank == 1) {
      Bytes got(expected.size());
      EXPECT_OK(fusecomm_wait(Recv(self, got, 0, 0)));
      EXPECT(got == expected);
      return self.Signal();
    }
    void* const data =
        local ? cpp::Get(fusecomm_alloc_local, self.comm(), expected.size()) : shared;
    std::ranges::copy(expected, static_cast<std::byte*>(data));
    fusecomm_request* const send =
        cpp::Get(fusecomm_send, self.comm(), data, expected.size(), FUSECOMM_UINT8, 1, 0, nullptr);
    self.AwaitSignals(1);
    EXPECT_OK(fusecomm_wait(send));
    if (local) EXPECT_OK(fusecomm_free_local(data));
  });
}

TEST_CASE("a recv does not succeed with what a failed sender has written since") {
  RunRanks(World("aa").With("FUSECOMM_PROGRESS_THREAD", "0"), [](Rank& self) {
    constexpr size_t kBytes = 3'000'000;
    void* const data = cpp::Get(fusecomm_alloc, self.comm(), kBytes, nullptr);
    Bytes got(kBytes);
    if (self.rank == 1) self.AwaitSignals(1);
    const fusecomm_message message{
        1 - self.rank, 1 - self.rank, 0, self.rank == 0 ? data : got.data(),
        kBytes,        FUSECOMM_UINT8};
    fusecomm_request* const request =
        cpp::Get(fusecomm_send_recv, self.comm(), &message, 1, nullptr);
    self.Signal();
    self.AwaitSignals(2);
    if (self.rank == 0) EXPECT_OK(fusecomm_comm_abort(self.comm(), "gave up"));
    if (self.rank == 1) self.AwaitSignals(3);
    EXPECT_ERROR(fusecomm_wait(request), FUSECOMM_ABORTED, "gave up");
    std::fill_n(static_cast<char*>(data), kBytes, 1);
    self.Signal();
  });
}

TEST_CASE("another process's memory is read only if it is the one that described it") {
  const std::array<std::byte, 3> source = {std::byte{1}, std::byte{2}, std::byte{3}};
  std::array<std::byte, 3> target{};
  PeerMemory own = PeerMemory::OfThisProcess();
  if (!own.Read(reinterpret_cast<uintptr_t>(&source), target)) SKIP("this system forbids it");
  CHECK(target == source);
  ++own.word;
  CHECK(!own.Read(reinterpret_cast<uintptr_t>(&source), target));
}

TEST_CASE("a large head-to-head exchange completes") {
  RunRanks(GENERATE(from_range(EveryBackend(2))), [](Rank& self) {
    const Bytes own = RandomElements(DType::kUint8, 40'000'000, self.rank);
    Bytes theirs(own.size());
    fusecomm_request* const send = Send(self, own, 1 - self.rank, INT64_MAX);
    fusecomm_request* const recv = Recv(self, theirs, 1 - self.rank, INT64_MAX);
    EXPECT_OK(fusecomm_wait(send));
    EXPECT_OK(fusecomm_wait(recv));
    EXPECT(theirs == RandomElements(DType::kUint8, own.size(), 1 - self.rank));
    EXPECT_OK(fusecomm_send_recv(self.comm(), nullptr, 0, nullptr, nullptr));
  });
}

TEST_CASE("long messages of any lengths cross each other in all directions") {
  RunRanks(World(GENERATE("aa", "aaa")), [](Rank& self) {
    std::mt19937 random(self.size);
    for (int round = 0; round < 40; ++round) {
      std::list<Bytes> sent;
      std::list<std::pair<Bytes, Bytes>> got_and_wanted;
      std::vector<fusecomm_request*> requests;
      for (int message = 0; message < 5; ++message) {
        const int sender = static_cast<int>(random() % self.size);
        const int receiver = static_cast<int>(random() % self.size);
        const size_t bytes = 30'000 + random() % (random() % 3 == 0 ? 900'000 : 90'000);
        const auto contents = [&] { return RandomElements(DType::kUint8, bytes, bytes); };
        if (sender == self.rank)
          requests.push_back(Send(self, sent.emplace_back(contents()), receiver, 0));
        if (receiver == self.rank) {
          Bytes& got = got_and_wanted.emplace_back(Bytes(bytes), contents()).first;
          requests.push_back(Recv(self, got, sender, 0));
        }
      }
      EXPECT_OK(fusecomm_wait_all(requests.data(), requests.size()));
      for (const auto& [got, wanted] : got_and_wanted) EXPECT((got == wanted));
    }
  });
}

TEST_CASE("a recv from any source tells who sent how much") {
  RunRanks(GENERATE(from_range(EveryBackend(3))), [](Rank& self) {
    const auto message = [](int sender) {
      return Bytes(sender == 1 ? 10 : 50'000, static_cast<std::byte>(sender));
    };
    if (self.rank != 0) return EXPECT_OK(fusecomm_wait(Send(self, message(self.rank), 0, 4)));
    int sources = 0;
    for (int i = 0; i < 2; ++i) {
      Bytes data(60'000);
      fusecomm_receipt receipt{};
      EXPECT_OK(fusecomm_wait(Recv(self, data, FUSECOMM_ANY_SOURCE, 4, &receipt)));
      data.resize(receipt.bytes);
      EXPECT(data == message(receipt.source));
      sources += receipt.source;
    }
    EXPECT(sources == 3);
  });
}

TEST_CASE("a message that does not fit writes nothing, and fails both ranks") {
  const size_t room = GENERATE(10, 100'000);
  const int recv_delay_ms = GENERATE(0, 400);
  RunRanks(GENERATE(from_range(EveryBackend(2))), [=](Rank& self) {
    Bytes data(room + 1, static_cast<std::byte>(self.rank));
    const std::string sent = std::to_string(room + 1) + " bytes";
    if (self.rank == 1) {
      fusecomm_wait(Send(self, data, 0, 0));  // A short one may be gone before the recv refuses it.
      EXPECT_ERROR(fusecomm_barrier(self.comm(), nullptr, nullptr), FUSECOMM_MISMATCH,
                   "rank 1 sends " + sent);
      return;
    }
    self.comm();
    SleepMs(recv_delay_ms);  // A late recv fails before it has needed a connection to the sender.
    EXPECT_ERROR(fusecomm_recv(self.comm(), data.data(), room, FUSECOMM_UINT8, 1, 0, nullptr,
                               nullptr, nullptr),
                 FUSECOMM_MISMATCH, "rank 1 sends " + sent, "room for " + std::to_string(room));
    EXPECT(data == Bytes(room + 1));
  });
}

TEST_CASE("a recv from any source outlasts a silent rank that destroys its communicator") {
  RunRanks(GENERATE(from_range(EveryBackend(3))), [](Rank& self) {
    Bytes data(100);
    self.comm();
    if (self.rank == 0) {
      self.Signal();
      EXPECT_OK(fusecomm_wait(Recv(self, data, FUSECOMM_ANY_SOURCE, 0)));
      return;
    }
    self.AwaitSignals(self.rank == 2 ? 1 : 2);
    if (self.rank == 2) {
      SleepMs(1000);  // Until the recv watches this rank.
      EXPECT_OK(self.Destroy());
      return self.Signal();
    }
    SleepMs(300);
    EXPECT_OK(fusecomm_wait(Send(self, data, 0, 0)));
  });
}

TEST_CASE("a rank that is done fails only what still needs it") {
  const bool destroys = GENERATE(true, false);
  RunRanks(GENERATE(from_range(EveryBackend(3))), [destroys](Rank& self) {
    Bytes data(100, static_cast<std::byte>(self.rank));
    ExpectWorking(self.comm());
    if (self.rank == 2) {
      EXPECT_OK(fusecomm_wait(Send(self, data, 0, 0)));
      if (destroys) EXPECT_OK(self.Destroy());
      self.Signal();
      _exit(0);
    }
    self.AwaitSignals(1);
    SleepMs(300);
    if (self.rank == 1) return EXPECT_OK(fusecomm_wait(Send(self, data, 0, 0)));
    for (const int peer : {2, 1}) {
      EXPECT_OK(fusecomm_wait(Recv(self, data, peer, 0)));
      EXPECT(data[99] == static_cast<std::byte>(peer));
    }
    EXPECT_ERROR(fusecomm_wait(Recv(self, data, 2, 0)), FUSECOMM_PEER_LOST,
                 destroys ? "rank 2 has destroyed" : "rank 2 is gone");
  });
}

TEST_CASE("a multitude of messages meets recvs that are posted in the reverse order of their tags",
          "[long]") {
  const bool recvs_first = GENERATE(false, true);
  RunRanks(GENERATE(from_range(EveryBackend(2))), [recvs_first](Rank& self) {
    constexpr int kCount = 100'000;
    std::vector<int32_t> values(kCount);
    std::vector<fusecomm_request*> requests(kCount);
    ExpectWorking(self.comm());
    if ((self.rank == 0) == recvs_first) self.AwaitSignals(1);
    for (int i = 0; i < kCount; ++i) {
      if (self.rank == 0) values[i] = i;
      EXPECT_OK(self.rank == 0
                    ? fusecomm_send(self.comm(), &values[i], 1, FUSECOMM_INT32, 1, i, nullptr,
                                    &requests[i])
                    : fusecomm_recv(self.comm(), &values[i], 1, FUSECOMM_INT32, i % 2 - 1,
                                    kCount - 1 - i, nullptr, nullptr, &requests[i]));
    }
    self.Signal();
    EXPECT_OK(fusecomm_wait_all(requests.data(), kCount));
    for (int i = 0; i < kCount && self.rank == 1; ++i) EXPECT(values[i] == kCount - 1 - i);
  });
}

TEST_CASE("shared memory for messages between all pairs is bounded for each rank", "[long]") {
  RunRanks(std::string(40, 'a').c_str(), [](Rank& self) {
    const auto used_bytes = [] {
      struct stat file{};
      for (const std::string& path : OpenFilesNamed(getpid(), "/memfd:fusecomm (deleted)"))
        stat(path.c_str(), &file);
      return static_cast<size_t>(file.st_blocks) * 512;
    };
    EXPECT_OK(fusecomm_barrier(self.comm(), nullptr, nullptr));
    const size_t before = used_bytes();
    EXPECT_OK(fusecomm_barrier(self.comm(), nullptr, nullptr));
    // The first is longer than a fragment, and still travels at once.
    for (const size_t count : {8000, 30'000}) {
      for (int step = 1; step < self.size; ++step) {
        const int source = (self.rank + self.size - step) % self.size;
        std::vector<int32_t> sent(count);
        std::vector<int32_t> received(count);
        std::iota(sent.begin(), sent.end(), self.rank);
        fusecomm_request* const send =
            cpp::Get(fusecomm_send, self.comm(), sent.data(), count, FUSECOMM_INT32,
                     (self.rank + step) % self.size, 0, nullptr);
        EXPECT_OK(fusecomm_recv(self.comm(), received.data(), count, FUSECOMM_INT32, source, 0,
                                nullptr, nullptr, nullptr));
        EXPECT_OK(fusecomm_wait(send));
        std::iota(sent.begin(), sent.end(), source);
        EXPECT(received == sent);
      }
    }
    EXPECT_OK(fusecomm_barrier(self.comm(), nullptr, nullptr));
    EXPECT(used_bytes() > before);
    EXPECT(used_bytes() - before <= self.size * (size_t{4} << 20));
  });
}

TEST_CASE("UCX's settings in a file are neither overridden nor left out of the comparison") {
  RunRanks(World("ab").With("FUSECOMM_BACKEND", "ucx"), [](Rank& self) {
    const std::string folder = std::string(getenv("TEST_TMPDIR")) + "/ucx";
    if (self.rank == 1) {
      mkdir(folder.c_str(), S_IRWXU);
      std::ofstream(folder + "/ucx.conf") << "# Ours.\nUCX_TCP_RX_SEG_SIZE = 100K\n";
      setenv("UCX_CONFIG_DIR", folder.c_str(), 1);
    }
    fusecomm_comm* comm = nullptr;
    EXPECT_ERROR(fusecomm_comm_create(nullptr, &comm), FUSECOMM_MISMATCH, "100K", "260K");
  });
}

TEST_CASE("ranks whose UCX would have different segments are refused") {
  RunRanks(World("ab").With("FUSECOMM_BACKEND", "ucx"), [](Rank& self) {
    if (self.rank == 1) setenv("UCX_TCP_RX_SEG_SIZE", "128K", 1);
    fusecomm_comm* comm = nullptr;
    EXPECT_ERROR(fusecomm_comm_create(nullptr, &comm), FUSECOMM_MISMATCH, "128K", "260K");
  });
}

}  // namespace
}  // namespace fusecomm::test
