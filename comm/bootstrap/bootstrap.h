// How ranks talk before they have a communicator.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "comm/core/numbers.h"
#include "comm/os/deadline.h"
#include "comm/security/key.h"

namespace fusecomm {

inline constexpr int kMaxWorldSize = 1 << 20;

// Raised whenever ranks of different builds could misunderstand each other.
inline constexpr uint64_t kProtocolVersion = 5;

// Whether a peer that claims this version and world size belongs with `rank` of `own_size`.
absl::Status CheckPeer(uint64_t peer, uint64_t version, uint64_t size, int rank, int own_size);

// A table is a frame with an entry of each rank, or else with the sender's failure.
inline constexpr size_t kMaxEntryBytes = 256 * kKiB;
std::string EncodeTable(const std::vector<std::string>& entries);
absl::StatusOr<std::vector<std::string>> DecodeTable(std::string_view frame, int size);

// What a process has from being let into a job. The job's later communicators inherit it.
struct Admission {
  Key job_key;
  std::string own_host;  // The address from which it reached the others, if that is known.

  absl::Status SetKey(std::string_view bytes);
};

class Bootstrap {
 public:
  Bootstrap(int rank, int size, Admission admission = {})
      : admission_(std::move(admission)), rank_(rank), size_(size) {}
  virtual ~Bootstrap() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }
  // Once a Share() has succeeded.
  const Admission& admission() const { return admission_; }

  // Every rank's `text` if every rank's `status` is OK, and otherwise the failure, with its rank.
  absl::StatusOr<std::vector<std::string>> Share(const absl::Status& status, std::string_view text,
                                                 Deadline& deadline);

 protected:
  Admission admission_;

 private:
  virtual absl::StatusOr<std::vector<std::string>> AllGather(std::string_view own,
                                                             Deadline& deadline) = 0;

  int rank_;
  int size_;
};

}  // namespace fusecomm
