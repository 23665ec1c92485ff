#include "comm/init/backends.h"

#include "comm/backend/hierarchical/backend.h"
#include "comm/backend/nccl/backend.h"
#include "comm/backend/shm/out_of_band.h"
#include "comm/backend/ucx/out_of_band.h"
#include "comm/core/wire.h"
#include "comm/init/peer_info.h"

namespace fusecomm {
namespace {

absl::StatusOr<std::unique_ptr<ucx::Worker>> OpenWorker(Runtime& runtime) {
  FUSECOMM_ASSIGN_OR_RETURN(std::shared_ptr<const ucx::Context> context, runtime.UcxContext());
  return ucx::Worker::Create(std::move(context));
}

absl::StatusOr<std::unique_ptr<shm::Host>> OpenHost(Runtime& runtime, shm::Handshake& handshake,
                                                    std::span<const PeerInfo> peers,
                                                    const std::vector<int>& ranks, int local_rank,
                                                    LinkListener& listener, Health& health,
                                                    Time deadline) {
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
    members.push_back({peer.runtime_id, static_cast<int32_t>(peer.pid),
                       topology.HostOf(static_cast<int>(members.size()))});
  }
  return members;
}

}  // namespace

Backends::Backends(Topology topology) : topology_(std::move(topology)) {}
Backends::~Backends() = default;

absl::StatusOr<std::unique_ptr<Backends>> Backends::Create(Runtime& runtime, Bootstrap& bootstrap,
                                                           Settings& settings,
                                                           Dispatcher& dispatcher,
                                                           ControlGroup& group) {
  OperationQueue& queue = dispatcher.QueueFor(MemoryKind::kHost);
  Health& health = dispatcher.health();
  const Time deadline = Now() + settings.timeout;
  const int rank = bootstrap.rank();
  const PeerInfo own = PeerInfo::Own(runtime.id(), settings, rank);
  shm::Handshake handshake;
  FUSECOMM_ASSIGN_OR_RETURN(const std::vector<std::string> encoded,
                            bootstrap.Share(handshake.Open(own.token), own.Encode(), deadline));
  std::vector<PeerInfo> peers;
  std::ranges::transform(encoded, std::back_inserter(peers), PeerInfo::Decode);
  FUSECOMM_ASSIGN_OR_RETURN(const Topology topology, TopologyOf(peers, settings.backend));
  const std::vector<int>& local_ranks = topology.RanksOn(topology.HostOf(rank));
  const int local_rank = topology.LocalRankOf(rank);

  absl::StatusOr<std::unique_ptr<ucx::Worker>> worker = nullptr;
  if (topology.host_count() > 1) worker = OpenWorker(runtime);
  // A failure takes the worker with it, so shrinking needs another.
  absl::StatusOr<std::unique_ptr<ucx::Worker>> spare = nullptr;
  if (topology.host_count() > 1) spare = OpenWorker(runtime);
  WireWriter own_addresses;
  for (const auto* each : {&worker, &spare})
    own_addresses.Text(each->ok() && **each != nullptr ? (**each)->address() : "");
  absl::Status status = worker.status();
  status.Update(spare.status());
  status.Update(handshake.Offer(peers[local_ranks[0]].token, local_rank, runtime.engine().handles(),
                                deadline));
  FUSECOMM_ASSIGN_OR_RETURN(std::vector<std::string> addresses,
                            bootstrap.Share(status, own_addresses.bytes(), deadline));

  absl::StatusOr<std::unique_ptr<shm::Host>> local = OpenHost(
      runtime, handshake, peers, local_ranks, local_rank, queue.listener(), health, deadline);
  absl::StatusOr<std::unique_ptr<StatusBoard>> board =
      local.ok() ? StatusBoard::Open((*local)->segment.file(), topology, rank) : local.status();
  FUSECOMM_RETURN_IF_ERROR(bootstrap.Share(board.status(), "", deadline).status());
  (*board)->Publish(peers[0].token, settings.is_group, MembersOf(peers, topology));
  dispatcher.monitor().Connect(*std::move(board));

  std::unique_ptr<Backends> backends(new Backends(topology));
  backends->local_ = *std::move(local);
  std::vector<std::string> spare_addresses;
  for (std::string& both : addresses) {
    WireReader reader(both);
    const std::string first(reader.Text());
    spare_addresses.emplace_back(reader.Text());
    both = first;
  }
  if (*spare != nullptr) {
    (*spare)->Introduce(rank, spare_addresses);
    backends->channel_ = ucx::MakeOutOfBandChannel(*std::move(spare), rank, bootstrap.size());
  }
  if (*worker == nullptr) {
    backends->host_ = std::make_unique<shm::SharedMemoryBackend>(*backends->local_);
    dispatcher.Connect(backends->local_->local_peers);
  } else {
    (*worker)->Introduce(rank, addresses);
    auto across = std::make_unique<hierarchical::HierarchicalBackend>(
        rank, topology, *backends->local_, *std::move(worker), queue.listener(), health);
    dispatcher.Connect(across->detector());
    backends->host_ = std::move(across);
  }
  queue.Connect(*backends->host_);

  if (settings.local_rank < 0) settings.local_rank = local_rank;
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
  return channel_ != nullptr ? std::move(channel_) : shm::MakeOutOfBandChannel(*local_);
}

}  // namespace fusecomm
