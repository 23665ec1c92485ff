#include <cstdio>

#include "comm/security/acceptor.h"
#include "tests/comm/transport/streams.h"

// NOLINTBEGIN(bugprone-command-processor): other programs are the oracles here.
namespace fusecomm::test {
namespace {

size_t Write(TlsStream& stream, std::string_view text) {
  const TlsStream::Bytes bytes = std::as_bytes(std::span(text));
  return stream.Write({&bytes, 1}).value();
}

absl::StatusOr<std::string> Read(TlsStream& stream) {
  std::string text(1000, '\0');
  FUSECOMM_ASSIGN_OR_RETURN(const size_t bytes,
                            stream.Read(std::as_writable_bytes(std::span(text))));
  return text.substr(0, bytes);
}

std::string Intercept(const TlsStream& receiver) {
  std::string wire(1000, '\0');
  wire.resize(recv(receiver.socket().get(), wire.data(), wire.size(), 0));
  return wire;
}

std::string OpenSsl(const std::string& arguments) {
  return absl::StrCat("timeout 20 ", getenv("BUILD_PREFIX"), "/bin/openssl ", arguments, " 2>&1");
}

std::string OutputOf(FILE* program) {
  std::string output;
  for (int letter = 0; (letter = fgetc(program)) != EOF;) output += static_cast<char>(letter);
  pclose(program);
  return output;
}

TEST_CASE("a handshake needs the same key under the same name") {
  const Key key = Key::Random();
  CHECK(Streams(key, key).client_result.value());
  CHECK(Streams(key, key).server_result.value());
  for (const Streams& streams : {Streams(key, Key::Random()), Streams(key, key, "theirs")}) {
    CHECK(absl::IsPermissionDenied(streams.client_result.status()));
    CHECK(absl::IsPermissionDenied(streams.server_result.status()));
  }
}

TEST_CASE("OpenSSL's own client finds TLS 1.3 with an ephemeral exchange, and nothing older") {
  const std::string version = GENERATE("-tls1_3", "-tls1_2");
  const Key key = Key::Random();
  Descriptor listener = Listen(LoopbackAddress(0)).value();
  FILE* const client =
      popen(OpenSsl(absl::StrCat("s_client </dev/null ", version, " -psk_identity ours -psk ",
                                 key.Hex(), " -connect 127.0.0.1:", PortOf(listener)))
                .c_str(),
            "r");
  REQUIRE(WaitUntilReady(listener.get(), POLLIN, Now() + std::chrono::seconds(20)));
  auto server = TlsStream::Server(PrivateSocket(Accept(listener).value()), [&](std::string_view) {
                  return key;
                }).value();
  absl::StatusOr<bool> is_complete = false;
  for (; is_complete.ok() && !*is_complete; SleepMs(1)) is_complete = server->Handshake();
  server = nullptr;
  const std::string output = OutputOf(client);
  INFO(output);
  REQUIRE(is_complete.ok() == (version == "-tls1_3"));
  for (const char* words : {"TLSv1.3, Cipher is TLS_AES_128_GCM_SHA256", "Temp Key: X25519"})
    CHECK((output.find(words) != std::string::npos) == is_complete.ok());
}

TEST_CASE("a server cannot show a certificate in place of the key") {
  const std::string file = std::string(getenv("TEST_TMPDIR")) + "/impostor.pem";
  OutputOf(popen(
      OpenSsl("req -x509 -newkey ed25519 -noenc -subj /CN=x -keyout " + file + " -out " + file)
          .c_str(),
      "r"));
  const int port = ReserveLoopbackPort()->port;
  FILE* const server = popen(
      OpenSsl(absl::StrCat("s_server -www -naccept 1 -cert ", file, " -accept 127.0.0.1:", port))
          .c_str(),
      "r");
  absl::StatusOr<Descriptor> socket;
  for (int tries = 0; tries < 2000 && !socket.ok(); ++tries, SleepMs(10))
    socket = Connect(LoopbackAddress(port), Time::max());
  auto client =
      TlsStream::Client(PrivateSocket(std::move(socket).value()), "ours", Key::Random()).value();
  absl::StatusOr<bool> is_complete = false;
  for (; is_complete.ok() && !*is_complete; SleepMs(1)) is_complete = client->Handshake();
  CHECK(is_complete.status().message() == "certificate verify failed");
  client = nullptr;
  OutputOf(server);
}

TEST_CASE("the wire hides the text, and no changed or repeated byte gets through") {
  const std::string text = "the gradients of a model";
  const Key key = Key::Random();
  for (size_t place = 0, length = 1; place <= length; ++place) {
    const Streams streams(key, key);
    Write(*streams.client, text);
    std::string wire = Intercept(*streams.server);
    length = wire.size();
    REQUIRE(wire.find("gradients") == std::string::npos);
    const bool repeats = place == length;
    if (!repeats) wire[place] ^= 1;
    // A changed length makes it wait for more, so more follows.
    const std::string sent = wire + (repeats ? wire : std::string(300, 'x'));
    REQUIRE(SendAll(streams.client->socket(), sent, Time::max()).ok());
    if (repeats) REQUIRE(Read(*streams.server).value() == text);
    REQUIRE(absl::IsDataLoss(Read(*streams.server).status()));
  }
}

TEST_CASE("a recorded handshake opens nothing") {
  const Key key = Key::Random();
  const auto lookup = [&](std::string_view) { return key; };
  auto [near, far] = SocketPair();
  const auto client = TlsStream::Client(PrivateSocket(std::move(near)), "ours", key).value();
  const auto server = TlsStream::Server(PrivateSocket(std::move(far)), lookup).value();
  std::string recorded;
  for (int flight = 0; flight < 2; ++flight) {
    REQUIRE(client->Handshake().ok());
    const std::string wire = Intercept(*server);
    recorded += wire;
    REQUIRE(SendAll(client->socket(), wire, Time::max()).ok());
    REQUIRE(server->Handshake().value() == (flight == 1));
  }
  auto [stranger, again] = SocketPair();
  REQUIRE(SendAll(stranger, recorded, Time::max()).ok());
  const auto second = TlsStream::Server(PrivateSocket(std::move(again)), lookup).value();
  CHECK(absl::IsPermissionDenied(second->Handshake().status()));
}

TEST_CASE("a long stream changes its key") {
  const Key key = Key::Random();
  const Streams streams(key, key);
  streams.client->records_per_key = 3;
  for (TlsStream* stream : {streams.client.get(), streams.server.get()}) stream->BeginData(true);
  std::set<size_t> lengths;
  for (int i = 0; i < 10; ++i) {
    Write(*streams.client, "step");
    const std::string wire = Intercept(*streams.server);
    lengths.insert(wire.size());
    REQUIRE(SendAll(streams.client->socket(), wire, Time::max()).ok());
    REQUIRE(Read(*streams.server).value() == "step");
  }
  CHECK(lengths.size() == 2);  // With and without a KeyUpdate before it.
}

}  // namespace
}  // namespace fusecomm::test
// NOLINTEND(bugprone-command-processor)
