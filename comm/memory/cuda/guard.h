// The host's side of the guard kernel, with which every operation on a GPU ends. That holds the
// stream until the ranks are known to agree, fills the outputs with NaN if the communicator has
// failed, and then says that it has passed. The two sides meet in the host's memory.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "comm/memory/cuda/launcher.h"
#include "comm/memory/memory.h"
#include "comm/os/mutex.h"

namespace fusecomm::cuda {

struct MappedWord {
  uint32_t* on_host = nullptr;
  uint32_t* on_device = nullptr;

  uint32_t Load() const { return std::atomic_ref(*on_host).load(); }
  void Store(uint32_t value) const { std::atomic_ref(*on_host).store(value); }
};

// What the guards of a GPU share. Any thread may use it.
class Guards {
 public:
  explicit Guards(const Driver& driver) : driver_(driver) {}

  // It is zero, and stays valid for good. Needs the GPU to be current.
  absl::StatusOr<MappedWord> TakeWord();

  // Asks CUDA only while no guard waits for the host, and otherwise returns false. Any call of CUDA
  // may wait for a thread that waits for the GPU, so whoever must open a guard makes no other.
  absl::StatusOr<bool> HasPassed(const StreamEvent& event);

  // Whether an operation is under way, which may be waiting for a peer.
  bool is_busy() const { return unfinished_ > 0; }

 private:
  friend class Guard;

  const Driver& driver_;
  std::atomic<int> unfinished_ = 0;
  Mutex asking_mutex_;
  std::atomic<int> closed_ = 0;  // It grows only under that.
  Mutex words_mutex_;
  std::vector<MappedWord> spare_words_ ABSL_GUARDED_BY(words_mutex_);
};

class Guard final : public StreamGate {
 public:
  enum class Kind : uint8_t { kOpen, kClosed, kCaptured };

  // Needs the GPU to be current.
  static absl::StatusOr<std::unique_ptr<Guard>> Create(Guards& guards, Kind kind);
  ~Guard() override;

  // Before the work of a captured operation, so that its replays show.
  absl::Status LaunchStart(const Launcher& launcher, Stream stream) const;
  // After the work. With a null `failed`, the work has failed already.
  absl::Status Launch(const Launcher& launcher, const MappedWord* failed,
                      std::span<const Bytes> outputs, Stream stream) const;

  void Open() override;
  // The operation has ended, or will without a peer.
  void Finish();

  uint32_t passes() const { return passed_.Load(); }
  bool is_replaying() const { return before_.Load() != passes(); }

 private:
  Guard(Guards& guards, Kind kind, MappedWord before, MappedWord passed);

  Guards& guards_;
  const Kind kind_;
  const MappedWord before_;  // Whether it is open; if it is captured, how often it has started.
  const MappedWord passed_;
  std::atomic<bool> is_closed_;
  std::atomic<bool> is_unfinished_;
};

}  // namespace fusecomm::cuda
