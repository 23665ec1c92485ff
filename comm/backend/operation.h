// What a caller can ask of a communicator, and the request that carries it out.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "comm/core/call.h"
#include "comm/memory/memory.h"
#include "comm/progress/request.h"

namespace fusecomm {

inline constexpr int kAnySource = -1;

// Tags from here up are the library's own.
inline constexpr uint64_t kFirstReservedTag = uint64_t{1} << 63;

// What a recv got. The layout is that of fusecomm_receipt.
struct Receipt {
  size_t bytes;
  int source;
};

// Gives a recv its memory once the message's size is known. It is called under the engine's lock.
class RecvAllocator {
 public:
  virtual absl::StatusOr<std::byte*> Allocate(size_t bytes) = 0;

 protected:
  ~RecvAllocator() = default;
};

// A send or a recv.
struct Message {
  bool is_send = false;
  int peer = 0;
  uint64_t tag = 0;
  void* data = nullptr;
  size_t count = 0;
  DType dtype = DType::kUint8;
  Receipt* receipt = nullptr;
  RecvAllocator* allocator = nullptr;  // Instead of `data` and `count`, on a back end with links.

  static Message Send(const void* data, size_t bytes, int peer, uint64_t tag) {
    return {
        .is_send = true, .peer = peer, .tag = tag, .data = const_cast<void*>(data), .count = bytes};
  }
  static Message Recv(void* data, size_t bytes, int peer, uint64_t tag,
                      Receipt* receipt = nullptr) {
    return {.peer = peer, .tag = tag, .data = data, .count = bytes, .receipt = receipt};
  }

  size_t bytes() const { return count * ElementBytes(dtype); }
};

struct CallOptions {
  BufferLocation location;
  Duration timeout{};  // Zero: the communicator's.
  // The operation follows this request, of any communicator, and fails if that does.
  RequestPtr prerequisite;
  // Copies made when a collective's turn has come, and right after it. They must outlive it.
  const CopyList* before = nullptr;
  const CopyList* after = nullptr;
  // For the counters: how many share this collective, if it is a bucket's.
  size_t fused_tensors = 0;
  // Even if the settings say not to, because no plan vouches for this call.
  bool always_compare = false;
  // A recv fails unless its message has its dtype, or its length.
  bool same_dtype = false;
  bool same_count = false;
  bool urgent = false;  // It goes into the urgent lane.

  bool has_copies() const { return before != nullptr || after != nullptr; }
};

// A collective, or else a batch of messages. It refers to its arguments.
struct Operation : Request {
  struct Transfer {
    Message message;
    Operation* owner = nullptr;
    uint32_t id = 0;       // Of the offer, for a long message.
    bool matched = false;  // A recv has met its message.
    bool done = false;
    size_t awaited_bytes = 0;  // Of the accepted offer, until its body begins to arrive.
  };

  absl::Status OrderStream(void* stream) override;
  bool IsOnStream() override { return on_stream; }
  size_t bytes() const;
  // Whether it is a collective, or has a message for or from `peer`.
  bool Involves(int peer) const;
  // The message as the caller knows it.
  const Message& Shown(const Transfer& transfer) const {
    return (stands_for != nullptr ? stands_for->transfers[&transfer - transfers.data()] : transfer)
        .message;
  }

  const Call* call = nullptr;
  const CallOptions* options = nullptr;
  uint64_t sequence = 0;  // Among the collectives.
  uint64_t serial = 0;    // Among all operations.
  Time started;           // Only when tracing.
  bool on_stream = false;
  bool captured = false;                 // It goes into a graph, and so has nothing to wait for.
  std::atomic<bool> enqueueing = false;  // Its thread is still putting it there.
  std::unique_ptr<StreamEvent> end;      // Follows all that was enqueued, even after a failure.
  absl::Status enqueued;
  std::unique_ptr<StreamGate> gate;       // Just before `end`.
  std::unique_ptr<Operation> comparison;  // It ends first.
  Operation* stands_for = nullptr;        // In a Comparison.
  std::span<Transfer> transfers;
  size_t unfinished_transfers = 0;
  // Set by the first health check that sees it, which saves small calls from reading the clock.
  std::optional<Time> deadline;
  std::optional<Time> outlasts_peer_since;
  Operation* previous = nullptr;
  Operation* next = nullptr;
};

// Holds copies of the arguments, since the caller's do not outlive the call that starts it.
struct OwningOperation : Operation {
  OwningOperation(const Call& original, CallOptions call_options)
      : own_options(std::move(call_options)),
        own_call(original),
        counts(original.counts.begin(), original.counts.end()),
        recv_counts(original.recv_counts.begin(), original.recv_counts.end()),
        label(original.label) {
    own_call.counts = counts;
    own_call.recv_counts = recv_counts;
    own_call.label = label;
    own_call.in_displacements = Keep(original.in_displacements, in_displacements);
    own_call.out_displacements = Keep(original.out_displacements, out_displacements);
    call = &own_call;
    options = &own_options;
  }
  OwningOperation(std::span<const Message> messages, CallOptions call_options)
      : own_options(std::move(call_options)) {
    own_transfers.reserve(messages.size());
    for (const Message& message : messages) own_transfers.push_back({message});
    transfers = own_transfers;
    options = &own_options;
  }

  const size_t* Keep(const size_t* displacements, std::vector<size_t>& copy) const {
    if (displacements == nullptr) return nullptr;
    copy.assign(displacements, displacements + counts.size());
    return copy.data();
  }

  CallOptions own_options;
  Call own_call;
  std::vector<size_t> counts;
  std::vector<size_t> recv_counts;
  std::vector<size_t> in_displacements;
  std::vector<size_t> out_displacements;
  std::string label;
  std::vector<Transfer> own_transfers;
};

// Pending operations in the order of their start, without allocation.
class OperationList {
 public:
  bool empty() const { return front_ == nullptr; }
  Operation* front() const { return front_; }
  Operation* back() const { return back_; }

  bool HasCollectiveBefore(uint64_t sequence) const {
    const Operation* first = front_;
    while (first != nullptr && first->call == nullptr) first = first->next;
    return first != nullptr && first->sequence < sequence;
  }

  void Append(Operation& operation) {
    operation.previous = back_;
    (back_ == nullptr ? front_ : back_->next) = &operation;
    back_ = &operation;
  }
  void Remove(Operation& operation) {
    (operation.previous == nullptr ? front_ : operation.previous->next) = operation.next;
    (operation.next == nullptr ? back_ : operation.next->previous) = operation.previous;
  }

 private:
  Operation* front_ = nullptr;
  Operation* back_ = nullptr;
};

// Whether a recv with `options` takes what `sender` has sent to `receiver`.
absl::Status CheckFit(const Message& recv, const CallOptions& options, int sender, int receiver,
                      DType dtype, size_t bytes);

// "send to rank 2 (tag 7)"
std::string Describe(const Message& message);
// The collective, or the first message that is not done.
std::string Describe(const Operation& operation);

}  // namespace fusecomm
