#include "comm/backend/hierarchical/backend.h"

namespace fusecomm::hierarchical {

// The C ABI hands it out, for as long as the caller likes.
const char* HierarchicalBackend::name() const {
  if (hierarchy_.topology.flat()) return transport_->name();
  return transport_->name() == std::string_view("tcp") ? "shm+tcp" : "shm+ucx";
}

int HierarchicalBackend::connections() const {
  int count = 0;
  for (int peer = 0; peer < hierarchy_.size(); ++peer) count += transport_->IsUsed(peer) ? 1 : 0;
  return count;
}

Task HierarchicalBackend::RunCollective(const Call& call, uint64_t sequence) {
  control_.NoteStarted(sequence);
  return collectives_.Run(call, sequence);
}

void HierarchicalBackend::NoteFinished(uint64_t sequence) {
  SharedMemoryBackend::NoteFinished(sequence);
  control_.NoteFinished(sequence);
}

bool HierarchicalBackend::Awaits(int peer) const {
  return hierarchy_.IsLocal(peer)
             ? SharedMemoryBackend::Awaits(hierarchy_.topology.LocalRankOf(peer))
             : transport_->CollectiveNeeds(peer);
}

Duration HierarchicalBackend::LagBehind(int peer, Departure departure,
                                        const Operation& running) const {
  if (hierarchy_.IsLocal(peer))
    return SharedMemoryBackend::LagBehind(hierarchy_.topology.LocalRankOf(peer), departure,
                                          running);
  return transport_->CollectiveNeeds(peer) ? Duration() : Duration::max();
}

bool HierarchicalBackend::Progress(bool messages) {
  if (transport_->closed()) return false;
  bool worked = transport_->Progress();
  worked |= control_.Progress();
  return SharedMemoryBackend::Progress(messages) || worked;
}

Task HierarchicalBackend::Leave(absl::Status reason, const OperationList& /*pending*/) {
  hierarchy_.local.local_peers.Leave(reason);
  // A flood follows the connections of collectives, and before the first it must make its own.
  if (!reason.ok() && !control_.AnyFinished()) {
    for (int step = 1; step < hierarchy_.size(); step *= 2)
      detector_.Watch((hierarchy_.rank + step) % hierarchy_.size());
  }
  return control_.Leave(std::move(reason));
}

Time HierarchicalBackend::PrepareToSleep(std::vector<pollfd>& descriptors) {
  const Time until = SharedMemoryBackend::PrepareToSleep(descriptors);
  if (transport_->closed()) return until;
  const absl::StatusOr<Time> theirs = transport_->PrepareToSleep(descriptors);
  if (!theirs.ok())
    hierarchy_.health.Fail(WithContext(absl::StrCat("rank ", hierarchy_.rank), theirs.status()));
  return std::min(until, theirs.value_or(until));
}

}  // namespace fusecomm::hierarchical
