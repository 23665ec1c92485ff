// The transfers between neighbouring stages. The ranks form a ring, as interleaving needs.
#pragma once

#include <array>
#include <functional>
#include <memory>

#include "comm/communicator.h"
#include "pipeline/program.h"

namespace fusecomm::pipeline {

// The numbers are those of the C ABI.
enum class Direction : uint8_t { kSendForward, kRecvForward, kSendBackward, kRecvBackward };

struct Transfer {
  Direction direction;
  void* data;
  size_t bytes;
  Receipt* receipt = nullptr;
  RecvAllocator* allocator = nullptr;  // Only if has_tags().
};

struct ExchangeOptions {
  Mode mode;
  BufferLocation location;
  bool wraps = true;  // The last rank sends forward to the first.
  // Stands between each request and those who wait for it, to emulate a slower link.
  std::function<RequestPtr(const RequestPtr&)> link;
};

class Exchange {
 public:
  // Collective.
  static absl::StatusOr<Exchange> Create(std::shared_ptr<Communicator> comm,
                                         ExchangeOptions options);

  Communicator& comm() const { return *comm_; }
  bool has_tags() const { return comm_->BackendFor(location().memory).parts().channel != nullptr; }
  const BufferLocation& location() const { return options_.location; }

  // Posts all before it waits for any, which it does only without overlap. Each transfer gets a
  // request; in a batch, the same one.
  absl::Status Post(std::span<const Transfer> transfers, std::span<RequestPtr> requests);
  // One in host memory, which keeps its own order beside the others.
  absl::StatusOr<RequestPtr> PostHeader(const Transfer& transfer);
  // Fails the communicator and the channels.
  void Abort(std::string_view reason);

 private:
  Exchange(std::shared_ptr<Communicator> comm, ExchangeOptions options)
      : comm_(std::move(comm)), options_(std::move(options)) {}
  absl::Status OpenChannels();
  Message MessageOf(const Transfer& transfer) const;
  Message ToNeighbour(const Transfer& transfer) const;

  std::shared_ptr<Communicator> comm_;
  ExchangeOptions options_;
  Memory* memory_ = nullptr;
  // NCCL has no tags and runs a communicator's calls in turn, so that a recv posted ahead would
  // block later sends. There each Direction has a communicator, whose rank 0 sends.
  std::array<std::shared_ptr<Communicator>, 4> channels_;
};

// Takes `*loss` from `holder`, which is the first or the last rank. In training only the other of
// those gets it, and the rest get a request that is done. In evaluation all do, since each decides
// from it whether to stop.
absl::StatusOr<RequestPtr> RelayLoss(Communicator& comm, int holder, double* loss, bool evaluation);

}  // namespace fusecomm::pipeline
