// How the ranks of a pretended NCCL communicator reach each other: one shared file.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <string>
#include <vector>

namespace fusecomm::doubles {

// One side of a message. Nothing is buffered: a send ends only after its recv has taken it all.
struct Transfer {
  bool is_send;
  // Zero for a message; otherwise it tells collectives apart. Each kind has its own connections.
  size_t signature;
  int peer;
  std::byte* data;
  size_t bytes;
  size_t moved = 0;
  bool begun = false;
  bool done = false;
};

class Wire {
 public:
  static constexpr int kMostRanks = 8;

  // The name under which all ranks find a new file.
  static std::string NewName();

  Wire(const std::string& name, int rank, int size, bool offers_collnet);
  ~Wire();
  Wire(const Wire&) = delete;
  Wire& operator=(const Wire&) = delete;

  bool AllHaveJoined() const;
  int nodes() const;
  int NodeOf(int rank) const;
  bool AllOfferCollnet() const;

  // Offers this end of the connections. Returns whether the other ends have been offered too.
  bool Connect(const std::vector<Transfer>& transfers);
  // Moves what it can, in order on each connection. Returns whether all are done.
  bool Advance(std::vector<Transfer>& transfers);

  void TellOfAbort();
  bool HasAborted(int peer) const;
  // Whether some rank has met a collective other than its own.
  bool IsGarbled() const;
  void TellOfClosing();
  bool IsClosing(int peer) const;
  // Its communicator has been freed, or its process has ended.
  bool IsDead(int peer) const;

 private:
  struct Connection;
  struct Shared;

  Connection& ConnectionOf(const Transfer& transfer);
  void Advance(Transfer& transfer, Connection& connection);

  Shared* shared_;
  int rank_;
  int size_;
  int file_;
  int named_file_ = -1;
};

}  // namespace fusecomm::doubles
