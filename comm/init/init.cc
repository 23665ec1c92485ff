#include "comm/init/init.h"

#include <set>

#include "comm/backend/hierarchical/backend.h"
#include "comm/backend/shm/backend.h"
#include "comm/backend/ucx/out_of_band.h"
#include "comm/core/wire.h"

namespace fusecomm {
namespace {

// How a rank introduces itself.
struct PeerInfo {
  uint64_t runtime_id;
  uint64_t token;
  std::string shared_settings;  // Pairs of a name and a value, on which ranks must agree.
  std::string host;
  std::string kernel;
  std::string cores;  // One bit each.
  uint64_t quota_millicores;

  std::string Encode() const {
    WireWriter writer;
    writer.Number(runtime_id).Number(token).Text(shared_settings);
    return writer.Text(host).Text(kernel).Text(cores).Number(quota_millicores).bytes();
  }
  static PeerInfo Decode(std::string_view bytes) {
    WireReader reader(bytes);
    return {reader.Number(),
            reader.Number(),
            std::string(reader.Text()),
            std::string(reader.Text()),
            std::string(reader.Text()),
            std::string(reader.Text()),
            reader.Number()};
  }
};

std::string SharedSettings(const Settings& settings) {
  WireWriter writer;
  writer.Text("the back end").Text(Name(settings.backend));
  writer.Text("SHARP").Text(sharp::kModeNames[static_cast<size_t>(settings.sharp)]);
  writer.Text("reproducible mode").Text(settings.reproducible ? "on" : "off");
  return writer.Text("comparing GPU calls").Text(settings.compare_gpu_calls ? "on" : "off").bytes();
}

absl::Status CompareSettings(size_t rank, WireReader theirs, WireReader first) {
  while (!first.done()) {
    const std::string_view name = first.Text();
    theirs.Text();
    const std::string_view usual = first.Text();
    if (const std::string_view odd = theirs.Text(); odd != usual) {
      return Mismatch("ranks disagree on ", name, ": rank ", rank, " has ", odd, "; rank 0 has ",
                      usual);
    }
  }
  return absl::OkStatus();
}

PeerInfo OwnInfo(const Runtime& runtime, const Settings& settings, int rank) {
  PeerInfo info{.runtime_id = runtime.id(),
                .token = RandomIdentity(),
                .shared_settings = SharedSettings(settings),
                .host = settings.backend == BackendChoice::kUcx
                            ? absl::StrCat(rank)
                            : absl::StrCat(SharingIdentity(), "/", settings.host_name),
                .kernel = KernelIdentity(),
                .quota_millicores = static_cast<uint64_t>(CoreQuota().value_or(1e9) * 1000)};
  for (const int core : AllowedCores()) {
    info.cores.resize(core / 8 + 1);
    info.cores.back() = static_cast<char>(info.cores.back() | 1 << core % 8);
  }
  return info;
}

// Whether the ranks under `kernel` outnumber the cores that they have between them.
bool IsCrowded(std::span<const PeerInfo> peers, std::string_view kernel) {
  std::set<size_t> cores;
  size_t ranks = 0;
  uint64_t quota_millicores = 0;
  for (const PeerInfo& info : peers) {
    if (info.kernel != kernel) continue;
    ++ranks;
    quota_millicores = std::max(quota_millicores, info.quota_millicores);
    for (size_t core = 0; core < info.cores.size() * 8; ++core) {
      if ((info.cores[core / 8] >> core % 8 & 1) != 0) cores.insert(core);
    }
  }
  return ranks > std::min(cores.size(), quota_millicores / 1000);
}

absl::StatusOr<Topology> TopologyOf(std::span<const PeerInfo> peers, BackendChoice backend) {
  std::vector<std::string> hosts;
  for (const PeerInfo& info : peers) {
    FUSECOMM_RETURN_IF_ERROR(CompareSettings(hosts.size(), WireReader(info.shared_settings),
                                             WireReader(peers[0].shared_settings)));
    hosts.push_back(info.host);
  }
  Topology topology(hosts);
  if (backend == BackendChoice::kShm && topology.host_count() > 1) {
    return Invalid("the back end is shm, but rank ", topology.RanksOn(1)[0],
                   " cannot share memory with rank 0: it is on another host, in another network "
                   "namespace or of another user; use auto");
  }
  if (topology.most_on_a_host() > shm::kMaxLocalRanks) {
    return Invalid(topology.most_on_a_host(), " ranks share a host; the limit is ",
                   shm::kMaxLocalRanks);
  }
  return topology;
}

absl::StatusOr<std::unique_ptr<ucx::Worker>> OpenWorker(Runtime& runtime) {
  FUSECOMM_ASSIGN_OR_RETURN(std::shared_ptr<const ucx::Context> context, runtime.UcxContext());
  return ucx::Worker::Create(std::move(context));
}

absl::StatusOr<std::unique_ptr<shm::Host>> OpenHost(Runtime& runtime, shm::Handshake& handshake,
                                                    std::span<const PeerInfo> peers,
                                                    const std::vector<int>& ranks, int local_rank,
                                                    OperationQueue& queue, Time deadline) {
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
  FUSECOMM_ASSIGN_OR_RETURN(shm::Segment segment,
                            shm::Segment::Open(std::move(resources.file), local_rank,
                                               static_cast<int>(ranks.size()), crowded));
  return std::make_unique<shm::Host>(std::move(segment), ranks, std::move(processes),
                                     queue.listener(), queue.health());
}

}  // namespace

absl::StatusOr<Connection> Connect(Runtime& runtime, Bootstrap& bootstrap, const Settings& settings,
                                   OperationQueue& queue) {
  const Time deadline = Now() + settings.timeout;
  const int rank = bootstrap.rank();
  const PeerInfo own = OwnInfo(runtime, settings, rank);
  shm::Handshake handshake;
  FUSECOMM_ASSIGN_OR_RETURN(const std::vector<std::string> encoded,
                            bootstrap.Share(handshake.Open(own.token), own.Encode(), deadline));
  std::vector<PeerInfo> peers;
  std::ranges::transform(encoded, std::back_inserter(peers), PeerInfo::Decode);
  FUSECOMM_ASSIGN_OR_RETURN(Topology topology, TopologyOf(peers, settings.backend));
  const std::vector<int> local_ranks = topology.RanksOn(topology.HostOf(rank));
  const int local_rank = topology.LocalRankOf(rank);

  absl::StatusOr<std::unique_ptr<ucx::Worker>> worker = nullptr;
  if (topology.host_count() > 1) worker = OpenWorker(runtime);
  // A failure takes the worker with it, so shrinking needs another.
  absl::StatusOr<std::unique_ptr<ucx::Worker>> spare = nullptr;
  if (topology.host_count() > 1 && !settings.is_group) spare = OpenWorker(runtime);
  WireWriter own_addresses;
  for (const auto* each : {&worker, &spare})
    own_addresses.Text(each->ok() && **each != nullptr ? (**each)->address() : "");
  absl::Status status = worker.status();
  status.Update(spare.status());
  status.Update(handshake.Offer(peers[local_ranks[0]].token, local_rank, runtime.engine().handles(),
                                deadline));
  FUSECOMM_ASSIGN_OR_RETURN(std::vector<std::string> addresses,
                            bootstrap.Share(status, own_addresses.bytes(), deadline));

  absl::StatusOr<std::unique_ptr<shm::Host>> local =
      OpenHost(runtime, handshake, peers, local_ranks, local_rank, queue, deadline);
  FUSECOMM_RETURN_IF_ERROR(bootstrap.Share(local.status(), "", deadline).status());

  Connection connection{.topology = std::move(topology), .local = *std::move(local)};
  std::vector<std::string> spare_addresses;
  for (std::string& both : addresses) {
    WireReader reader(both);
    const std::string first(reader.Text());
    spare_addresses.emplace_back(reader.Text());
    both = first;
  }
  if (*spare != nullptr) {
    (*spare)->Introduce(rank, std::move(spare_addresses));
    connection.channel = ucx::MakeOutOfBandChannel(*std::move(spare), rank, bootstrap.size());
  }
  if (*worker == nullptr) {
    connection.backend = shm::MakeBackend(*connection.local);
  } else {
    (*worker)->Introduce(rank, std::move(addresses));
    connection.backend =
        hierarchical::MakeBackend(rank, connection.topology, *connection.local, *std::move(worker),
                                  queue.listener(), queue.health());
  }
  return connection;
}

}  // namespace fusecomm
