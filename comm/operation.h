// What a caller can ask of a communicator, and the request that carries it out on host memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "comm/core/call.h"
#include "comm/core/copy_list.h"
#include "comm/request.h"

namespace fusecomm {

inline constexpr int kAnySource = -1;

// Tags from here up are the library's own.
inline constexpr uint64_t kFirstReservedTag = uint64_t{1} << 63;

// What a recv got. The layout is that of fusecomm_receipt.
struct Receipt {
  size_t bytes;
  int source;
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

  static Message Send(const void* data, size_t bytes, int peer, uint64_t tag) {
    return {.is_send = true, .peer = peer, .tag = tag, .data = const_cast<void*>(data), .count = bytes};
  }
  static Message Recv(void* data, size_t bytes, int peer, uint64_t tag, Receipt* receipt = nullptr) {
    return {.peer = peer, .tag = tag, .data = data, .count = bytes, .receipt = receipt};
  }

  size_t bytes() const { return count * ElementBytes(dtype); }
};

// The numbers are those of the C ABI.
enum class Memory : int32_t { kHost, kDevice };

// Where a call's buffers are.
struct Site {
  Memory memory = Memory::kHost;
  void* stream = nullptr;  // For device memory: the stream on which they become ready.
};

struct CallOptions {
  Site site;
  Duration timeout{};  // Zero: the communicator's.
  // A collective starts only after this request, of any communicator, and fails if that does.
  RequestPtr prerequisite;
  // Copies made when a collective's turn has come, and right after it. They must outlive it.
  const CopyList* before = nullptr;
  const CopyList* after = nullptr;
};

// A collective, or else a batch of messages. It refers to its arguments.
struct Operation : Request {
  struct Transfer {
    Message message;
    Operation* owner = nullptr;
    uint32_t id = 0;  // Of the offer, for a long message.
    bool done = false;
  };

  const Call* call = nullptr;
  const CallOptions* options = nullptr;
  uint64_t sequence = 0;
  std::span<Transfer> transfers;
  size_t unfinished_transfers = 0;
  // Set by the first patrol that sees it, which saves small calls from reading the clock.
  std::optional<Time> deadline;
  Operation* previous = nullptr;
  Operation* next = nullptr;
};

// Pending operations in the order of their start, without allocation.
class OperationList {
 public:
  bool empty() const { return front_ == nullptr; }
  Operation* front() const { return front_; }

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

// "send to rank 2 (tag 7)"
std::string Describe(const Message& message);

}  // namespace fusecomm
