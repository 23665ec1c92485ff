#include "integrations/mpi/tuner.h"

#include <algorithm>
#include <numeric>

namespace fusecomm::mpi {
namespace {

constexpr uint32_t kRounds = 3;
// What a route may lose to the last one, which is the barest form of the MPI, and still be chosen.
constexpr float kAllowance = 1.03;
// Trials may cost this part of a class's time, and less once they repeat their result.
constexpr float kShareOfTrials = 0.02;
// From this size on, comparing costs too little to be skipped.
constexpr uint64_t kAlwaysComparedBytes = 4 << 20;

uint32_t CallsInBlock(uint64_t bytes) {
  return bytes <= (64 << 10) ? 8 : bytes <= (2 << 20) ? 4 : 2;
}

// An all-reduce of one time for each route.
struct Times final : Operation {
  explicit Times(fusecomm_op op) : op(op) {}

  fusecomm_status Start(fusecomm_comm* comm, fusecomm_request** request) override {
    const fusecomm_call_options options{.struct_size = sizeof(options),
                                        .label = "the times of earlier calls"};
    return fusecomm_all_reduce(comm, values.data(), values.data(), values.size(), FUSECOMM_FLOAT32,
                               op, &options, request);
  }

  fusecomm_op op;
  std::array<float, kRoutes> values{};
};

}  // namespace

struct Tuner::Trial {
  uint32_t length() const { return kRounds * routes.size() * block; }

  std::vector<Route> routes;
  uint32_t block = 0;
  Route route_before{};
  uint32_t calls = 0;
  std::array<std::vector<float>, kRoutes> times;  // In the order of `routes`.
  std::shared_ptr<Times> sum;
  std::shared_ptr<Times> slowest;
  uint64_t meetings_when_shared = 0;
};

Tuner::Tuner(const Settings& settings, Queue& queue, const uint64_t& meetings)
    : settings_(settings), queue_(queue), meetings_(meetings) {}

Tuner::~Tuner() = default;

std::vector<Route> Tuner::Candidates(uint64_t bytes, bool allows_fusecomm) const {
  if (allows_fusecomm && settings_.route == RouteSetting::kFusecomm) return {Route::kFusecomm};
  std::vector<Route> routes;
  if (allows_fusecomm) routes.push_back(Route::kFusecomm);
  // Comparing a tiny call takes as long as running it on fusecomm.
  const bool is_pointless = allows_fusecomm && bytes < 2048;
  if (settings_.compare != CompareSetting::kLater && !is_pointless) routes.push_back(Route::kMpi);
  if (settings_.compare == CompareSetting::kLater ||
      (settings_.compare == CompareSetting::kFastest && bytes < kAlwaysComparedBytes)) {
    routes.push_back(Route::kMpiUncompared);
  }
  return routes;
}

Tuner::Choice Tuner::Advance(Class& its, Collective collective, bool allows_fusecomm) {
  Sizes& sizes = classes_[static_cast<size_t>(collective)][allows_fusecomm];
  const uint64_t bytes = (uint64_t{1} << (&its - sizes.data())) / 2;
  if (its.trial == nullptr) {
    std::vector<Route> routes = Candidates(bytes, allows_fusecomm);
    if (!its.has_begun || routes.size() == 1) {
      Begin(sizes, its, routes, CallsInBlock(bytes));
      return {its.route};
    }
    if (routes.back() == Route::kMpiUncompared) may_skip_ = true;
    its.trial = std::make_shared<Trial>(Trial{std::move(routes), CallsInBlock(bytes), its.route});
  }

  Trial& trial = *its.trial;
  if (trial.calls < trial.length()) {
    const uint32_t call = trial.calls++;
    const size_t turn = call / trial.block % trial.routes.size();
    // The first call of a block pays for the change of route.
    return {trial.routes[turn], call % trial.block == 0 ? nullptr : &trial.times[turn]};
  }

  if (trial.sum == nullptr) ShareTimes(trial);
  // Waiting for the others' times must not hold up a rank that the MPI would let run ahead.
  const bool is_rooted = GoesToRoot(collective) || ComesFromRoot(collective);
  const bool may_be_ahead =
      bytes == 0 ? collective != Collective::kBarrier
                 : is_rooted && (bytes <= kLargestEagerBytes || HasPairwiseCounts(collective));
  if (may_be_ahead && meetings_ == trial.meetings_when_shared &&
      trial.calls < trial.length() + kMostCallsAhead) {
    its.route = trial.routes.back();
    its.calls_left = trial.block - 1;
    trial.calls += trial.block;
    return {its.route};
  }
  queue_.WaitFor(*trial.slowest);
  Decide(its);
  return {its.route};
}

// Until its first trial, a class follows the nearest smaller one that has had a trial.
void Tuner::Begin(Sizes& sizes, Class& its, const std::vector<Route>& routes, uint32_t block) {
  constexpr int kFurthestNeighbour = 4;
  its.has_begun = true;
  its.route = routes.front();
  its.calls_left = routes.size() == 1 ? UINT32_MAX : 4 * block;
  const int index = &its - sizes.data();
  for (int other = std::max(index - kFurthestNeighbour, 0); other < index; ++other) {
    if (sizes[other].wins == 0 || routes.size() == 1) continue;
    its.route =
        std::ranges::count(routes, sizes[other].route) > 0 ? sizes[other].route : routes.back();
  }
  if (its.route == Route::kMpiUncompared) may_skip_ = true;
}

void Tuner::ShareTimes(Trial& trial) {
  trial.sum = std::make_shared<Times>(FUSECOMM_SUM);
  trial.slowest = std::make_shared<Times>(FUSECOMM_MAX);
  for (size_t turn = 0; turn < trial.routes.size(); ++turn) {
    std::vector<float>& times = trial.times[turn];
    if (times.empty()) continue;  // The calls have failed.
    // The longest ones are interruptions. A median would also hide what every third call costs.
    std::ranges::sort(times);
    times.resize(std::max<size_t>(times.size() * 7 / 8, 1));
    trial.sum->values[turn] = trial.slowest->values[turn] =
        std::reduce(times.begin(), times.end()) / times.size();
  }
  trial.meetings_when_shared = meetings_;
  queue_.Push(trial.sum);
  queue_.Push(trial.slowest);
}

// A route must be good both for the average rank and for the slowest one.
void Tuner::Decide(Class& its) {
  const std::shared_ptr<Trial> trial = std::move(its.trial);
  const size_t last = trial->routes.size() - 1;
  std::vector<float> costs;
  for (size_t turn = 0; turn < last; ++turn) {
    costs.push_back(std::max(trial->sum->values[turn] / trial->sum->values[last],
                             trial->slowest->values[turn] / trial->slowest->values[last]));
  }
  costs.push_back(kAllowance);
  const auto best = std::ranges::min_element(costs);
  const Route route = trial->routes[best - costs.begin()];
  its.wins = route == trial->route_before ? std::min(its.wins + 1, 5) : 1;
  its.route = route;

  float calls_lost = 0;
  for (const float cost : costs) calls_lost += (cost / *best - 1) * kRounds * trial->block;
  const float least = 8.0F * trial->length();
  const float calls = std::max(least, std::min(1000 * least, calls_lost / kShareOfTrials));
  its.calls_left = static_cast<uint32_t>(calls) << (its.wins - 1);
}

}  // namespace fusecomm::mpi
