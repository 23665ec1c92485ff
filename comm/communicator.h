// A group of ranks, and the operations on it.
#pragma once

#include <memory>
#include <span>

#include "comm/descendants.h"
#include "comm/init/backends.h"
#include "comm/membership/numbering.h"
#include "comm/os/machine.h"

namespace fusecomm {

// Ranks start collectives in one order, one thread at a time. Any thread may send, recv or abort.
// A call that is refused for its arguments has no effect. Any other failure is the communicator's:
// it ends all pending and later operations, on every rank.
class Communicator final : public ControlGroup {
 public:
  // Collective.
  static absl::StatusOr<std::shared_ptr<Communicator>> Create(std::shared_ptr<Runtime> runtime,
                                                              Bootstrap& bootstrap,
                                                              const Settings& settings);
  ~Communicator() { Close().IgnoreError(); }

  const Topology& topology() const { return backends_->topology(); }
  const Settings& settings() const { return settings_; }
  const std::shared_ptr<Runtime>& runtime() const { return runtime_; }
  const Monitor& monitor() const { return monitor_; }
  Backends& backends() const { return *backends_; }
  Backend& BackendFor(MemoryKind kind) const { return dispatcher_.QueueFor(kind).backend(); }
  Allocator& AllocatorFor(MemoryKind kind) const { return *BackendFor(kind).parts().allocator; }
  HostAllocator& host_allocator() const {
    return static_cast<HostAllocator&>(AllocatorFor(MemoryKind::kHost));
  }

  // A child of fork() sees its parent's communicator, but must leave it alone.
  bool inherited() const { return fork_generation_ != ForkGeneration(); }
  absl::Status CheckProcess() const;

  // Collective the first time, which the first use of that memory is otherwise. A negative
  // `ordinal` is the one of the settings.
  absl::StatusOr<Memory*> Open(MemoryKind kind, int ordinal = -1);

  // A second communicator of the same ranks, for calls that must not wait for those of this one.
  // The two fail and close together.
  absl::StatusOr<Communicator*> UrgentLane(MemoryKind kind) const;

  // Whether Run and Start would take the call's arguments.
  absl::Status Check(const Call& call) const;
  using ControlGroup::Run;
  absl::Status Run(const Call& call, const CallOptions& options) override;
  absl::Status Run(std::span<const Message> messages, const CallOptions& options = {});
  // Only the buffers, receipts and copy lists must outlive the request.
  absl::StatusOr<RequestPtr> Start(const Call& call, const CallOptions& options = {});
  absl::StatusOr<RequestPtr> Start(std::span<const Message> messages, const CallOptions& options);

  // Collective. Zeroed memory that the back end reduces in place; it lasts until Free or
  // destruction.
  absl::StatusOr<std::byte*> Allocate(size_t bytes, MemoryKind kind);
  absl::Status Free(void* data);
  DeferredBuffers& deferred_buffers() { return dispatcher_.deferred_buffers(); }

  // What this rank has sent to other hosts from host memory.
  uint64_t network_bytes() const;

  // Its failure, if this rank knows of one.
  absl::Status health();
  // Fails the communicator on every rank.
  void Abort(std::string_view reason);
  // The same for its descendants too, which become dependents.
  void AbortWithGroups(std::string_view reason);
  // `group` is one that the library has made for itself, and that its user cannot abort.
  void AddDependent(const std::shared_ptr<Communicator>& group);
  // Those that still exist.
  std::vector<std::shared_ptr<Communicator>> dependents() const;
  // Leaves the group. Pending operations have until their deadlines, and those on the host at most
  // until `latest`. Their failure is the result.
  absl::Status Close(Time latest = Time::max());

  uint64_t agreements = 0;  // How often Agree() has said yes, here and in its predecessors.
  Numbering numbering = Numbering::Fresh(size());
  Descendants descendants;

 private:
  Communicator(std::shared_ptr<Runtime> runtime, int rank, int size, Settings settings);

  absl::Status OpenUrgentLane(Bootstrap& bootstrap);
  Engine& engine() const { return runtime_->engine(); }
  absl::Status Check(std::span<const Message> messages) const;
  absl::StatusOr<RequestPtr> Launch(std::shared_ptr<OwningOperation> operation, bool is_large);
  bool ShouldCompare(const Operation& operation) const;
  absl::Status Fail(const absl::Status& failure);

  const std::shared_ptr<Runtime> runtime_;
  const uint32_t fork_generation_ = ForkGeneration();
  Settings settings_;
  Monitor monitor_;
  Dispatcher dispatcher_;
  std::unique_ptr<Backends> backends_;
  std::vector<std::weak_ptr<Communicator>> dependents_;
  std::shared_ptr<Communicator> urgent_lane_;
  bool open_ = false;
};

// For the owner of memory that `requests` use, before it goes. Returns the first failure among
// those that are still pending.
absl::Status DrainRequests(std::span<const RequestPtr> requests);

}  // namespace fusecomm
