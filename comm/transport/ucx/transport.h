// The transport for RDMA. Each communicator has a UCX worker of its own, because destroying the
// worker is the only sure way to make UCX let go of buffers after a failure.
//
// Each pair that talks also has a connection of our TCP transport. It carries no data, but proves
// the peer before UCX sends it anything, and shows a death at once, which RDMA does not.
#pragma once

#include <array>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "comm/transport/tcp/transport.h"
#include "comm/transport/ucx/context.h"

namespace fusecomm::ucx {

class UcxTransport final : public Transport {
 public:
  static absl::StatusOr<std::unique_ptr<UcxTransport>> Create(
      std::shared_ptr<Context> context, std::shared_ptr<tcp::TcpTransport> beside);
  UcxTransport(const UcxTransport&) = delete;
  // Leaves the TCP connections to their other owners.
  ~UcxTransport() override { DestroyWorker(); }

  const std::string& address() const { return address_; }
  const Context& context() const { return *context_; }
  // Before any other call.
  void Introduce(int rank, std::vector<std::string> addresses);

  const char* name() const override { return "ucx"; }
  void Connect(int peer) override { beside_->Connect(peer); }
  bool IsUsed(int peer) const override { return beside_->IsUsed(peer); }
  std::optional<Time> LostAt(int peer) const override {
    return peers_[peer].lost_at ? peers_[peer].lost_at : beside_->LostAt(peer);
  }
  std::string FaultOf(int peer) const override;
  absl::Status CheckOwnResources() const override { return CheckResourcesToGoOn(); }

  void Send(int peer, Channel channel, const std::byte* data, size_t bytes,
            Outstanding& outstanding) override;
  void Recv(int peer, Channel channel, std::byte* data, size_t bytes,
            Outstanding& outstanding) override;
  void SendJoined(int peer, Channel channel, std::span<const std::byte> head,
                  std::span<const std::byte> rest, Outstanding* outstanding) override;
  void Flush(int peer, Outstanding& outstanding) override;
  std::optional<ControlMessage> NextControlMessage() override;
  Transport& side_path() override { return *beside_; }

  bool CollectiveNeeds(int peer) const override { return peers_[peer].collective_transfers > 0; }
  uint64_t sent_bytes() const override { return sent_bytes_; }
  std::shared_ptr<void> Register(std::span<std::byte> memory) override {
    return context_->Register(memory);
  }

  bool Progress() override;
  absl::StatusOr<Time> PrepareToSleep(std::vector<pollfd>& descriptors) override;
  void Close() override {
    DestroyWorker();
    beside_->Close();
  }
  bool closed() const override { return worker_ == nullptr; }

 private:
  struct Transfer;
  struct Peer {
    UcxTransport* owner;
    int rank;
    std::string address;
    ucp_ep_h endpoint = nullptr;
    std::optional<Time> lost_at;
    std::string fault;
    size_t collective_transfers = 0;
    std::vector<Transfer*> held_back;  // Until the TCP connection is open or lost.

    void Lose(ucs_status_t status);
  };
  enum class Purpose : uint8_t { kCollective, kMessage, kFlush };
  struct Transfer {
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

  UcxTransport(std::shared_ptr<Context> context, std::shared_ptr<tcp::TcpTransport> beside,
               ucp_worker_h worker);

  ucp_tag_t TagOf(Channel channel, int sender) const {
    return (channel << kSenderBits | sender) ^ tag_secret_;
  }
  void NameRegistration(ucp_request_param_t& params, const void* data, size_t bytes) const;
  void OpenEndpoint(Peer& peer);
  void DestroyWorker();
  static Purpose PurposeOf(Channel channel);
  Transfer& Begin(int peer, Purpose purpose, Outstanding* outstanding);
  void StartSend(Transfer& transfer, Channel channel, const void* data, size_t count,
                 ucp_datatype_t type = ucp_dt_make_contig(1));
  // A send or a flush, now or once its peer is proved.
  void Issue(Transfer& transfer);
  bool ProgressBeside();
  void Started(Transfer& transfer, ucs_status_ptr_t result);
  void End(Transfer& transfer, ucs_status_t status);
  static ucp_request_param_t SendCallbackFor(Transfer& transfer);
  static ucp_request_param_t RecvCallbackFor(Transfer& transfer);

  std::shared_ptr<Context> context_;
  const Api& api_;
  std::shared_ptr<tcp::TcpTransport> beside_;
  ucp_worker_h worker_;
  // UCX cannot tell our peers from another job's that have taken their place; tags can.
  ucp_tag_t tag_secret_ = 0;
  std::string address_;
  int event_fd_ = -1;
  bool is_flushing_ = false;
  bool has_run_out_ = false;
  Time next_look_beside_;
  int rank_ = 0;
  uint64_t sent_bytes_ = 0;
  std::vector<Peer> peers_;
  std::vector<Peer*> holding_back_;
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

}  // namespace fusecomm::ucx
