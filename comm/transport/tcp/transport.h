// Our own transport: one TLS connection for each pair of ranks that talks, made on first use.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "comm/transport/tcp/address.h"
#include "comm/transport/tcp/dialer.h"
#include "comm/transport/tcp/listener.h"
#include "comm/transport/tcp/receiver.h"
#include "comm/transport/tcp/sender.h"

namespace fusecomm::tcp {

// Where a communicator's ranks are, as one of them sees it.
struct Directory {
  std::vector<std::string> HostsOf(int peer) const {
    return HostsToTry(addresses[peer], addresses[rank], interfaces);
  }

  int rank;
  std::vector<Address> addresses;
  std::vector<InterfaceAddress> interfaces;
};

class TcpTransport final : public Transport {
 public:
  // Peers may connect from now on. All ranks must agree on `encrypt`.
  TcpTransport(Listener& listener, Endpoints endpoints, int rank, int size, bool encrypt)
      : endpoints_(std::move(endpoints)),
        inbox_(listener.Open(endpoints_.OfRank(rank), size)),
        encrypt_(encrypt),
        peers_(size) {}

  // Before any other call.
  void Introduce(std::shared_ptr<const Directory> directory) { directory_ = std::move(directory); }

  const Endpoints& endpoints() const { return endpoints_; }
  const Inbox& inbox() const { return *inbox_; }
  bool IsOpen(int peer) const { return IsUsed(peer) && peers_[peer]->stream != nullptr; }
  // Whether it has proved the key, though it may be too busy to open the connection.
  bool HasAnswered(int peer) const;

  const char* name() const override { return "tcp"; }
  void Connect(int peer) override { Use(peer); }
  bool IsUsed(int peer) const override { return peers_[peer] != nullptr; }
  std::optional<Time> LostAt(int peer) const override {
    return IsUsed(peer) ? peers_[peer]->lost_at : std::nullopt;
  }
  std::string FaultOf(int peer) const override;
  absl::Status CheckOwnResources() const override;

  void Send(int peer, Channel channel, const std::byte* data, size_t bytes,
            Outstanding& outstanding) override {
    if (bytes > 0) SendJoined(peer, channel, {}, {data, bytes}, &outstanding);
  }
  void Recv(int peer, Channel channel, std::byte* data, size_t bytes,
            Outstanding& outstanding) override;
  void SendJoined(int peer, Channel channel, std::span<const std::byte> head,
                  std::span<const std::byte> rest, Outstanding* outstanding) override;
  void Flush(int peer, Outstanding& outstanding) override;
  std::optional<ControlMessage> NextControlMessage() override;

  bool CollectiveNeeds(int peer) const override;
  uint64_t sent_bytes() const override { return sent_bytes_; }

  bool Progress() override;
  absl::StatusOr<Time> PrepareToSleep(std::vector<pollfd>& descriptors) override;
  void Close() override;
  bool closed() const override { return inbox_ == nullptr; }

 private:
  // It has a dialer, or a stream, or is lost.
  struct Peer {
    int rank;
    std::optional<Dialer> dialer;
    std::unique_ptr<TlsStream> stream;
    std::optional<Time> lost_at;
    std::string fault;
    Sender sender;
    Receiver receiver;
    std::vector<Outstanding*> flushes;
    bool is_broken = false;      // For sending. What has arrived is still to be read.
    bool may_have_more = false;  // To read, that no poll() would show.

    pollfd awaited() const;
  };

  Peer& Add(int peer);
  Peer& Use(int peer);
  void Answer(int rank, FramedSocket socket);
  bool Dial(Peer& peer);
  void Open(Peer& peer, std::unique_ptr<TlsStream> stream) const;
  void Lose(Peer& peer, const absl::Status& reason);
  bool Write(Peer& peer);
  bool Read(Peer& peer);
  bool Advance(Peer& peer, bool may_be_ready);

  const Endpoints endpoints_;
  std::shared_ptr<Inbox> inbox_;
  const bool encrypt_;
  std::shared_ptr<const Directory> directory_;
  std::vector<std::unique_ptr<Peer>> peers_;
  std::vector<Peer*> active_;  // Those that are not lost.
  std::vector<pollfd> polled_;
  std::deque<std::pair<int, std::vector<std::byte>>> control_messages_;
  std::vector<std::byte> last_control_message_;
  absl::Status own_trouble_;
  uint64_t sent_bytes_ = 0;
};

}  // namespace fusecomm::tcp
