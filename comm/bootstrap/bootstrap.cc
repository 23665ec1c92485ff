#include "comm/bootstrap/bootstrap.h"

#include "comm/core/wire.h"

namespace fusecomm {

absl::StatusOr<std::vector<std::string>> Bootstrap::Share(const absl::Status& status,
                                                          std::string_view text,
                                                          Deadline& deadline) {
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

std::string EncodeTable(const std::vector<std::string>& entries) {
  WireWriter table;
  table.Status(absl::OkStatus());
  for (const std::string& entry : entries) table.Text(entry);
  return table.bytes();
}

absl::StatusOr<std::vector<std::string>> DecodeTable(std::string_view frame, int size) {
  WireReader reader(frame);
  FUSECOMM_RETURN_IF_ERROR(reader.Status());
  std::vector<std::string> entries(size);
  for (std::string& entry : entries) entry = reader.Text();
  return entries;
}

absl::Status Admission::SetKey(std::string_view bytes) {
  const std::optional<Key> key = Key::FromBytes(bytes);
  if (!key) return Mismatch("another rank sent a malformed key");
  job_key = *key;
  return absl::OkStatus();
}

absl::Status CheckPeer(uint64_t peer, uint64_t version, uint64_t size, int rank, int own_size) {
  if (version != kProtocolVersion) {
    return Mismatch("ranks disagree on the protocol version: rank ", peer, " has ", version,
                    "; rank ", rank, " has ", kProtocolVersion, ". Use one fusecomm release");
  }
  if (size != static_cast<uint64_t>(own_size)) {
    return Mismatch("ranks disagree on the world size: rank ", peer, " has ", size, "; rank ", rank,
                    " has ", own_size);
  }
  return absl::OkStatus();
}

}  // namespace fusecomm
