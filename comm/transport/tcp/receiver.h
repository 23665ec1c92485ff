// Reads the fragments of one connection into the recvs that they match. A fragment that comes
// before its recv is kept, since what is needed first may lie behind it.
#pragma once

#include <array>
#include <deque>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "comm/transport/tcp/fragment.h"

namespace fusecomm::tcp {

// Its failures are DataLoss, for bytes that no rank would send, and those of the source.
class Receiver {
 public:
  // Fills some of `target`, and returns how much.
  using Source = absl::FunctionRef<absl::StatusOr<size_t>(std::span<std::byte> target)>;
  using ControlSink = absl::FunctionRef<void(std::vector<std::byte> message)>;

  absl::Status Post(Channel channel, std::span<std::byte> target, Outstanding& outstanding);

  // Returns false only if the source has nothing more.
  absl::StatusOr<bool> Read(Source source, ControlSink on_control);

  // Whether the peer is so far ahead that TCP should hold it back for now.
  bool is_full() const { return posted_.empty() && early_bytes_ >= kMostEarlyBytes; }
  size_t collective_transfers() const { return collective_transfers_; }

 private:
  static constexpr size_t kMostEarlyBytes = 16 * kMiB;

  struct Posted {
    Channel channel;
    std::span<std::byte> room;  // What is left of it.
    Outstanding* outstanding;
  };
  struct Early {
    FragmentHeader header;
    std::vector<std::byte> bytes;
  };
  enum class Stage : uint8_t { kHeader, kUnmatched, kIntoRecv, kIntoEarly, kIntoControl };

  std::deque<Posted>::iterator Find(Channel channel);
  // Takes room for the fragment from the first recv of its channel, which must exist.
  absl::StatusOr<std::span<std::byte>> Claim(const FragmentHeader& header);
  void Complete(Channel channel);
  absl::Status Deliver(Early early);
  absl::Status ChooseTarget();
  absl::Status EndFragment(ControlSink on_control);
  // Fills `target_`, and returns whether it is full.
  absl::StatusOr<bool> Fill(Source source, bool& worked);

  std::deque<Posted> posted_;
  std::deque<Early> early_;
  std::vector<std::vector<std::byte>> spare_;
  size_t early_bytes_ = 0;
  size_t collective_transfers_ = 0;

  Stage stage_ = Stage::kHeader;
  FragmentHeader header_{};
  std::span<std::byte> target_ = std::as_writable_bytes(std::span(&header_, 1));
  std::vector<std::byte> arriving_;
  std::vector<std::byte> control_;

  // So that a header and a short message take one read.
  std::array<std::byte, 8 * kKiB + 512> staging_;
  std::span<std::byte> staged_;
};

}  // namespace fusecomm::tcp
