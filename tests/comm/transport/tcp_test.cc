#include <filesystem>
#include <random>

#include "comm/os/processes.h"
#include "comm/transport/tcp/transport.h"
#include "tests/comm/transport/streams.h"

namespace fusecomm::test {
namespace {

using Bytes = std::vector<std::byte>;

Bytes RandomMessage(std::mt19937& random) {
  constexpr std::array<size_t, 5> kLongest = {16, 2000, 20'000, 300'000, 1'200'000};
  Bytes bytes(1 + random() % kLongest[random() % kLongest.size()]);
  for (size_t i = 0; i < bytes.size(); i += 1 + i / 50) bytes[i] = static_cast<std::byte>(random());
  return bytes;
}

TEST_CASE("messages reach their recvs in order, however they are cut up and whenever those come") {
  const int seed = GENERATE(range(0, 12));
  std::mt19937 random(seed);
  const Key key = Key::Random();
  const Streams streams(key, key);
  for (TlsStream* stream : {streams.client.get(), streams.server.get()})
    stream->BeginData(seed % 2 == 0);
  tcp::Sender sender;
  tcp::Receiver receiver;
  Outstanding outstanding;
  std::map<Channel, std::deque<Bytes>> sent;
  std::map<Channel, std::deque<Bytes>> received;
  std::vector<Channel> to_post;
  const auto source = [&](std::span<std::byte> target) {
    return streams.server->Read(
        target.first(random() % 3 == 0 ? 1 + random() % target.size() : target.size()));
  };
  for (int left = 30; left > 0 || outstanding.count > 0 || !to_post.empty() ||
                      received[kControlChannel].size() < sent[kControlChannel].size();) {
    if (left > 0 && random() % 4 == 0) {
      --left;
      const Channel channel = random() % 4;
      const std::span message(sent[channel].emplace_back(RandomMessage(random)));
      const size_t head = random() % std::min<size_t>(message.size(), 100);
      sender.Add(channel, message.first(head), message.subspan(head), &outstanding);
      if (channel != kControlChannel)
        to_post.insert(to_post.begin() + random() % (to_post.size() + 1), channel);
    }
    if (!to_post.empty() && random() % 8 == 0) {
      const Channel channel = to_post.back();
      to_post.pop_back();
      Bytes& target =
          received[channel].emplace_back(sent[channel][received[channel].size()].size());
      REQUIRE(receiver.Post(channel, target, outstanding).ok());
    }
    REQUIRE(sender.Write(*streams.client).ok());
    REQUIRE(
        receiver
            .Read(source,
                  [&](Bytes message) { received[kControlChannel].push_back(std::move(message)); })
            .ok());
  }
  CHECK((sent == received));
  CHECK(sender.collective_transfers() + receiver.collective_transfers() == 0);
}

TEST_CASE("a peer's addresses are tried from the one that reached the job, and our own last") {
  const std::vector<InterfaceAddress> own = {{"docker0", "172.17.0.1", 16},
                                             {"ib0", "192.168.7.1", 24},
                                             {"eth0", "10.0.0.1", 20},
                                             {"eth0", "fd00::1", 64}};
  const tcp::Address here = tcp::Address::Own(own, "10.0.0.1", {}).value();
  tcp::Address peer{.hosts = {"172.17.0.1", "10.0.16.2", "fd00::2", "192.168.7.2", "10.0.15.2"}};
  CHECK(HostsToTry(peer, here, own) ==
        std::vector<std::string>{"10.0.15.2", "fd00::2", "192.168.7.2", "10.0.16.2", "172.17.0.1"});
  peer.hosts.erase(peer.hosts.begin());
  peer.first_is_proven = true;
  CHECK(HostsToTry(tcp::Address::Decode(peer.Encode()), here, own)[0] == "10.0.16.2");
  CHECK(tcp::Address::Own(own, "10.0.0.1", std::vector<std::string>{"ib0"})->hosts ==
        std::vector<std::string>{"192.168.7.1"});
  CHECK(tcp::Address::Own(own, "", std::vector<std::string>{"ib1"})
            .status()
            .message()
            .find("ib0 (192.168.7.1)") != std::string::npos);
}

// A rank of two, in this process.
struct Party {
  Party(const Key& job_key, const std::string& communicator, int rank)
      : transport(listener, tcp::Endpoints::Of(job_key, communicator), rank, 2, true) {}

