// Chooses between fusecomm and the MPI, by timing the program's own calls.
//
// Calls of one collective whose sizes have the same power of two form a class. Now and then a class
// has a trial, in which blocks of its calls take each route in turn. The ranks combine their mean
// times, and the class takes the best route until the next trial. Every step depends only on the
// number of calls and on those combined times, so all ranks choose alike.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "integrations/mpi/call.h"
#include "integrations/mpi/queue.h"
#include "integrations/mpi/settings.h"

namespace fusecomm::mpi {

enum class Route : uint8_t {
  kFusecomm,
  kMpi,            // After the ranks have compared their calls.
  kMpiUncompared,  // At once. The next comparison covers this call too.
};
inline constexpr size_t kRoutes = 3;

class Tuner {
 public:
  struct Trial;
  struct Class {
    uint32_t calls_left = 0;  // On `route`, until Advance().
    Route route = Route::kFusecomm;
    bool has_begun = false;
    uint8_t wins = 0;  // Of `route`, in a row.
    std::shared_ptr<Trial> trial;
  };

  struct Choice {
    Route route;
    std::vector<float>* times = nullptr;  // Where the call's time goes, if it is wanted.
  };

  // `meetings` counts the calls that no rank can leave before all have entered.
  Tuner(const Settings& settings, Queue& queue, const uint64_t& meetings);
  ~Tuner();

  Class& ClassOf(Collective collective, uint64_t bytes, bool allows_fusecomm) {
    Sizes& sizes = classes_[static_cast<size_t>(collective)][allows_fusecomm];
    return sizes[std::min<size_t>(std::bit_width(bytes), sizes.size() - 1)];
  }

  // For the next call of `its` class.
  Choice Choose(Class& its, Collective collective, bool allows_fusecomm) {
    if (its.calls_left == 0) return Advance(its, collective, allows_fusecomm);
    --its.calls_left;
    return {its.route};
  }

  // Whether it has ever chosen kMpiUncompared, or is about to. For any thread.
  bool may_skip() const { return may_skip_.load(std::memory_order_relaxed); }

 private:
  using Sizes = std::array<Class, 36>;

  Choice Advance(Class& its, Collective collective, bool allows_fusecomm);
  std::vector<Route> Candidates(uint64_t bytes, bool allows_fusecomm) const;
  void Begin(Sizes& sizes, Class& its, const std::vector<Route>& routes, uint32_t block);
  void ShareTimes(Trial& trial);
  static void Decide(Class& its);

  const Settings settings_;
  Queue& queue_;
  const uint64_t& meetings_;
  std::atomic<bool> may_skip_ = false;
  std::array<std::array<Sizes, 2>, kCollectives> classes_;
};

// How many small rooted calls a rank that only gives data may be ahead of the others.
inline constexpr size_t kMostCallsAhead = 4096;
// Up to this size of a part, MPIs let such a rank return before the others have come.
inline constexpr size_t kLargestEagerBytes = 64 << 10;

}  // namespace fusecomm::mpi
