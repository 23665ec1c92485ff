#include "comm/bootstrap/bootstrap.h"

#include "comm/core/wire.h"

namespace fusecomm {

absl::StatusOr<std::vector<std::string>> Bootstrap::Share(const absl::Status& status,
                                                          std::string_view text, Time deadline) {
  FUSECOMM_ASSIGN_OR_RETURN(std::vector<std::string> all,
                            AllGather(WireWriter().Status(status).Text(text).bytes(), deadline));
  absl::Status symptom;
  for (size_t rank = 0; rank < all.size(); ++rank) {
    WireReader reader(all[rank]);
    const absl::Status theirs = WithContext(absl::StrCat("rank ", rank), reader.Status());
    // Losing a peer may only follow from that peer's own failure.
    if (!theirs.ok() && !absl::IsUnavailable(theirs)) return theirs;
    symptom.Update(theirs);
    all[rank] = std::string(reader.Text());
  }
  FUSECOMM_RETURN_IF_ERROR(symptom);
  return all;
}

absl::Status Bootstrap::CheckPeer(uint64_t peer, uint64_t version, uint64_t size) const {
  if (version != kProtocolVersion) {
    return Mismatch("ranks disagree on the protocol version: rank ", peer, " has ", version,
                    "; rank ", rank_, " has ", kProtocolVersion, ". Use one fusecomm release");
  }
  if (size != static_cast<uint64_t>(size_)) {
    return Mismatch("ranks disagree on the world size: rank ", peer, " has ", size, "; rank ",
                    rank_, " has ", size_);
  }
  return absl::OkStatus();
}

}  // namespace fusecomm
