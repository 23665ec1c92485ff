#include "tests/doubles/wire.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <set>
#include <utility>

#include "tests/doubles/device.h"

namespace fusecomm::doubles {

struct Wire::Connection {
  std::atomic<bool> full;
  std::array<std::atomic<bool>, 2> offered;
  size_t message_bytes;
  size_t signature;
  std::array<std::byte, 4 << 20> chunk;
};

struct Wire::Shared {
  std::atomic<int> joined;
  std::array<size_t, kMostRanks> hosts;
  std::array<std::atomic<bool>, kMostRanks> aborted;
  std::array<std::atomic<bool>, kMostRanks> closing;
  std::atomic<bool> lacks_collnet;
  std::atomic<bool> garbled;
  std::array<Connection, 2 * kMostRanks * kMostRanks> connections;
};

std::string Wire::NewName() {
  const int file = memfd_create("nccl-double", MFD_CLOEXEC);
  if (ftruncate(file, sizeof(Shared)) != 0) Misuse("no shared file");
  return "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(file);
}

Wire::Wire(const std::string& name, int rank, int size, bool offers_collnet)
    : rank_(rank), size_(size), file_(open(name.c_str(), O_RDWR | O_CLOEXEC)) {
  if (file_ < 0 || size > kMostRanks) Misuse("a bad unique id, or too many ranks");
  shared_ = static_cast<Shared*>(
      mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0));
  const flock alive{.l_type = F_WRLCK, .l_start = rank, .l_len = 1};
  fcntl(file_, F_OFD_SETLK, &alive);
  if (rank == 0) named_file_ = std::stoi(name.substr(name.rfind('/') + 1));
  const char* const host = std::getenv("FUSECOMM_HOST");
  shared_->hosts[rank] = std::hash<std::string>()(host != nullptr ? host : "");
  if (!offers_collnet) shared_->lacks_collnet = true;
  if (++shared_->joined > size) Misuse("a unique id was used twice");
}

Wire::~Wire() {
  if (AllHaveJoined()) close(named_file_);
  close(file_);
  munmap(shared_, sizeof(Shared));
}

bool Wire::AllHaveJoined() const { return shared_->joined == size_; }

int Wire::nodes() const {
  return static_cast<int>(std::set(shared_->hosts.begin(), shared_->hosts.begin() + size_).size());
}

int Wire::NodeOf(int rank) const {
  const auto* const hosts = shared_->hosts.begin();
  return static_cast<int>(std::set(hosts, std::find(hosts, hosts + size_, hosts[rank])).size());
}

bool Wire::AllOfferCollnet() const { return !shared_->lacks_collnet; }

void Wire::TellOfAbort() { shared_->aborted[rank_] = true; }

bool Wire::HasAborted(int peer) const { return shared_->aborted[peer]; }

bool Wire::IsGarbled() const { return shared_->garbled; }

void Wire::TellOfClosing() { shared_->closing[rank_] = true; }

bool Wire::IsClosing(int peer) const { return shared_->closing[peer]; }

bool Wire::IsDead(int peer) const {
  flock alive{.l_type = F_WRLCK, .l_start = peer, .l_len = 1};
  return peer != rank_ && fcntl(file_, F_OFD_GETLK, &alive) == 0 && alive.l_type == F_UNLCK;
}

Wire::Connection& Wire::ConnectionOf(const Transfer& transfer) {
  const int pair =
      transfer.is_send ? rank_ * kMostRanks + transfer.peer : transfer.peer * kMostRanks + rank_;
  return shared_->connections[2 * pair + (transfer.signature != 0 ? 1 : 0)];
}

bool Wire::Connect(const std::vector<Transfer>& transfers) {
  for (const Transfer& transfer : transfers)
    ConnectionOf(transfer).offered[transfer.is_send ? 1 : 0] = true;
  return std::ranges::all_of(transfers, [this](const Transfer& transfer) {
    return ConnectionOf(transfer).offered[transfer.is_send ? 0 : 1].load();
  });
}

// A recv takes a message of another length without a word (device/sendrecv.h).
void Wire::Advance(Transfer& transfer, Connection& connection) {
  if (connection.full == transfer.is_send) return;
  const auto chunk_of = [&](size_t bytes) {
    return std::min(bytes - std::min(bytes, transfer.moved), connection.chunk.size());
  };
  const size_t own = chunk_of(transfer.bytes);
  if (transfer.is_send) {
    transfer.done = std::exchange(transfer.begun, true) && own == 0;
    if (transfer.done) return;
    connection.message_bytes = transfer.bytes;
    connection.signature = transfer.signature;
    std::copy_n(transfer.data + transfer.moved, own, connection.chunk.data());
    transfer.moved += own;
  } else {
    if (connection.signature != transfer.signature) {
      shared_->garbled = true;
      return;
    }
    const size_t sent = chunk_of(connection.message_bytes);
    std::copy_n(connection.chunk.data(), std::min(own, sent), transfer.data + transfer.moved);
    transfer.moved += sent;
    transfer.done = transfer.moved == connection.message_bytes;
  }
  connection.full = transfer.is_send;
}

bool Wire::Advance(std::vector<Transfer>& transfers) {
  std::set<std::pair<Connection*, bool>> busy;
  for (Transfer& transfer : transfers) {
    Connection& connection = ConnectionOf(transfer);
    if (transfer.done || busy.contains({&connection, transfer.is_send})) continue;
    Advance(transfer, connection);
    if (!transfer.done) busy.emplace(&connection, transfer.is_send);
  }
  return busy.empty();
}

}  // namespace fusecomm::doubles
