#include "comm/init/peer_info.h"

#include <set>

#include "comm/backend/shm/segment.h"
#include "comm/backend/ucx/context.h"
#include "comm/core/wire.h"
#include "comm/os/machine.h"

namespace fusecomm {
namespace {

std::string SharedSettings(const Settings& settings) {
  WireWriter writer;
  writer.Text("the back end").Text(Name(settings.backend));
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
      .Number(pid)
      .bytes();
}

PeerInfo PeerInfo::Decode(std::string_view bytes) {
  WireReader reader(bytes);
  const auto text = [&] { return std::string(reader.Text()); };
  return {reader.Number(), reader.Number(), text(), text(),         text(),
          text(),          reader.Number(), text(), reader.Number()};
}

PeerInfo PeerInfo::Own(uint64_t runtime_id, const Settings& settings, int rank) {
  PeerInfo info{.runtime_id = runtime_id,
                .token = RandomIdentity(),
                .shared_settings = SharedSettings(settings),
                .host = settings.backend == BackendChoice::kUcx
                            ? absl::StrCat(rank)
                            : absl::StrCat(SharingIdentity(), "/", settings.host_name),
                .kernel = KernelIdentity(),
                .quota_millicores = static_cast<uint64_t>(CoreQuota().value_or(1e9) * 1000),
                .ucx_segments = ucx::SegmentSizes(),
                .pid = static_cast<uint64_t>(getpid())};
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
  for (size_t rank = 1; rank < peers.size() && topology.host_count() > 1; ++rank) {
    if (peers[rank].ucx_segments == peers[0].ucx_segments) continue;
    return Mismatch("ranks disagree on UCX's segments: rank ", rank, " has ",
                    peers[rank].ucx_segments, "; rank 0 has ", peers[0].ucx_segments);
  }
  if (topology.most_on_a_host() > shm::kMaxLocalRanks) {
    return Invalid(topology.most_on_a_host(), " ranks share a host; the limit is ",
                   shm::kMaxLocalRanks);
  }
  return topology;
}

}  // namespace fusecomm
