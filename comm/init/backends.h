// Brings a communicator's ranks together, and builds a back end for each kind of memory. Nothing
// else knows which back ends there are.
#pragma once

#include <memory>

#include "comm/backend/out_of_band.h"
#include "comm/bootstrap/bootstrap.h"
#include "comm/core/topology.h"
#include "comm/init/runtime.h"
#include "comm/init/settings.h"
#include "comm/queue/dispatcher.h"
#include "sharp/verdict.h"

namespace fusecomm {
namespace shm {
struct Host;
}
namespace nccl {
class NcclBackend;
}

class Backends {
 public:
  // Collective. Connects them to `dispatcher`. If one rank fails, all do, with its number and
  // reason.
  static absl::StatusOr<std::unique_ptr<Backends>> Create(Runtime& runtime, Bootstrap& bootstrap,
                                                          Settings& settings,
                                                          Dispatcher& dispatcher,
                                                          ControlGroup& group);
  ~Backends();

  const Topology& topology() const { return topology_; }

  // Collective, once the communicator works.
  absl::Status RequestSharp(sharp::Mode mode, sharp::Use use);
  sharp::Report sharp() const;

  // For shrinking. It works once.
  absl::StatusOr<std::unique_ptr<OutOfBandChannel>> TakeOutOfBandChannel();
  // Its failure no longer concerns the work on its GPU. Needs the engine's lock.
  void NoteReplaced();
  void Keep(std::unique_ptr<OutOfBandChannel> used) { used_channel_ = std::move(used); }

 private:
  explicit Backends(Topology topology);

  const Topology topology_;
  std::unique_ptr<shm::Host> local_;
  std::unique_ptr<Backend> host_;  // Uses `local_`.
  std::unique_ptr<nccl::NcclBackend> nccl_;

  std::unique_ptr<OutOfBandChannel> channel_;  // Across hosts; on one, it is made when needed.
  std::unique_ptr<OutOfBandChannel> used_channel_;
  bool channel_taken_ = false;
};

}  // namespace fusecomm
