// One communicator's connections. Each communicator has a worker of its own, because destroying
// the worker is the only sure way to make UCX let go of buffers after a failure.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "comm/backend/ucx/connection.h"
#include "comm/backend/ucx/context.h"
#include "comm/core/task.h"
#include "comm/os/clock.h"
#include "comm/os/descriptor.h"
#include "comm/os/fork_guard.h"

namespace fusecomm::ucx {

// Messages of one channel from one sender are matched in order.
using Channel = uint64_t;
inline constexpr Channel kControlChannel = 0;
inline constexpr Channel kSignatureChannel = 1;
inline constexpr Channel kFirstBulkChannel = 2;
constexpr Channel BodyChannel(uint32_t id) { return (Channel{1} << 32) | id; }

// Counts transfers that have not succeeded yet. It must outlive them, or the worker's Close().
struct Outstanding {
  size_t count = 0;
  // If set, it is put on this list when the count reaches zero.
  std::vector<Outstanding*>* when_done = nullptr;

  // Await this.
  auto Done() const {
    return Until([this] { return count == 0; });
  }
};

class Worker {
 public:
  static absl::StatusOr<std::unique_ptr<Worker>> Create(std::shared_ptr<const Context> context);
  Worker(const Worker&) = delete;
  ~Worker() { Close(); }

  const std::string& address() const { return address_; }

  // Connections are made later, to each peer when it is first used.
  void Introduce(int rank, const std::vector<std::string>& addresses);
  void Connect(int peer);
  const Connection& ConnectionTo(int peer) const { return peers_[peer].connection; }

  // A transfer of no bytes is skipped. One that fails stays outstanding, and its peer counts as
  // lost.
  void Send(int peer, Channel channel, const std::byte* data, size_t bytes,
            Outstanding& outstanding);
  void Recv(int peer, Channel channel, std::byte* data, size_t bytes, Outstanding& outstanding);
  // Ends when the peer has everything sent so far, or is lost.
  void Flush(int peer, Outstanding& outstanding);

  // One message of two parts. `head` is copied. Without `outstanding`, so is `rest`, and the
  // message may be lost unnoticed.
  void SendJoined(int peer, Channel channel, std::span<const std::byte> head,
                  std::span<const std::byte> rest, Outstanding* outstanding);

  // What is sent on kControlChannel needs no recv.
  struct ControlMessage {
    int sender;
    std::span<const std::byte> bytes;  // Until the next call.
  };
  std::optional<ControlMessage> NextControlMessage();

  bool Progress() {
    const bool worked = api_.ucp_worker_progress(worker_) != 0;
    return (!connecting_.empty() && AdvanceConnections()) || worked;
  }
  // False if there is news already; otherwise event_fd() will signal it.
  absl::StatusOr<bool> Arm();
  int event_fd() const { return event_fd_; }

  // Whether a transfer of a collective with `peer` is outstanding.
  bool CollectiveNeeds(int peer) const { return peers_[peer].collective_transfers > 0; }

  uint64_t sent_bytes() const { return sent_bytes_; }

  // Drops all transfers and connections. Only the accessors work afterwards.
  void Close();
  bool closed() const { return worker_ == nullptr; }

 private:
  struct Transfer;
  struct Peer {
    Connection connection;
    size_t collective_transfers = 0;
    std::vector<Transfer*> held_back;  // Until the connection is settled.
  };
  enum class Purpose : uint8_t { kCollective, kMessage, kFlush };
  struct Transfer {
    Worker* worker;
    std::list<Transfer>::iterator position;
    Peer* peer;
    Outstanding* outstanding;
    Purpose purpose;
    void* request;
    std::vector<std::byte> copy;
    std::array<ucp_dt_iov_t, 2> parts;
    bool ended;
    struct {
      ucp_tag_t tag;
      const void* data;
      size_t count;
      ucp_datatype_t type;
    } send;
  };

  Worker(std::shared_ptr<const Context> context, ucp_worker_h worker)
      : context_(std::move(context)), api_(context_->api()), worker_(worker) {}

  static Purpose PurposeOf(Channel channel);
  Transfer& Begin(int peer, Purpose purpose, Outstanding* outstanding);
  void StartSend(Transfer& transfer, Channel channel, const void* data, size_t count,
                 ucp_datatype_t type = ucp_dt_make_contig(1));
  // A send or a flush, now or once its connection is settled.
  void Issue(Transfer& transfer);
  bool AdvanceConnections();
  void Started(Transfer& transfer, ucs_status_ptr_t result);
  void End(Transfer& transfer, ucs_status_t status);
  static ucp_request_param_t SendCallbackFor(Transfer& transfer);
  static ucp_request_param_t RecvCallbackFor(Transfer& transfer);

  std::shared_ptr<const Context> context_;
  const Api& api_;
  ucp_worker_h worker_;
  std::string address_;
  int event_fd_ = -1;
  Descriptor liveness_socket_;
  std::optional<ForkGuard> fork_guard_;
  int rank_ = 0;
  uint64_t sent_bytes_ = 0;
  std::vector<Peer> peers_;
  std::vector<Peer*> connecting_;
  std::list<Transfer> in_flight_;
  std::list<Transfer> spare_;

  // In the order of their arrival; a long one may still be on its way.
  struct IncomingMessage {
    int sender;
    Outstanding outstanding;
    std::vector<std::byte> bytes;
  };
  std::list<IncomingMessage> incoming_;
  std::vector<std::byte> last_message_;
};

// UCX reads the routing table once, at its first connection. If a link were down at that moment,
// it would stay unreachable for good; so this makes a connection now, to nobody else.
absl::Status ReadRoutes(std::shared_ptr<const Context> context);

}  // namespace fusecomm::ucx
