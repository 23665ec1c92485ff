#include "comm/bootstrap/all_gather.h"

#include "comm/bootstrap/key_agreement.h"
#include "comm/core/wire.h"

namespace fusecomm {
namespace {

class AllGatherBootstrap final : public Bootstrap {
 public:
  AllGatherBootstrap(HostAllGather all_gather, const RankInfo& rank_info)
      : Bootstrap(rank_info.rank, rank_info.size, KeyAgreement::FirstAdmission(rank_info)),
        all_gather_(std::move(all_gather)),
        agreement_(rank_info,
                   [this](std::string_view own, Deadline& /*deadline*/) { return Gather(own); }) {}

 private:
  absl::StatusOr<std::vector<std::string>> AllGather(std::string_view own,
                                                     Deadline& deadline) override {
    return std::exchange(has_met_, true) ? agreement_.GatherSigned(own, deadline)
                                         : agreement_.Meet(own, admission_.job_key, deadline);
  }

  // Each rank's `own`, padded to `cell_bytes`.
  absl::StatusOr<std::vector<std::string>> GatherCells(std::string own, size_t cell_bytes) const {
    own.resize(cell_bytes);
    std::string joined(cell_bytes * size(), '\0');
    FUSECOMM_RETURN_IF_ERROR(all_gather_(own, joined));
    std::vector<std::string> cells;
    cells.reserve(size());
    for (int peer = 0; peer < size(); ++peer)
      cells.push_back(joined.substr(peer * cell_bytes, cell_bytes));
    return cells;
  }

  // First the lengths, in a header that is the same in every protocol version.
  absl::StatusOr<std::vector<std::string>> Gather(std::string_view own) const {
    WireWriter header;
    header.Number(kProtocolVersion).Number(size()).Number(rank()).Number(own.size());
    FUSECOMM_ASSIGN_OR_RETURN(const std::vector<std::string> headers,
                              GatherCells(header.bytes(), header.bytes().size()));
    std::vector<size_t> lengths;
    for (int peer = 0; peer < size(); ++peer) {
      WireReader reader(headers[peer]);
      const uint64_t version = reader.Number();
      const uint64_t its_size = reader.Number();
      const uint64_t its_rank = reader.Number();
      lengths.push_back(reader.Number());
      if (its_size == 0 || lengths.back() > kMaxEntryBytes)
        return Mismatch("the host's all-gather has not delivered the bytes of rank ", peer);
      FUSECOMM_RETURN_IF_ERROR(CheckPeer(peer, version, its_size, rank(), size()));
      if (std::cmp_not_equal(its_rank, peer))
        return Mismatch("rank ", peer, " of the host's all-gather claims to be rank ", its_rank);
    }
    FUSECOMM_ASSIGN_OR_RETURN(std::vector<std::string> all,
                              GatherCells(std::string(own), std::ranges::max(lengths)));
    for (int peer = 0; peer < size(); ++peer) all[peer].resize(lengths[peer]);
    return all;
  }

  const HostAllGather all_gather_;
  KeyAgreement agreement_;
  bool has_met_ = false;
};

}  // namespace

std::unique_ptr<Bootstrap> MakeAllGatherBootstrap(HostAllGather all_gather,
                                                  const RankInfo& rank_info) {
  return std::make_unique<AllGatherBootstrap>(std::move(all_gather), rank_info);
}

}  // namespace fusecomm
