#include "comm/membership/witness_link.h"

#include "comm/os/machine.h"
#include "comm/os/socket.h"

namespace fusecomm {

std::string Enlistment::Encode() const {
  WireWriter writer;
  writer.Text(endpoints.name).Text(endpoints.key.bytes()).Number(rank);
  for (const Recipient& recipient : recipients) {
    writer.Number(recipient.rank).Number(recipient.port).Number(recipient.hosts.size());
    for (const std::string& host : recipient.hosts) writer.Text(host);
  }
  return writer.bytes();
}

std::optional<Enlistment> Enlistment::Decode(std::string_view bytes) {
  WireReader reader(bytes);
  const std::string_view name = reader.Text();
  const std::optional<Key> key = Key::FromBytes(reader.Text());
  if (!key) return std::nullopt;
  Enlistment enlistment{{std::string(name), *key}, static_cast<int>(reader.Number())};
  while (!reader.done()) {
    Recipient recipient{static_cast<int>(reader.Number()), static_cast<int>(reader.Number())};
    for (uint64_t left = reader.Number(); left > 0 && reader.ok(); --left)
      recipient.hosts.emplace_back(reader.Text());
    if (recipient.hosts.empty()) return std::nullopt;
    enlistment.recipients.push_back(std::move(recipient));
  }
  return reader.ok() ? std::optional(std::move(enlistment)) : std::nullopt;
}

absl::Status WitnessLink::Tell(WitnessTopic topic, const std::string& name, std::string_view text) {
  const Time deadline = Now() + std::chrono::seconds(10);
  const MutexLock lock(mutex_);
  if (!std::exchange(has_tried_, true)) {
    // A rank in a container of its own cannot reach its launcher, and goes without.
    if (const std::optional<std::string> address = EnvironmentVariable(kWitnessVariable)) {
      if (absl::StatusOr<Descriptor> socket = Connect(LocalAddress(*address), deadline);
          socket.ok())
        socket_ = PrivateSocket(*std::move(socket));
    }
  }
  if (!socket_.valid() || !failure_.ok()) return failure_;
  const std::string frame =
      WireWriter().Number(static_cast<uint64_t>(topic)).Text(name).Text(text).bytes();
  const absl::Status sent =
      SendAll(socket_.descriptor(), WireWriter().Text(frame).bytes(), deadline);
  // A launcher that is gone can tell nobody anything wrong.
  if (!absl::IsUnavailable(sent)) failure_ = WithContext("telling the launcher", sent);
  return failure_;
}

// If this fails, so does every vote.
Enlisted::Enlisted(WitnessLink& witness, const Enlistment& enlistment)
    : witness_(witness), name_(enlistment.name()) {
  witness_.Tell(WitnessTopic::kEnlist, name_, enlistment.Encode()).IgnoreError();
}

absl::Status Enlisted::RecordVote(Vote vote) {
  if (vote == kVotesElsewhere) Dismiss();
  return witness_.Tell(WitnessTopic::kVote, name_, WireWriter().Number(vote).bytes());
}

}  // namespace fusecomm
