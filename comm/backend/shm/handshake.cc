#include "comm/backend/shm/handshake.h"

#include <array>

#include "comm/os/socket.h"

namespace fusecomm::shm {
namespace {

SocketAddress AddressOf(uint64_t token) {
  return LocalAddress(absl::StrCat("fusecomm-", absl::Hex(token)));
}

absl::Status SendHandles(const Descriptor& socket, int local_rank, const ProcessHandles& handles,
                         Time deadline) {
  return SendDescriptors(socket, local_rank,
                         std::array{handles.doorbell.get(), handles.liveness.get()}, deadline);
}

// Files the handles under the local rank that it names, and returns that rank.
absl::StatusOr<size_t> ReceiveHandles(const Descriptor& socket,
                                      std::vector<ProcessHandles>& processes, Time deadline) {
  FUSECOMM_ASSIGN_OR_RETURN(ReceivedDescriptors received, ReceiveDescriptors(socket, 2, deadline));
  const auto local_rank = static_cast<size_t>(received.label);
  if (local_rank >= processes.size()) return Mismatch("a stranger joined the handshake");
  processes[local_rank] = {.doorbell = std::move(received.descriptors[0]),
                           .liveness = std::move(received.descriptors[1])};
  return local_rank;
}

absl::Status WithRank(int rank, const absl::Status& status) {
  return WithContext(absl::StrCat("sharing memory with rank ", rank), status);
}

absl::Status Welcome(const Descriptor& member, const LocalResources& all, Time deadline) {
  FUSECOMM_RETURN_IF_ERROR(SendDescriptors(member, 0, std::array{all.file.fd()}, deadline));
  for (size_t i = 0; i < all.processes.size(); ++i) {
    FUSECOMM_RETURN_IF_ERROR(SendHandles(member, static_cast<int>(i), all.processes[i], deadline));
  }
  return absl::OkStatus();
}

absl::StatusOr<LocalResources> Lead(const Descriptor& listener, std::span<const int> ranks,
                                    Time deadline) {
  FUSECOMM_ASSIGN_OR_RETURN(SharedFile file, SharedFile::Create());
  LocalResources all{.file = std::move(file),
                     .processes = std::vector<ProcessHandles>(ranks.size())};
  std::vector<Descriptor> members(ranks.size());
  for (size_t joined = 0; joined < ranks.size(); ++joined) {
    FUSECOMM_ASSIGN_OR_RETURN(Descriptor member, Accept(listener));
    if (!member.valid()) return SystemFailure("a local rank's connection has disappeared");
    FUSECOMM_ASSIGN_OR_RETURN(const size_t local_rank,
                              ReceiveHandles(member, all.processes, deadline));
    members[local_rank] = std::move(member);
  }
  for (size_t i = 1; i < ranks.size(); ++i) {
    FUSECOMM_RETURN_IF_ERROR(WithRank(ranks[i], Welcome(members[i], all, deadline)));
  }
  return all;
}

absl::StatusOr<LocalResources> Follow(const Descriptor& leader, size_t size, Time deadline) {
  FUSECOMM_ASSIGN_OR_RETURN(ReceivedDescriptors file, ReceiveDescriptors(leader, 1, deadline));
  LocalResources all{.file = SharedFile(std::move(file.descriptors[0])),
                     .processes = std::vector<ProcessHandles>(size)};
  for (size_t i = 0; i < size; ++i) {
    FUSECOMM_RETURN_IF_ERROR(ReceiveHandles(leader, all.processes, deadline).status());
  }
  return all;
}

}  // namespace

std::shared_ptr<const ProcessHandles> ProcessHandleCache::Share(uint64_t process_id,
                                                                ProcessHandles handles) {
  const MutexLock lock(mutex_);
  std::erase_if(known_, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<const ProcessHandles> shared = known_[process_id].lock();
  if (shared == nullptr)
    known_[process_id] = shared = std::make_shared<ProcessHandles>(std::move(handles));
  return shared;
}

absl::Status Handshake::Open(uint64_t token) {
  FUSECOMM_ASSIGN_OR_RETURN(listener_, Listen(AddressOf(token)));
  return absl::OkStatus();
}

absl::Status Handshake::Offer(uint64_t leader_token, int local_rank, const ProcessHandles& own,
                              Time deadline) {
  FUSECOMM_ASSIGN_OR_RETURN(to_leader_, Connect(AddressOf(leader_token), deadline));
  return SendHandles(to_leader_, local_rank, own, deadline);
}

absl::StatusOr<LocalResources> Handshake::Complete(int local_rank, std::span<const int> ranks,
                                                   Time deadline) {
  // Closed on return, so that a failure here releases those who wait on the other side.
  const Descriptor listener = std::move(listener_);
  const Descriptor to_leader = std::move(to_leader_);
  if (local_rank == 0) return Lead(listener, ranks, deadline);
  absl::StatusOr<LocalResources> all = Follow(to_leader, ranks.size(), deadline);
  if (!all.ok()) return WithRank(ranks[0], all.status());
  return all;
}

}  // namespace fusecomm::shm
