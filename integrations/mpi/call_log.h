// A rank's last calls on one communicator, wherever they ran. The calling thread writes it, at a
// cost of nanoseconds, and the watchdog may read it at any time.
#pragma once

#include <atomic>
#include <optional>

#include "integrations/mpi/call.h"

namespace fusecomm::mpi {

class CallLog {
 public:
  // Where the last call is.
  enum class Place : uint8_t { kReturned, kInFusecomm, kInMpi, kRequestOfMpi };

  struct Record {
    uint64_t number;  // From 1.
    uint64_t digest;  // Of all signatures up to this one.
    Signature signature;
  };

  void Add(const Signature& signature) {
    const Signature::Words words = signature.words();
    const uint64_t number = count_.load(std::memory_order_relaxed) + 1;
    digest_ = Mix(digest_, signature.Hash());
    Entry& entry = entries_[number % kEntries];
    // All these pair with the loads in Find().
    entry[0].store(digest_, std::memory_order_release);
    entry[1].store(words[0], std::memory_order_release);
    entry[2].store(words[1], std::memory_order_release);
    count_.store(number, std::memory_order_release);
  }
  uint64_t digest() const { return digest_; }  // For the calling thread.

  uint64_t count() const { return count_.load(std::memory_order_acquire); }
  Place place() const { return place_.load(std::memory_order_relaxed); }
  void set_place(Place place) { place_.store(place, std::memory_order_relaxed); }

  // Nothing if that call is yet to come, or long ago.
  std::optional<Record> Find(uint64_t number) const {
    if (number == 0 || number > count()) return std::nullopt;
    const Entry& entry = entries_[number % kEntries];
    const Record record{number, entry[0],
                        std::bit_cast<Signature>(Signature::Words{entry[1], entry[2]})};
    return count() + 1 - number < kEntries ? std::optional(record) : std::nullopt;
  }

 private:
  static constexpr size_t kEntries = 8192;
  using Entry = std::array<std::atomic<uint64_t>, 3>;

  std::atomic<uint64_t> count_ = 0;
  std::atomic<Place> place_ = Place::kReturned;
  uint64_t digest_ = 0;
  std::array<Entry, kEntries> entries_{};
};

}  // namespace fusecomm::mpi
