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
  size_t message_bytes;
  std::array<std::byte, 4 << 20> chunk;
};

struct Wire::Shared {
  std::atomic<int> joined;
  std::array<size_t, kMostRanks> hosts;
  std::array<Connection, 2 * kMostRanks * kMostRanks> connections;
};

std::string Wire::NewName() {
  const int file = memfd_create("nccl-double", MFD_CLOEXEC);
  if (ftruncate(file, sizeof(Shared)) != 0) Misuse("no shared file");
  return "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(file);
}

Wire::Wire(const std::string& name, int rank, int size) : rank_(rank), size_(size) {
  const int file = open(name.c_str(), O_RDWR);
  if (file < 0 || size > kMostRanks) Misuse("a bad unique id, or too many ranks");
  shared_ = static_cast<Shared*>(
      mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  close(file);
  if (rank == 0) own_file_ = std::stoi(name.substr(name.rfind('/') + 1));
  const char* const host = std::getenv("FUSECOMM_HOST");
  shared_->hosts[rank] = std::hash<std::string>()(host != nullptr ? host : "");
  if (++shared_->joined > size) Misuse("a unique id was used twice");
}

Wire::~Wire() {
  if (AllHaveJoined()) close(own_file_);
  munmap(shared_, sizeof(Shared));
}

bool Wire::AllHaveJoined() const { return shared_->joined == size_; }

int Wire::nodes() const {
  return static_cast<int>(std::set(shared_->hosts.begin(), shared_->hosts.begin() + size_).size());
}

void Wire::Advance(Transfer& transfer, Connection& connection) {
  if (connection.full == transfer.is_send) return;
  const size_t bytes = std::min(transfer.bytes - transfer.moved, connection.chunk.size());
  if (transfer.is_send) {
    transfer.done = std::exchange(transfer.begun, true) && bytes == 0;
    if (transfer.done) return;
    connection.message_bytes = transfer.bytes;
    std::copy_n(transfer.data + transfer.moved, bytes, connection.chunk.data());
  } else {
    lengths_differed_ |= connection.message_bytes != transfer.bytes;
    if (lengths_differed_) return;
    std::copy_n(connection.chunk.data(), bytes, transfer.data + transfer.moved);
    transfer.done = transfer.moved + bytes == transfer.bytes;
  }
  transfer.moved += bytes;
  connection.full = transfer.is_send;
}

bool Wire::Advance(std::vector<Transfer>& transfers) {
  std::set<std::pair<int, bool>> busy;
  for (Transfer& transfer : transfers) {
    const int pair =
        transfer.is_send ? rank_ * kMostRanks + transfer.peer : transfer.peer * kMostRanks + rank_;
    const int index = 2 * pair + (transfer.is_collective ? 1 : 0);
    if (transfer.done || busy.contains({index, transfer.is_send})) continue;
    Advance(transfer, shared_->connections[index]);
    if (!transfer.done) busy.emplace(index, transfer.is_send);
  }
  return busy.empty();
}

}  // namespace fusecomm::doubles
