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
  struct Traits {
    bool is_on_shared_memory;
    bool takes_non_blocking;
  };

  // `members` are ranks of MPI_COMM_WORLD.
  Twin(fusecomm_comm* comm, std::vector<int> members, const Settings& settings, Traits traits);

  // A blocking collective. `in_mpi` makes the same call of the MPI. Returns an MPI error code.
  template <typename InMpi>
  [[gnu::always_inline]] int Run(const Call& call, const InMpi& in_mpi) {
    Signature signature;
    if (!Sign(call, size(), signature) ||
        (HasPairwiseCounts(call.collective) && !pairwise_counts_.Add(call))) [[unlikely]]
      return in_mpi();
    const bool is_repeat = log_.Add(signature);
    const Tuner::Choice choice = Choose(signature);
    if (choice.times != nullptr) [[unlikely]] {
      const Queue::Clock::time_point start = Queue::Clock::now();
      const int code = Take(choice.route, call, signature, is_repeat, in_mpi);
      choice.times->push_back((Queue::Clock::now() - start).count() + 1);
      return code;
    }
    return Take(choice.route, call, signature, is_repeat, in_mpi);
  }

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
  bool has_raised() const { return error_code_ != 0; }

  // From the watchdog's thread.
  void Watch();

  int rank() const { return comm_.rank(); }
  int size() const { return comm_.size(); }
  const std::vector<int>& members() const { return members_; }
  void set_handle(Handle comm) { handle_ = comm; }
  void AddTo(Counters& counters) const;

 private:
  using Place = CallLog::Place;

  [[gnu::always_inline]] Tuner::Choice Choose(const Signature& signature) {
    const Collective collective = signature.collective;
    const Freedom freedom = Reduces(collective) ? FreedomOf(signature) : FreedomToMove();
    const bool is_pairwise = HasPairwiseCounts(collective);
    const Tuner::Choice choice =
        freedom == Freedom::kOnlyFusecomm
            ? Tuner::Choice{Route::kFusecomm}
            : tuner_.Choose(collective, is_pairwise ? AgreedBytes(collective) : signature.bytes,
                            freedom == Freedom::kEither);
    if (collective == Collective::kBarrier ||
        (signature.bytes > 0 && !GoesToRoot(collective) && !ComesFromRoot(collective))) {
      ++meetings_;
    }
    return choice;
  }

  template <typename InMpi>
  [[gnu::always_inline]] int Take(Route route, const Call& call, const Signature& signature,
                                  bool is_repeat, const InMpi& in_mpi) {
    if (route == Route::kMpiUncompared && is_repeat && !has_failed()) {
      ++uncompared_;
    } else {
      if (route == Route::kMpiUncompared) route = Route::kMpi;
      if (!RunOnFusecomm(call, signature, route == Route::kFusecomm, is_repeat)) return Raise();
    }
    ++counters_.calls[static_cast<size_t>(call.collective)][static_cast<size_t>(route)];
    if (route == Route::kFusecomm) return 0;
    log_.set_place(Place::kInMpi);
    const int code = in_mpi();
    log_.set_place(Place::kReturned);
    return code;
  }

  enum class Freedom { kEither, kOnlyFusecomm, kOnlyMpi };
  Freedom FreedomToMove() const {
    return settings_.route == RouteSetting::kMpi ? Freedom::kOnlyMpi : Freedom::kEither;
  }
  Freedom FreedomOf(const Signature& reduction) const;
  uint64_t AgreedBytes(Collective pairwise);

  // Compares the call, and if `moves_data` runs it. Returns whether that went well.
  bool RunOnFusecomm(const Call& call, const Signature& signature, bool moves_data, bool is_repeat);
  void RunBlocking(const Call& call, const Signature& signature, bool moves_data);
  bool ReturnsEarly(const Call& call, const Signature& signature) const;
  void CheckOwnParts(const Call& call);
  void WriteLabel(const Signature& signature, bool describes, Label& label);
  std::string DescribeFailure() const;

  // The size that a collective with pairwise counts is expected to have, which all ranks know.
  struct Forecast {
    uint64_t bytes = 0;
    std::shared_ptr<PairwiseCounts::Comparison> next;
    uint64_t meetings_when_started = 0;
  };

  const Settings settings_;
  const Traits traits_;
  const std::vector<int> members_;
  Communicator comm_;
  uint64_t meetings_ = 0;    // Calls that no rank can leave before all have entered.
  uint64_t uncompared_ = 0;  // Calls since the last comparison.
  int element_comparisons_ = 0;
  std::atomic<Handle> handle_ = 0;
  std::atomic<int> error_code_ = 0;
  std::atomic<bool> may_skip_non_blocking_ = false;
  Counters counters_;
  PairwiseCounts pairwise_counts_;
  std::array<Forecast, kCollectives> forecasts_;
  Queue queue_;
  Tuner tuner_;
  CallLog log_;
  Watchdog watchdog_;
};

}  // namespace fusecomm::mpi
