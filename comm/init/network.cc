#include "comm/init/network.h"

#include "absl/strings/str_join.h"
#include "comm/core/wire.h"
#include "comm/transport/ucx/notices.h"
#include "comm/transport/ucx/rdma_devices.h"

namespace fusecomm {

Network::Network(Runtime& runtime, const Settings& settings, std::span<const PeerInfo> peers,
                 Topology topology, int rank)
    : runtime_(runtime),
      settings_(settings),
      topology_(std::move(topology)),
      hosts_(HostsOf(peers)),
      rank_(rank),
      id_(peers[0].token) {
  for (int peer = 0; peer < topology_.size(); ++peer) {
    loopback_is_enough_ &= peers[peer].network == peers[rank].network;
    if (settings.backend == BackendChoice::kAuto) NoteObstacle(peer, peers[peer].rdma_obstacle);
  }
}

void Network::NoteObstacle(int rank, std::string_view obstacle) {
  if (obstacle_.empty() && !obstacle.empty())
    obstacle_ = absl::StrCat("rank ", rank, ": ", obstacle);
}

absl::Status Network::OpenUcx() {
  const ucx::Use use =
      settings_.backend == BackendChoice::kUcx ? ucx::Use::kAsTold : ucx::Use::kRdmaOnly;
  FUSECOMM_ASSIGN_OR_RETURN(std::shared_ptr<ucx::Context> context,
                            runtime_.UcxContext({use, topology_.size(), !settings_.ucx_wakeup}));
  FUSECOMM_ASSIGN_OR_RETURN(ucx_, ucx::UcxTransport::Create(std::move(context), tcp_));
  return absl::OkStatus();
}

absl::Status Network::Open(const Admission& admission) {
  FUSECOMM_ASSIGN_OR_RETURN(
      address_, tcp::Address::Own(interfaces_, admission.own_host, settings_.interfaces));
  FUSECOMM_ASSIGN_OR_RETURN(address_.port,
                            runtime_.listener().Port(loopback_is_enough_, settings_.ports));
  // For the progress thread and the buffers, which come when the other ranks can no longer be told.
  FUSECOMM_RETURN_IF_ERROR(CheckSpareAddressSpace(32 * kMiB));
  const auto open = [&](std::string_view purpose, bool encrypt) {
    return std::make_unique<tcp::TcpTransport>(
        runtime_.listener(),
        tcp::Endpoints::Of(admission.job_key, absl::StrCat(absl::Hex(id_), "/", purpose)), rank_,
        topology_.size(), encrypt);
  };
  tcp_ = open("data", settings_.encrypt);
  spare_ = open("regrouping", /*encrypt=*/true);
  if (settings_.backend == BackendChoice::kUcx) return OpenUcx();
  if (settings_.backend == BackendChoice::kAuto && obstacle_.empty())
    own_obstacle_ = OpenUcx().message();
  return absl::OkStatus();
}

std::string Network::Addresses() const {
  WireWriter writer;
  return writer.Text(address_.Encode())
      .Text(ucx_ != nullptr ? ucx_->address() : "")
      .Text(own_obstacle_)
      .bytes();
}

// Whoever hears of a death tells the others, so a few recipients are enough.
void Network::Enlist(const tcp::Directory& directory) {
  constexpr size_t kMostRecipients = 16;
  std::vector<int> elsewhere;
  for (int peer = 0; peer < hosts_.size(); ++peer) {
    if (hosts_.HostOf(peer) != hosts_.HostOf(rank_)) elsewhere.push_back(peer);
  }
  Enlistment enlistment{spare_->endpoints(), rank_};
  const size_t count = std::min(elsewhere.size(), kMostRecipients);
  for (size_t i = 0; i < count; ++i) {
    const int peer = elsewhere[i * elsewhere.size() / count];
    enlistment.recipients.push_back(
        {peer, directory.addresses[peer].port, directory.HostsOf(peer)});
  }
  enlisted_.emplace(runtime_.witness(), enlistment);
}

// Many Ethernet cards are RDMA devices too, on networks that do not carry it. So each host's first
// rank sends to the next host's, in a ring.
std::string Network::TryRdma() {
  constexpr std::chrono::seconds kTimeToAnswer(10);
  constexpr size_t kBytes = 64 * kKiB;  // Several packets, which a wrong MTU would stop.
  if (topology_.LocalRankOf(rank_) != 0) return "";
  const int hosts = topology_.host_count();
  const int next = topology_.leaders()[(topology_.HostOf(rank_) + 1) % hosts];
  const int previous = topology_.leaders()[(topology_.HostOf(rank_) + hosts - 1) % hosts];
  trial_bytes_.resize(2 * kBytes);
  ucx_->Recv(previous, kSignatureChannel, trial_bytes_.data(), kBytes, trial_);
  ucx_->Send(next, kSignatureChannel, trial_bytes_.data() + kBytes, kBytes, trial_);
  for (Deadline deadline(std::min<Duration>(kTimeToAnswer, settings_.timeout / 2));
       trial_.count > 0 && !deadline.passed() && !ucx_->LostAt(next) && !ucx_->LostAt(previous);) {
    if (!ucx_->Progress()) deadline.Sleep(std::chrono::microseconds(100));
  }
  if (trial_.count == 0) return "";
  const int peer = ucx_->CollectiveNeeds(next) ? next : previous;
  const std::string fault = ucx_->FaultOf(peer);
  return absl::StrCat("rank ", peer, " ", fault.empty() ? "does not answer over RDMA" : fault);
}

std::string Network::Introduce(std::span<const std::string> addresses) {
  auto directory = std::make_shared<tcp::Directory>(tcp::Directory{rank_, {}, interfaces_});
  std::vector<std::string> ucx_addresses;
  for (int peer = 0; peer < topology_.size(); ++peer) {
    WireReader reader(addresses[peer]);
    directory->addresses.push_back(tcp::Address::Decode(reader.Text()));
    ucx_addresses.emplace_back(reader.Text());
    NoteObstacle(peer, reader.Text());
  }
  tcp_->Introduce(directory);
  spare_->Introduce(directory);
  Enlist(*directory);
  if (ucx_ == nullptr || !obstacle_.empty()) return "";
  ucx_->Introduce(rank_, std::move(ucx_addresses));
  if (settings_.backend == BackendChoice::kAuto) own_obstacle_ = TryRdma();
  return own_obstacle_;
}

std::shared_ptr<Transport> Network::Choose(std::span<const std::string> obstacles,
                                           const Logger& log) {
  for (int peer = 0; peer < topology_.size(); ++peer) NoteObstacle(peer, obstacles[peer]);
  if (!own_obstacle_.empty()) runtime_.NoteRdmaObstacle(own_obstacle_);
  if (ucx_ != nullptr && obstacle_.empty()) {
    if (const std::string notices = ucx::TakeNotices(); !notices.empty())
      log(LogLevel::kWarning, "UCX: ", notices);
    if (ucx_->context().Has("tcp") && !loopback_is_enough_) {
      log(LogLevel::kWarning,
          "UCX may use its own TCP, which is open to strangers; unset FUSECOMM_BACKEND for ours");
    }
    return std::move(ucx_);
  }
  ucx_ = nullptr;
  if (const std::vector<std::string> devices = ucx::RdmaDevices(); !devices.empty()) {
    log(obstacle_.empty() ? LogLevel::kInfo : LogLevel::kWarning, "RDMA (",
        absl::StrJoin(devices, ", "),
        ") is not used: ", obstacle_.empty() ? "the back end is tcp" : obstacle_);
  }
  return tcp_;
}

}  // namespace fusecomm
