// One attempt at a start-up through a store, with keys of its own.
//
// A store may outlive its ranks, as torchrun's does, and keeps what earlier attempts wrote. A rank
// that finds an attempt used up marks it as superseded, and all who wait there move on to the next.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "comm/bootstrap/death_watch.h"

namespace fusecomm {

class StoreAttempt {
 public:
  // The first that is open to this rank.
  static absl::StatusOr<StoreAttempt> Enter(Store& store, int rank, int size);
  absl::StatusOr<StoreAttempt> EnterNext() const {
    return Begin(store_, rank_, size_, number_ + 1);
  }

  // Until then, a Gather() that finds the attempt superseded fails, and says so here.
  void NoteAllPresent() { all_present_ = true; }
  bool is_superseded() const { return is_superseded_; }

  // Every rank's `own`, in the next round.
  absl::StatusOr<std::vector<std::string>> Gather(std::string_view own, Deadline& deadline);
  // Tells every rank why start-up is over, unless another has. Returns the reason that counts.
  absl::Status Abandon(const absl::Status& failure);

 private:
  StoreAttempt(Store& store, int rank, int size, uint64_t number, DeathWatch watch)
      : store_(store), rank_(rank), size_(size), number_(number), watch_(std::move(watch)) {}
  static absl::StatusOr<StoreAttempt> Begin(Store& store, int rank, int size, uint64_t number);

  absl::StatusOr<std::string> Collect(Deadline& deadline);
  absl::StatusOr<std::string> Await(const std::string& key, Deadline& deadline);
  absl::Status LookAround();
  std::string KeyOf(const absl::AlphaNum& name) const;

  Store& store_;
  int rank_;
  int size_;
  uint64_t number_;
  DeathWatch watch_;
  int round_ = -1;
  bool all_present_ = false;
  bool is_superseded_ = false;
  Time next_look_;
  Duration between_looks_ = std::chrono::microseconds(500);
};

}  // namespace fusecomm
