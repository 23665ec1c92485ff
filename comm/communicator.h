// A group of ranks, and the operations on it.
#pragma once

#include <initializer_list>
#include <memory>
#include <optional>
#include <span>

#include "comm/backend/operation.h"
#include "comm/backend/out_of_band.h"
#include "comm/bootstrap/bootstrap.h"
#include "comm/core/settings.h"
#include "comm/core/topology.h"
#include "comm/init/runtime.h"
#include "comm/os/machine.h"
#include "comm/queue/operation_queue.h"

namespace fusecomm {

class Device;
struct SharpReport;
namespace shm {
struct Host;
}

// Ranks start collectives in one order, one thread at a time. Any thread may send, recv or abort.
// A call that is refused for its arguments has no effect. Any other failure is the communicator's:
// it ends all pending and later operations, on every rank.
class Communicator {
 public:
  // Collective. `after_bootstrap` runs once `bootstrap` is no longer needed.
  static absl::StatusOr<std::shared_ptr<Communicator>> Create(
      std::shared_ptr<Runtime> runtime, Bootstrap& bootstrap, const Settings& settings,
      const std::function<void()>& after_bootstrap = {});
  ~Communicator();

  int rank() const { return rank_; }
  int size() const { return size_; }
  const Topology& topology() const {
    return *topology_;
  }  // NOLINT(bugprone-unchecked-optional-access)
  const Settings& settings() const { return settings_; }
  // What a group inherits: the GPU too, but not SHARP.
  Settings GroupSettings() const;
  const std::shared_ptr<Runtime>& runtime() const { return runtime_; }
  const char* backend_name() const { return queue_->backend().name(); }
  int connections() const;
  Counters counters() const;
  std::string LastCalls() const;

  // A child of fork() sees its parent's communicator, but must leave it alone.
  bool inherited() const { return fork_generation_ != ForkGeneration(); }
  absl::Status CheckProcess() const;

  // Collective the first time, which the first use of device memory is otherwise. A negative `gpu`
  // is the one of the settings.
  absl::Status OpenGpu(int gpu = -1);
  int gpu() const;  // Negative until it is open.
  SharpReport sharp() const;

  // Whether Run and Start would take the call's arguments.
  absl::Status Check(const Call& call) const;
  absl::Status Run(const Call& call, const CallOptions& options = {});
  absl::Status Run(std::span<const Message> messages, const CallOptions& options = {});
  // Only the buffers, receipts and copy lists must outlive the request.
  absl::StatusOr<RequestPtr> Start(const Call& call, const CallOptions& options = {});
  absl::StatusOr<RequestPtr> Start(std::span<const Message> messages,
                                   const CallOptions& options = {});

  // Collective. Zeroed memory that local ranks reduce in place; it lasts until Free or destruction.
  absl::StatusOr<std::byte*> Allocate(size_t bytes, MemoryKind memory = MemoryKind::kHost);
  absl::Status Free(void* data);

  // Local work; on device memory it needs the GPU to be open, and goes on the location's stream.
  absl::StatusOr<std::shared_ptr<std::byte>> AllocateAlone(size_t bytes, MemoryKind memory);
  absl::Status Apply(const CopyList& copies, const BufferLocation& location);
  absl::StatusOr<double> SumOfSquares(std::span<const Elements> ranges,
                                      const BufferLocation& location);

  // Fails the communicator on every rank.
  void Abort(std::string_view reason);
  // Aborts, and gives the only way left to reach the other ranks. It works once.
  absl::StatusOr<std::unique_ptr<OutOfBandChannel>> TakeOutOfBandChannel();
  void Keep(std::unique_ptr<OutOfBandChannel> used) { used_channel_ = std::move(used); }
  // Leaves the group. Pending operations get a second to finish; then they are aborted, and that is
  // the result.
  absl::Status Close();

 private:
  struct DeleteDevice {
    void operator()(Device* device) const;
  };

  Communicator(std::shared_ptr<Runtime> runtime, int rank, int size, Settings settings);

  Engine& engine() const { return runtime_->engine(); }
  absl::Status Check(std::span<const Message> messages) const;
  absl::Status CheckFreeable(const void* data, size_t bytes) const;
  RequestPtr Launch(RequestPtr request, bool urgent);
  void Fail(const absl::Status& failure);

  absl::Status ReplaceDevice(int gpu, bool collnet);
  absl::Status RequestSharp();
  absl::Status CompareAcrossRanks(const Call& call);
  template <typename Work>
  absl::StatusOr<RequestPtr> StartOnDevice(const Work& work, const CallOptions& options);
  absl::StatusOr<std::byte*> AllocateOnDevice(size_t bytes);
  absl::Status FreeOnDevice(void* data);

  const std::shared_ptr<Runtime> runtime_;
  const int rank_;
  const int size_;
  Settings settings_;
  const uint32_t fork_generation_ = ForkGeneration();
  std::optional<Topology> topology_;
  std::unique_ptr<shm::Host> local_;
  std::unique_ptr<OperationQueue> queue_;  // Its back end uses `local_`.
  bool open_ = false;

  std::unique_ptr<OutOfBandChannel> channel_;  // Across hosts; on one, it is made when needed.
  std::unique_ptr<OutOfBandChannel> used_channel_;
  bool channel_taken_ = false;

  std::mutex opening_mutex_;
  std::unique_ptr<Device, DeleteDevice> owned_device_;
  std::atomic<Device*> device_ = nullptr;
  sharp::Verdict sharp_{.reason = "it was not requested"};
};

// Makes the location's later work follow `request`. For host memory, that means waiting here.
inline absl::Status Await(Request& request, const BufferLocation& location) {
  return location.memory == MemoryKind::kDevice ? request.OrderStream(location.stream)
                                                : request.Wait();
}

// For the owner of memory that `requests` use, before it goes. They get a second to finish; then
// their communicators, `comms`, are aborted to end them, and that is the result.
absl::Status DrainRequests(std::span<const RequestPtr> requests,
                           std::initializer_list<Communicator*> comms);

}  // namespace fusecomm