  void Find(int own_rank, const Party& peer) {
    const tcp::Address address{.port = peer.port};
    transport.Introduce(
        std::make_shared<tcp::Directory>(tcp::Directory{own_rank, {address, address}}));
  }

  tcp::Listener listener{[] {}};
  int port = listener.Port(true, {}).value();
  tcp::TcpTransport transport;
};

TEST_CASE("a connection is bound to its job, its communicator and its rank") {
  const Key key = Key::Random();
  const auto [job_key, communicator, rank, is_the_peer] =
      GENERATE_COPY(table<Key, std::string, int, bool>({{key, "one", 1, true},
                                                        {Key::Random(), "one", 1, false},
                                                        {key, "two", 1, false},
                                                        {key, "one", 0, false}}));
  Party sender(key, "one", 0);
  Party other(job_key, communicator, rank);
  sender.Find(0, other);
  other.Find(rank, sender);
  sender.transport.SendJoined(1, kControlChannel, std::as_bytes(std::span("1000")), {}, nullptr);
  bool has_arrived = false;
  while (!has_arrived && !sender.transport.LostAt(1)) {
    sender.transport.Progress();
    other.transport.Progress();
    has_arrived = other.transport.NextControlMessage().has_value();
  }
  CHECK(has_arrived == is_the_peer);
}

TEST_CASE("two ranks that connect at any moments end with one connection") {
  std::mt19937 random(GENERATE(range(0, 40)));
  const Key key = Key::Random();
  std::array<Party, 2> parties = {Party(key, "one", 0), Party(key, "one", 1)};
  std::array<bool, 2> has_sent{};
  for (int rank = 0; rank < 2; ++rank) parties[rank].Find(rank, parties[1 - rank]);
  for (int arrived = 0; arrived < 2;) {
    const int rank = static_cast<int>(random() % 2);
    tcp::TcpTransport& transport = parties[rank].transport;
    if (random() % 2 == 0 && !std::exchange(has_sent[rank], true))
      transport.SendJoined(1 - rank, kControlChannel, std::as_bytes(std::span("x")), {}, nullptr);
    for (auto turns = random() % 4; turns > 0; --turns, SleepMs(static_cast<int>(random() % 2)))
      transport.Progress();
    arrived += transport.NextControlMessage() ? 1 : 0;
    REQUIRE(!transport.LostAt(1 - rank));
  }
}

std::vector<int> ListeningPorts() {
  std::vector<int> ports;
  for (const std::filesystem::path& entry : FolderEntries("/proc/self/fd")) {
    const int fd = std::stoi(entry.filename());
    int listens = 0;
    socklen_t length = sizeof(listens);
    getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &length);
    if (listens != 0) ports.push_back(PortOf(Descriptor(dup(fd))));
  }
  return ports;
}

TEST_CASE("a process listens on one port, from its range, for all its groups") {
  const ReservedPort first = ReserveLoopbackPort().value();
  const std::string range = absl::StrCat(first.port, "-", std::min(first.port + 50, 65535));
  RunRanks(World("abc").With("FUSECOMM_PORT_RANGE", range), [&](Rank& self) {
    std::vector<cpp::Comm> groups;
    for (int i = 0; i < 4; ++i)
      ExpectWorking(
          groups.emplace_back(cpp::Create(fusecomm_comm_split, self.comm(), 0, 0, nullptr)).get());
    const std::vector<int> ports = ListeningPorts();
    EXPECT(ports.size() == 1);
    EXPECT(ports[0] >= first.port);
    EXPECT(ports[0] <= first.port + 50);
  });
}

}  // namespace
}  // namespace fusecomm::test
