// Brings a communicator's ranks together, and builds a back end for each kind of memory. Nothing
// else knows which back ends there are.
#pragma once

#include <memory>

#include "comm/bootstrap/bootstrap.h"
#include "comm/core/topology.h"
#include "comm/init/network.h"
#include "comm/init/runtime.h"
#include "comm/init/settings.h"
#include "comm/membership/out_of_band.h"
#include "comm/queue/dispatcher.h"
#include "sharp/verdict.h"

namespace fusecomm {
namespace shm {
struct Host;
}
namespace hierarchical {
class HierarchicalBackend;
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
  const Admission& admission() const { return admission_; }

  // Collective, once the communicator works.
  absl::Status RequestSharp(sharp::Mode mode, sharp::Use use);
  sharp::Report sharp() const;

  // For shrinking. It works once, and the result must not outlive this.
  absl::StatusOr<std::unique_ptr<OutOfBandChannel>> TakeOutOfBandChannel();
  // Its failure no longer concerns the work on its GPU. Needs the engine's lock.
  void NoteReplaced();

 private:
  Backends(Topology topology, Admission admission, const Health& health);

  const Topology topology_;
  const Admission admission_;
  const Health& health_;
  std::unique_ptr<Network> network_;  // Only across hosts.
  std::unique_ptr<shm::Host> local_;
  // Only where the settings keep this host's ranks from sharing memory: to see each other's ends.
  std::unique_ptr<shm::Host> siblings_;
  std::unique_ptr<Backend> host_;  // Uses `local_`.
  hierarchical::HierarchicalBackend* across_ = nullptr;
  std::unique_ptr<nccl::NcclBackend> nccl_;
  bool channel_taken_ = false;
};

}  // namespace fusecomm
