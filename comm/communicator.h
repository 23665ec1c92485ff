// A group of ranks, and the operations on it.
#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "comm/bootstrap/bootstrap.h"
#include "comm/core/topology.h"
#include "comm/host_queue.h"
#include "comm/operation.h"
#include "comm/runtime.h"
#include "comm/settings.h"

namespace fusecomm {
namespace shm {
struct Host;
}  // namespace shm

// Ranks start collectives in one order, one thread at a time. Any thread may send, recv or abort.
// A call that is refused for its arguments has no effect. Any other failure is the communicator's:
// it ends all pending and later operations, on every rank.
class Communicator {
 public:
  // Collective.
  static absl::StatusOr<std::shared_ptr<Communicator>> Create(std::shared_ptr<Runtime> runtime,
                                                              Bootstrap& bootstrap,
                                                              const Settings& settings);
  ~Communicator();

  int rank() const { return rank_; }
  int size() const { return size_; }
  const Topology& topology() const { return *topology_; }
  const Settings& settings() const { return settings_; }
  const std::shared_ptr<Runtime>& runtime() const { return runtime_; }
  const char* backend_name() const { return queue_->backend().name(); }
  int connections() const;
  // A child of fork() sees its parent's communicator, but must leave it alone.
  bool inherited() const { return fork_generation_ != ForkGeneration(); }
  absl::Status CheckProcess() const;

  // Whether Run and Start would take the call.
  absl::Status Check(const Call& call, const Site& site) const;

  absl::Status Run(const Call& call, const CallOptions& options = {});
  absl::Status Run(std::span<const Message> messages, const CallOptions& options = {});

  // Only the buffers, receipts and copy lists must outlive the request.
  absl::StatusOr<RequestPtr> Start(const Call& call, const CallOptions& options = {});
  absl::StatusOr<RequestPtr> Start(std::span<const Message> messages, const CallOptions& options = {});

  // Collective. Zeroed memory that local ranks reduce in place; it lasts until Free or destruction.
  absl::StatusOr<std::byte*> Allocate(size_t bytes, Memory memory = Memory::kHost);
  absl::Status Free(void* data);

  // Local work: done on return for host memory, and put on the stream for device memory.
  absl::Status Apply(const CopyList& copies, const Site& site);
  absl::StatusOr<double> SumOfSquares(std::span<const Elements> ranges, const Site& site);

  // Makes the site's later work follow `request`. For host memory, that means waiting here.
  absl::Status Await(Request& request, const Site& site);

  // Fails the communicator on every rank.
  void Abort(std::string_view reason);

  // Leaves the group. Pending operations get a second to finish; then they are aborted, and that is
  // the result.
  absl::Status Close();

 private:
  Communicator(std::shared_ptr<Runtime> runtime, int rank, int size, Settings settings);

  Engine& engine() const { return runtime_->engine(); }
  absl::Status Check(std::span<const Message> messages) const;
  RequestPtr Launch(RequestPtr request, bool urgent);

  const std::shared_ptr<Runtime> runtime_;
  const int rank_;
  const int size_;
  const Settings settings_;
  const uint32_t fork_generation_ = ForkGeneration();
  std::optional<Topology> topology_;
  std::unique_ptr<shm::Host> local_;
  std::unique_ptr<HostQueue> queue_;  // Its back end uses `local_`.
  bool open_ = false;
};

// For the owner of memory that `requests` use, before it goes. They get a second to finish; then
// their communicators, `comms`, are aborted to end them, and that is the result.
absl::Status DrainRequests(std::span<const RequestPtr> requests, std::initializer_list<Communicator*> comms);

}  // namespace fusecomm
