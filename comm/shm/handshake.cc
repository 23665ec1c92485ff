#include "comm/shm/handshake.h"

#include <array>

#include "comm/os/socket.h"

namespace fusecomm::shm {
namespace {

SocketAddress AddressOf(uint64_t token) {
  return LocalAddress(absl::StrCat("fusecomm-", absl::Hex(token)));
}

absl::Status SendContact(const Descriptor& socket, int local_rank, const Contact& contact,
                         Time deadline) {
  return SendDescriptors(socket, local_rank,
                         std::array{contact.doorbell.get(), contact.liveness.get()}, deadline);
}

// Files the contact under the local rank that it names, and returns that rank.
absl::StatusOr<size_t> ReceiveContact(const Descriptor& socket, std::vector<Contact>& contacts,
                                      Time deadline) {
  FUSECOMM_ASSIGN_OR_RETURN(ReceivedDescriptors received, ReceiveDescriptors(socket, 2, deadline));
  const auto local_rank = static_cast<size_t>(received.label);
  if (local_rank >= contacts.size()) return Mismatch("a stranger joined the handshake");
  contacts[local_rank] = {.doorbell = std::move(received.descriptors[0]),
                          .liveness = std::move(received.descriptors[1])};
  return local_rank;
}

absl::Status WithRank(int rank, const absl::Status& status) {
  return WithContext(absl::StrCat("sharing memory with rank ", rank), status);
}

absl::Status Welcome(const Descriptor& member, const Neighbourhood& all, Time deadline) {
  FUSECOMM_RETURN_IF_ERROR(SendDescriptors(member, 0, std::array{all.file.fd()}, deadline));
  for (size_t i = 0; i < all.contacts.size(); ++i) {
    FUSECOMM_RETURN_IF_ERROR(SendContact(member, static_cast<int>(i), all.contacts[i], deadline));
  }
  return absl::OkStatus();
}

absl::StatusOr<Neighbourhood> Lead(const Descriptor& listener, std::span<const int> ranks,
                                   Time deadline) {
  FUSECOMM_ASSIGN_OR_RETURN(SharedFile file, SharedFile::Create());
  Neighbourhood all{.file = std::move(file), .contacts = std::vector<Contact>(ranks.size())};
  std::vector<Descriptor> members(ranks.size());
  for (size_t joined = 0; joined < ranks.size(); ++joined) {
    FUSECOMM_ASSIGN_OR_RETURN(Descriptor member, Accept(listener));
    if (!member.valid()) return SystemFailure("a local rank's connection has disappeared");
    FUSECOMM_ASSIGN_OR_RETURN(const size_t local_rank,
                              ReceiveContact(member, all.contacts, deadline));
    members[local_rank] = std::move(member);
  }
  for (size_t i = 1; i < ranks.size(); ++i) {
    FUSECOMM_RETURN_IF_ERROR(WithRank(ranks[i], Welcome(members[i], all, deadline)));
  }
  return all;
}

absl::StatusOr<Neighbourhood> Follow(const Descriptor& leader, size_t size, Time deadline) {
  FUSECOMM_ASSIGN_OR_RETURN(ReceivedDescriptors file, ReceiveDescriptors(leader, 1, deadline));
  Neighbourhood all{.file = SharedFile(std::move(file.descriptors[0])),
                    .contacts = std::vector<Contact>(size)};
  for (size_t i = 0; i < size; ++i) {
    FUSECOMM_RETURN_IF_ERROR(ReceiveContact(leader, all.contacts, deadline).status());
  }
  return all;
}

}  // namespace

std::shared_ptr<const Contact> ContactBook::Share(uint64_t process_id, Contact contact) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(known_, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<const Contact> shared = known_[process_id].lock();
  if (shared == nullptr)
    known_[process_id] = shared = std::make_shared<Contact>(std::move(contact));
  return shared;
}

absl::Status Handshake::Open(uint64_t token) {
  FUSECOMM_ASSIGN_OR_RETURN(listener_, Listen(AddressOf(token)));
  return absl::OkStatus();
}

absl::Status Handshake::Offer(uint64_t leader_token, int local_rank, const Contact& own,
                              Time deadline) {
  FUSECOMM_ASSIGN_OR_RETURN(to_leader_, Connect(AddressOf(leader_token), deadline));
  return SendContact(to_leader_, local_rank, own, deadline);
}

absl::StatusOr<Neighbourhood> Handshake::Complete(int local_rank, std::span<const int> ranks,
                                                  Time deadline) {
  // Closed on return, so that a failure here releases those who wait on the other side.
  const Descriptor listener = std::move(listener_);
  const Descriptor to_leader = std::move(to_leader_);
  if (local_rank == 0) return Lead(listener, ranks, deadline);
  absl::StatusOr<Neighbourhood> all = Follow(to_leader, ranks.size(), deadline);
  if (!all.ok()) return WithRank(ranks[0], all.status());
  return all;
}

}  // namespace fusecomm::shm
