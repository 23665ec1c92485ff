// The fusecomm communicator behind one of the MPI's, and the way of each call on it.
//
// A call's route depends only on its signature and on earlier calls, so ranks that agree take the
// same one. Every route but kMpiUncompared begins with a call of fusecomm, which fails on all ranks
// if they disagree. That route is open only to signatures that the ranks have compared before. So a
// rank with a new signature waits in fusecomm, and the next comparison or the watchdog finds it.
//
// As MPI demands, one thread at a time makes calls on a communicator.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "integrations/mpi/call_log.h"
#include "integrations/mpi/comparisons.h"
#include "integrations/mpi/connect.h"
#include "integrations/mpi/transfer.h"
#include "integrations/mpi/tuner.h"
#include "integrations/mpi/watchdog.h"

namespace fusecomm::mpi {

struct Counters {
  std::array<std::array<uint64_t, kRoutes>, kCollectives> calls{};
  uint64_t fused_calls = 0;
  uint64_t fused_all_reduces = 0;
};

class Twin : public std::enable_shared_from_this<Twin> {
 public:
  // `members` are ranks of MPI_COMM_WORLD.
  Twin(const Connection& connection, std::vector<int> members, const Settings& settings);

  // The short way for a repeated call whose route is settled, since a whole call may take as little
  // as 50 ns. Returns false, having done nothing, if the call needs Run() instead.
  template <typename InMpi>
  bool TryRepeat(const Call& call, const InMpi& in_mpi, int& code) {
    Signature signature;
    if (!Sign(call, size(), signature)) return false;
    const Seen& seen = seen_[signature.Hash() % seen_.size()];
    if (seen.hash != signature.Hash() || seen.its == nullptr || seen.its->calls_left == 0 ||
        has_failed()) {
      return false;
    }
    if (HasPairwiseCounts(call.collective) && pairwise_counts_.is_due()) return false;
    if (seen.its->route == Route::kMpiUncompared) {
      --seen.its->calls_left;
      if (HasPairwiseCounts(call.collective)) pairwise_counts_.Add(call);
      Note(signature, Route::kMpiUncompared);
      code = RunInMpi(in_mpi);
      return true;
    }
    if (call.collective != Collective::kAllreduce || seen.its->route != Route::kFusecomm ||
        signature.bytes == 0 || !LayoutOf(call.recv.type).is_dense || !is_idle() ||
        uncompared_ >= kUncomparedCallsForDigest) {
      return false;
    }
    --seen.its->calls_left;
    Note(signature, Route::kFusecomm);
    code = AllReduce(call.send.base, call.recv.base,
                     signature.bytes >> std::countr_zero(signature.element.bytes), seen.reduction);
    return true;
  }

  // A blocking collective. `in_mpi` makes the same call of the MPI. Returns an MPI error code.
  int Run(const Call& call, const std::function<int()>& in_mpi);

  // An MPI_Iallreduce, which never waits.
  struct Started {
    bool needs_mpi;                      // The caller must start it there.
    std::shared_ptr<Transfer> transfer;  // What else to wait for, if anything.
  };
  Started Start(const Call& call);

  // The MPI's communicator is gone. Ranks compare that like any call, but without waiting.
  void End();
  void WaitUntilIdle() { queue_.WaitForSize(0); }
  bool is_idle() const { return queue_.size() == 0; }
  bool has_failed() const { return comm_.has_failed(); }

  // Gives the failure to the error handler of the MPI's communicator, and returns its error code.
  int Raise();
  // A peer may leave a twin whose communicator it has freed.
  bool has_failure_to_raise() const {
    return has_failed() && error_code_ == 0 &&
           (handle_ != 0 || comm_.status() != FUSECOMM_PEER_LOST);
  }

  // From the watchdog's thread.
  void Watch();

  int rank() const { return comm_.rank(); }
  int size() const { return comm_.size(); }
  const std::vector<int>& members() const { return members_; }
  void set_handle(Handle comm) { handle_ = comm; }
  void AddTo(Counters& counters) const;

 private:
  using Place = CallLog::Place;

  // A label slows a small call on fusecomm, so it carries the digest only after so many in the MPI.
  static constexpr uint64_t kUncomparedCallsForDigest = 32;

  // A signature that the ranks have compared.
  struct Seen {
    uint64_t hash = 0;
    Tuner::Class* its = nullptr;  // If that is sure to be the class of its next call.
    Reduction reduction{};
  };

  void Note(const Signature& signature, Route route) {
    const Collective collective = signature.collective;
    log_.Add(signature);
    ++counters_.calls[static_cast<size_t>(collective)][static_cast<size_t>(route)];
    uncompared_ += route == Route::kMpiUncompared;
    meetings_ += collective == Collective::kBarrier ||
                 (signature.bytes > 0 && collective != Collective::kIallreduce &&
                  !GoesToRoot(collective) && !ComesFromRoot(collective));
  }

  template <typename InMpi>
  int RunInMpi(const InMpi& in_mpi) {
    log_.set_place(Place::kInMpi);
    const int code = in_mpi();
    log_.set_place(Place::kReturned);
    return code;
  }

  enum class Freedom { kEither, kOnlyFusecomm, kOnlyMpi };
  Freedom FreedomOf(const Signature& signature) const;
  uint64_t AgreedBytes(Collective pairwise);

  // Compares the call, and if `moves_data` runs it. Returns whether that went well.
  bool RunOnFusecomm(const Call& call, const Signature& signature, bool moves_data, bool is_repeat);
  int AllReduce(const void* in, void* out, size_t count, Reduction reduction);
  void RunBlocking(const Call& call, const Signature& signature, bool moves_data);
  bool ReturnsEarly(const Call& call, const Signature& signature) const;
  void WaitBriefly(bool is_repeat);
  void CheckOwnParts(const Call& call);
  void WriteLabel(const Signature& signature, bool describes, Label& label);
  std::string Cause() const;
  std::string DescribeFailure() const;

  // The size that a collective with pairwise counts is expected to have, which all ranks know.
  struct Forecast {
    uint64_t bytes = 0;
    std::shared_ptr<PairwiseCounts::Comparison> next;
    uint64_t meetings_when_started = 0;
  };

  const Settings settings_;
  const bool is_on_shared_memory_;
  const bool takes_non_blocking_calls_;
  const std::vector<int> members_;
  Communicator comm_;
  uint64_t meetings_ = 0;    // Calls that no rank can leave before all have entered.
  uint64_t uncompared_ = 0;  // Calls since the last comparison.
  int element_comparisons_ = 0;
  std::chrono::microseconds long_patience_{50'000};
  std::atomic<Handle> handle_ = 0;
  std::atomic<int> error_code_ = 0;
  std::atomic<bool> may_skip_non_blocking_ = false;
  Counters counters_;
  PairwiseCounts pairwise_counts_;
  std::array<Forecast, kCollectives> forecasts_;
  std::array<Seen, 1024> seen_{};
  Tuner::Class always_on_fusecomm_;
  Queue queue_;
  Tuner tuner_;
  CallLog log_;
  Watchdog watchdog_;
};

}  // namespace fusecomm::mpi
