#include "comm/membership/witness.h"

#include <array>

#include "comm/core/numbers.h"
#include "comm/os/machine.h"

namespace fusecomm {

absl::StatusOr<Witness> Witness::Open() {
  Witness witness;
  witness.address_ = absl::StrCat("fusecomm-witness-", absl::Hex(RandomIdentity()));
  FUSECOMM_ASSIGN_OR_RETURN(Descriptor listener, Listen(LocalAddress(witness.address_)));
  witness.listener_ = PrivateSocket(std::move(listener));
  return witness;
}

void Witness::NoteHosts(const Enlistment& enlistment) {
  constexpr size_t kMostHosts = 32;
  for (const Enlistment::Recipient& recipient : enlistment.recipients) {
    std::erase(other_hosts_, recipient.hosts[0]);
    other_hosts_.insert(other_hosts_.begin(), recipient.hosts[0]);
  }
  other_hosts_.resize(std::min(other_hosts_.size(), kMostHosts));
}

void Witness::ReportEnd(const Member& member) {
  constexpr std::chrono::minutes kTimeToDeliver(30);
  const Enlistment& ended = member.enlistment;
  const tcp::Hello word{static_cast<uint64_t>(ended.rank), member.last_vote};
  for (const Enlistment::Recipient& recipient : ended.recipients) {
    reports_.push_back(
        {{recipient.hosts, recipient.port, ended.endpoints.OfRank(recipient.rank), word},
         Now() + kTimeToDeliver});
  }
}

void Witness::Handle(Process& process, std::string_view frame) {
  WireReader reader(frame);
  const auto topic = static_cast<WitnessTopic>(reader.Number());
  const std::string name(reader.Text());
  const std::string_view text = reader.Text();
  const auto member = process.members.find(name);
  if (topic == WitnessTopic::kGiveUp) {
    has_job_given_up_ = true;
  } else if (topic == WitnessTopic::kEnlist) {
    std::optional<Enlistment> enlistment = Enlistment::Decode(text);
    if (!enlistment) return;
    NoteHosts(*enlistment);
    process.members.emplace(name, Member{*std::move(enlistment)});
  } else if (member == process.members.end()) {
    return;
  } else if (topic == WitnessTopic::kVote) {
    member->second.last_vote = WireReader(text).Number();
  } else {
    if (topic == WitnessTopic::kEnd) ReportEnd(member->second);
    process.members.erase(member);
  }
}

bool Witness::Read(Process& process) {
  for (std::array<char, 16384> chunk;;) {
    const ssize_t bytes = recv(process.socket.fd(), chunk.data(), chunk.size(), 0);
    if (bytes < 0) return errno == EAGAIN || errno == EINTR;
    if (bytes == 0) break;
    process.buffer.append(chunk.data(), bytes);
    for (;;) {
      const absl::StatusOr<std::optional<std::string>> frame = TakeFrame(process.buffer, kMiB);
      if (!frame.ok()) return false;
      if (!frame->has_value()) break;
      Handle(process, **frame);
    }
  }
  // Only this end shows that every vote has been read.
  for (const auto& [name, member] : process.members) ReportEnd(member);
  return false;
}

void Witness::Advance() {
  for (;;) {
    absl::StatusOr<Descriptor> accepted = Accept(listener_.descriptor());
    can_accept_ = accepted.ok();
    if (!accepted.ok() || !accepted->valid()) break;
    processes_.push_back({PrivateSocket(*std::move(accepted))});
  }
  processes_.remove_if([this](Process& process) { return !Read(process); });
  reports_.remove_if([](Report& report) {
    const absl::StatusOr<std::unique_ptr<TlsStream>> told = report.dialer.Advance();
    return told.ok() ? *told != nullptr || Now() > report.give_up_at : true;
  });
}

Time Witness::AddAwaited(std::vector<pollfd>& descriptors) const {
  if (can_accept_) descriptors.push_back({.fd = listener_.fd(), .events = POLLIN});
  for (const Process& process : processes_)
    descriptors.push_back({.fd = process.socket.fd(), .events = POLLIN});
  Time until = Time::max();
  for (const Report& report : reports_)
    until = std::min(until, report.dialer.AddAwaited(descriptors));
  return until;
}

}  // namespace fusecomm
