#include "comm/init/backends.h"

#include "comm/backend/hierarchical/backend.h"
#include "comm/backend/hierarchical/out_of_band.h"
#include "comm/backend/nccl/backend.h"
#include "comm/backend/shm/out_of_band.h"
#include "comm/init/peer_info.h"

namespace fusecomm {
namespace {

absl::StatusOr<std::unique_ptr<shm::Host>> OpenHost(Runtime& runtime, shm::Handshake& handshake,
                                                    std::span<const PeerInfo> peers,
                                                    const Topology& topology, int rank,
                                                    LinkListener& listener, Health& health,
                                                    Time deadline) {
  const std::vector<int>& ranks = topology.RanksOn(topology.HostOf(rank));
  const int local_rank = topology.LocalRankOf(rank);
  FUSECOMM_ASSIGN_OR_RETURN(shm::LocalResources resources,
                            handshake.Complete(local_rank, ranks, deadline));
  std::vector<std::shared_ptr<const ProcessHandles>> processes;
  processes.reserve(ranks.size());
  for (size_t i = 0; i < ranks.size(); ++i) {
    processes.push_back(
        runtime.processes().Share(peers[ranks[i]].runtime_id, std::move(resources.processes[i])));
  }
  const bool crowded = IsCrowded(peers, peers[ranks[0]].kernel);
  if (crowded) runtime.engine().NoteCrowded();
  FUSECOMM_ASSIGN_OR_RETURN(
      shm::Segment segment,
      shm::Segment::Open(std::move(resources.file), BoardLayout{peers.size(), ranks.size()}.end(),
                         local_rank, static_cast<int>(ranks.size()), crowded));
  return std::make_unique<shm::Host>(std::move(segment), ranks, std::move(processes), listener,
                                     health);
}

std::vector<BoardLayout::Member> MembersOf(std::span<const PeerInfo> peers,
                                           const Topology& topology) {
  std::vector<BoardLayout::Member> members;
  for (const PeerInfo& peer : peers) {
    members.push_back(
        {peer.runtime_id, peer.process, topology.HostOf(static_cast<int>(members.size()))});
  }
  return members;
}

}  // namespace

Backends::Backends(Topology topology, Admission admission, const Health& health)
    : topology_(std::move(topology)), admission_(std::move(admission)), health_(health) {}

Backends::~Backends() {
  if (across_ != nullptr && health_.ok() && !channel_taken_) network_->enlisted().Dismiss();
}

absl::StatusOr<std::unique_ptr<Backends>> Backends::Create(Runtime& runtime, Bootstrap& bootstrap,
                                                           Settings& settings,
                                                           Dispatcher& dispatcher,
                                                           ControlGroup& group) {
  OperationQueue& queue = dispatcher.QueueFor(MemoryKind::kHost);
  Health& health = dispatcher.health();
  Deadline deadline(settings.timeout);
  const int rank = bootstrap.rank();
  const PeerInfo own = PeerInfo::Own(runtime, settings);
  const bool is_kept_apart =
      settings.backend == BackendChoice::kTcp || settings.backend == BackendChoice::kUcx;
  shm::Handshake handshake;
  shm::Handshake among_siblings;
  absl::Status status = handshake.Open(own.token);
  if (is_kept_apart) status.Update(among_siblings.Open(~own.token));
  FUSECOMM_ASSIGN_OR_RETURN(const std::vector<std::string> encoded,
                            bootstrap.Share(status, own.Encode(), deadline));
  std::vector<PeerInfo> peers;
  std::ranges::transform(encoded, std::back_inserter(peers), PeerInfo::Decode);
  FUSECOMM_ASSIGN_OR_RETURN(const Topology topology, TopologyOf(peers, settings.backend));
  const Topology hosts = HostsOf(peers);
  std::unique_ptr<Backends> backends(new Backends(topology, bootstrap.admission(), health));

  if (topology.host_count() > 1) {
    backends->network_ = std::make_unique<Network>(runtime, settings, peers, topology, rank);
    status = backends->network_->Open(bootstrap.admission());
  }
  Network* const network = backends->network_.get();
  const auto offer = [&](shm::Handshake& each, const Topology& among, uint64_t token_mask) {
    const PeerInfo& leader = peers[among.leaders()[among.HostOf(rank)]];
    return each.Offer(leader.token ^ token_mask, among.LocalRankOf(rank),
                      runtime.engine().handles(), deadline.at());
  };
  status.Update(offer(handshake, topology, 0));
  if (is_kept_apart) status.Update(offer(among_siblings, hosts, ~uint64_t{0}));
  FUSECOMM_ASSIGN_OR_RETURN(
      const std::vector<std::string> addresses,
      bootstrap.Share(status, network != nullptr ? network->Addresses() : "", deadline));

  const auto open = [&](shm::Handshake& each, const Topology& among,
                        std::unique_ptr<shm::Host>& host) {
    FUSECOMM_ASSIGN_OR_RETURN(
        host, OpenHost(runtime, each, peers, among, rank, queue.listener(), health, deadline.at()));
    return absl::OkStatus();
  };
  status = open(handshake, topology, backends->local_);
  if (is_kept_apart) status.Update(open(among_siblings, hosts, backends->siblings_));
  absl::StatusOr<std::unique_ptr<StatusBoard>> board =
      status.ok() ? StatusBoard::Open(backends->local_->segment.file(), topology, rank) : status;
  FUSECOMM_ASSIGN_OR_RETURN(
      const std::vector<std::string> obstacles,
      bootstrap.Share(board.status(), network != nullptr ? network->Introduce(addresses) : "",
                      deadline));
  (*board)->Publish(peers[0].token, settings.is_group, MembersOf(peers, topology));
  dispatcher.monitor().Connect(*std::move(board));

  if (network == nullptr) {
    backends->host_ = std::make_unique<shm::SharedMemoryBackend>(*backends->local_);
    dispatcher.Connect(backends->local_->local_peers);
  } else {
    auto across = std::make_unique<hierarchical::HierarchicalBackend>(
        rank, topology, *backends->local_, network->Choose(obstacles, dispatcher.monitor().log),
        queue.listener(), health);
    dispatcher.Connect(across->detector());
    backends->across_ = across.get();
    backends->host_ = std::move(across);
  }
  queue.Connect(*backends->host_);

  if (settings.local_rank < 0) settings.local_rank = topology.LocalRankOf(rank);
  const auto meanwhile = [&engine = runtime.engine(), &dispatcher] {
    engine.Poll();
    return dispatcher.is_open() ? absl::OkStatus()
                                : Error(absl::StatusCode::kAborted, "the communicator has failed");
  };
  backends->nccl_ = std::make_unique<nccl::NcclBackend>(
      group, backends->topology_, runtime.engine(), health,
      nccl::Options{settings.gpu, settings.local_rank, settings.reproducible,
                    settings.progress_thread, settings.timeout, meanwhile});
  dispatcher.QueueFor(MemoryKind::kDevice).Connect(*backends->nccl_);
  return backends;
}

absl::Status Backends::RequestSharp(sharp::Mode mode, sharp::Use use) {
  return nccl_->RequestSharp(mode, use);
}
sharp::Report Backends::sharp() const { return nccl_->sharp(); }

void Backends::NoteReplaced() { nccl_->LowerFailureFlag(); }

absl::StatusOr<std::unique_ptr<OutOfBandChannel>> Backends::TakeOutOfBandChannel() {
  if (channel_taken_) return Invalid("the communicator has shrunk or grown already");
  channel_taken_ = true;
  if (across_ == nullptr) return shm::MakeOutOfBandChannel(*local_);
  return hierarchical::MakeOutOfBandChannel(
      network_->TakeSpare(), (siblings_ != nullptr ? siblings_ : local_)->local_peers,
      network_->enlisted(), *across_);
}

}  // namespace fusecomm
