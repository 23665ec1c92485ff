#include "comm/init/peer_info.h"

#include <set>

#include "comm/backend/shm/segment.h"
#include "comm/core/wire.h"
#include "comm/os/machine.h"
#include "comm/transport/tcp/address.h"
#include "comm/transport/ucx/defaults.h"
#include "comm/transport/ucx/rdma_devices.h"

namespace fusecomm {
namespace {

std::string SharedSettings(const Settings& settings) {
  WireWriter writer;
  writer.Text("the back end").Text(Name(settings.backend));
  writer.Text("FUSECOMM_ENCRYPT").Text(settings.encrypt ? "on" : "off");
  writer.Text("the urgent lane").Text(settings.urgent_lane ? "on" : "off");
  writer.Text("SHARP").Text(Name(settings.sharp));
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

}  // namespace

std::string PeerInfo::Encode() const {
  WireWriter writer;
  writer.Number(runtime_id).Number(token).Text(shared_settings);
  return writer.Text(host)
      .Text(kernel)
      .Text(cores)
      .Number(quota_millicores)
      .Text(ucx_segments)
      .Number(std::bit_cast<uint64_t>(process))
      .Number(network)
      .Text(rdma_obstacle)
      .bytes();
}

PeerInfo PeerInfo::Decode(std::string_view bytes) {
  WireReader reader(bytes);
  const auto text = [&] { return std::string(reader.Text()); };
  return {reader.Number(), reader.Number(), text(),
          text(),          text(),          text(),
          reader.Number(), text(),          std::bit_cast<ProcessId>(reader.Number()),
          reader.Number(), text()};
}

PeerInfo PeerInfo::Own(const Runtime& runtime, const Settings& settings) {
  PeerInfo info{.runtime_id = runtime.id(),
                .token = RandomIdentity(),
                .shared_settings = SharedSettings(settings),
                .host = absl::StrCat(SharingIdentity(), "/", settings.host_name),
                .kernel = KernelIdentity(),
                .quota_millicores = static_cast<uint64_t>(CoreQuota().value_or(1e9) * 1000),
                .ucx_segments = settings.backend == BackendChoice::kUcx ? ucx::SegmentSizes() : "",
                .process = ProcessId::Own(),
                .network = tcp::OwnNetwork(),
                .rdma_obstacle = runtime.rdma_obstacle()};
  if (info.rdma_obstacle.empty()) info.rdma_obstacle = ucx::CheckRdmaDevices().message();
  for (const int core : AllowedCores()) {
    info.cores.resize(core / 8 + 1);
    info.cores.back() = static_cast<char>(info.cores.back() | 1 << core % 8);
  }
  return info;
}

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

Topology HostsOf(std::span<const PeerInfo> peers) {
  std::vector<std::string> hosts;
  for (const PeerInfo& info : peers) hosts.push_back(info.host);
  return Topology(hosts);
}

absl::StatusOr<Topology> TopologyOf(std::span<const PeerInfo> peers, BackendChoice backend) {
  std::vector<std::string> hosts;
  for (const PeerInfo& info : peers) {
    FUSECOMM_RETURN_IF_ERROR(CompareSettings(hosts.size(), WireReader(info.shared_settings),
                                             WireReader(peers[0].shared_settings)));
    const bool is_alone = backend == BackendChoice::kUcx || backend == BackendChoice::kTcp;
    hosts.push_back(is_alone ? absl::StrCat(hosts.size()) : info.host);
  }
  Topology topology(hosts);
  if (backend == BackendChoice::kShm && topology.host_count() > 1) {
    return Invalid("the back end is shm, but rank ", topology.RanksOn(1)[0],
                   " cannot share memory with rank 0: it is on another host, in another network "
                   "namespace or of another user; use auto");
  }
  for (size_t rank = 1; rank < peers.size() && topology.host_count() > 1; ++rank) {
    if (peers[rank].ucx_segments == peers[0].ucx_segments) continue;
    return Mismatch("ranks disagree on UCX's segments: rank ", rank, " has ",
                    peers[rank].ucx_segments, "; rank 0 has ", peers[0].ucx_segments);
  }
  if (const int most = HostsOf(peers).most_on_a_host(); most > shm::kMaxLocalRanks) {
    return Invalid(most, " ranks share a host; the limit is ", shm::kMaxLocalRanks);
  }
  return topology;
}

}  // namespace fusecomm
