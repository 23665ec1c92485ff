#include "integrations/mpi/watchdog.h"

#include <utility>

namespace fusecomm::mpi {

Watchdog::Watchdog(Communicator& comm, const CallLog& log) : comm_(comm), log_(log) {
  neighbours_.push_back({(comm.rank() + 1) % comm.size()});
  if (comm.size() > 2) neighbours_.push_back({(comm.rank() + comm.size() - 1) % comm.size()});
}

Watchdog::~Watchdog() {
  for (Neighbour& neighbour : neighbours_) {
    StopListening(neighbour);
    if (neighbour.send != nullptr) fusecomm_wait(neighbour.send);
  }
}

void Watchdog::Tick(bool has_pending_operations, bool may_skip) {
  using enum CallLog::Place;
  const bool is_same_call = std::exchange(count_at_last_tick_, log_.count()) == log_.count();
  const CallLog::Place place = log_.place();
  const bool waits = has_pending_operations || place == kInFusecomm || place == kInMpi;
  if (is_same_call && place == kInMpi) comm_.Check(fusecomm_comm_check(comm_.get()));
  ticks_stuck_ = is_same_call && place == kInMpi && comm_.has_failed() ? ticks_stuck_ + 1 : 0;

  const bool talks = is_same_call && may_skip && !comm_.has_failed();
  for (Neighbour& neighbour : neighbours_) {
    if (neighbour.send != nullptr) Finish(neighbour.send);
    if (talks && (waits || place == kRequestOfMpi)) Tell(neighbour);
    if (talks && waits) {
      Listen(neighbour);
    } else {
      StopListening(neighbour);
    }
  }
}

bool Watchdog::IsStuckInMpi() const {
  // Long enough for the error handlers of the other ranks to end the job, if they do.
  constexpr std::chrono::seconds kGrace(2);
  return ticks_stuck_ * kInterval >= kGrace;
}

void Watchdog::Tell(Neighbour& neighbour) {
  const std::optional<CallLog::Record> own = log_.Find(count_at_last_tick_);
  if (!own || neighbour.send != nullptr || neighbour.sent.number == own->number) return;
  neighbour.sent = *own;
  comm_.Check(fusecomm_send(comm_.get(), &neighbour.sent, sizeof(neighbour.sent), FUSECOMM_UINT8,
                            neighbour.rank, 0, nullptr, &neighbour.send));
}

// Records of earlier stalls may come first.
void Watchdog::Listen(Neighbour& neighbour) {
  while (!comm_.has_failed()) {
    if (neighbour.recv == nullptr &&
        !comm_.Check(fusecomm_recv(comm_.get(), &neighbour.received, sizeof(neighbour.received),
                                   FUSECOMM_UINT8, neighbour.rank, 0, nullptr, nullptr,
                                   &neighbour.recv))) {
      return;
    }
    if (!Finish(neighbour.recv)) return;
    Compare(neighbour);
  }
}

void Watchdog::StopListening(Neighbour& neighbour) {
  if (neighbour.recv == nullptr) return;
  int is_cancelled = 0;
  fusecomm_cancel(neighbour.recv, &is_cancelled);
  if (fusecomm_wait(std::exchange(neighbour.recv, nullptr)) == FUSECOMM_OK) Compare(neighbour);
}

void Watchdog::Compare(const Neighbour& neighbour) {
  const CallLog::Record& theirs = neighbour.received;
  const std::optional<CallLog::Record> own = log_.Find(theirs.number);
  if (!own || own->digest == theirs.digest) return;
  const std::string me = "rank " + std::to_string(comm_.rank());
  const std::string other = "rank " + std::to_string(neighbour.rank);
  const std::string call = "collective " + std::to_string(own->number);
  comm_.Fail(FUSECOMM_MISMATCH, own->signature.Hash() == theirs.signature.Hash()
                                    ? me + " and " + other + " disagree on a call before " + call
                                    : "ranks disagree on " + call + ": " + me + " has " +
                                          Describe(own->signature).c_str() + "; " + other +
                                          " has " + Describe(theirs.signature).c_str());
}

// Returns whether it has succeeded. A request that is complete is released.
bool Watchdog::Finish(fusecomm_request*& request) {
  int is_done = 0;
  const bool is_well = comm_.Check(fusecomm_test(request, &is_done));
  if (is_done != 0) fusecomm_request_release(std::exchange(request, nullptr));
  return is_well && is_done != 0;
}

}  // namespace fusecomm::mpi
