// Opens a communicator's ways to other hosts, and chooses between TCP and RDMA. Its three steps lie
// between the exchanges of start-up.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "comm/bootstrap/bootstrap.h"
#include "comm/init/peer_info.h"
#include "comm/transport/ucx/transport.h"

namespace fusecomm {

class Network {
 public:
  Network(Runtime& runtime, const Settings& settings, std::span<const PeerInfo> peers,
          Topology topology, int rank);

  absl::Status Open(const Admission& admission);
  // For all ranks to hear.
  std::string Addresses() const;

  // Tries RDMA if all ranks have it. Returns what is wrong with it, for all ranks to hear.
  std::string Introduce(std::span<const std::string> addresses);

  // The same kind on every rank.
  std::shared_ptr<Transport> Choose(std::span<const std::string> obstacles, const Logger& log);

  // For the out-of-band channel.
  std::unique_ptr<tcp::TcpTransport> TakeSpare() { return std::move(spare_); }
  Enlisted& enlisted() { return *enlisted_; }

 private:
  absl::Status OpenUcx();
  void Enlist(const tcp::Directory& directory);
  std::string TryRdma();
  void NoteObstacle(int rank, std::string_view obstacle);

  Runtime& runtime_;
  const Settings& settings_;
  const Topology topology_;
  const Topology hosts_;
  const int rank_;
  const uint64_t id_;
  bool loopback_is_enough_ = true;
  std::vector<InterfaceAddress> interfaces_ = InterfaceAddresses();
  tcp::Address address_;
  std::string own_obstacle_;
  std::string obstacle_;  // The first that any rank has.

  Outstanding trial_;  // It and its buffer outlive the transports.
  std::vector<std::byte> trial_bytes_;
  std::shared_ptr<tcp::TcpTransport> tcp_;
  std::unique_ptr<ucx::UcxTransport> ucx_;
  std::unique_ptr<tcp::TcpTransport> spare_;
  std::optional<Enlisted> enlisted_;
};

}  // namespace fusecomm
