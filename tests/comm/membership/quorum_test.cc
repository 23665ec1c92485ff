// The rule for going on, and the rounds that apply it, with faults at chosen messages. The tests of
// tests/comm/hosts do the same with real processes and networks.
#include "comm/membership/quorum.h"

#include <mutex>
#include <numeric>
#include <random>
#include <thread>

#include "absl/strings/str_join.h"
#include "comm/membership/survivors.h"
#include "tests/support/ranks.h"

namespace fusecomm::test {
namespace {

TEST_CASE("of two sides, exactly one has the quorum, whoever has died with or without a vote") {
  enum Fate { kLeft, kRight, kDead, kDeadAfterVotingLeft, kFates };
  const int size = GENERATE(range(1, 7));
  std::vector<Membership> history = {{kNoVote, std::vector<int>(size)}};
  std::iota(history[0].ranks.begin(), history[0].ranks.end(), 0);
  for (int fates = 0; fates < std::pow(+kFates, size); ++fates) {
    std::vector<int> left;
    std::vector<int> right;
    Deaths deaths;
    for (int rank = 0, rest = fates; rank < size; ++rank, rest /= kFates) {
      if (rest % kFates == kLeft || rest % kFates == kDeadAfterVotingLeft) left.push_back(rank);
      if (rest % kFates == kRight) right.push_back(rank);
      if (rest % kFates >= kDead) deaths[rank] = rest % kFates == kDead ? kNoVote : 77;
    }
    if (left.empty() && right.empty()) continue;
    INFO(absl::StrJoin(left, ",") << " against " << absl::StrJoin(right, ","));
    REQUIRE(HasQuorum(left, deaths, history) != HasQuorum(right, deaths, history));
  }
}

// Or a side that is still in the old rounds, and one that has the new communicator, could both win.
TEST_CASE("a tie goes to the first rank of the new communicator, even if that is a joiner") {
  const std::vector<Membership> history = {{7, {3, 0, 1, 2}}};
  CHECK_FALSE(HasQuorum(std::array{0, 1}, {}, history));
  CHECK(HasQuorum(std::array{2, 3}, {}, history));
}

struct Killed {};

// Each step of a rank is a moment at which it may die, or at which the network may part.
struct Network {
  int size;
  std::map<int, int> steps_to_live;
  int steps_until_parted = -1;
  uint32_t side = 0;  // A bit for each rank.
  bool has_witnesses = true;

  std::mutex mutex;
  std::vector<std::vector<std::string>> mail{static_cast<size_t>(size)};
  std::vector<Vote> votes = std::vector<Vote>(size);
  std::set<int> closed;
  Deaths deaths;

  bool Parts(int a, int b) const {
    return steps_until_parted == 0 && (side >> a & 1) != (side >> b & 1);
  }
};

class Channel final : public OutOfBandChannel {
 public:
  Channel(Network& network, int rank) : network_(network), rank_(rank) {}
  ~Channel() override {
    const std::scoped_lock lock(network_.mutex);
    network_.closed.insert(rank_);
    network_.deaths[rank_] = network_.votes[rank_];
  }

  absl::Status Broadcast(std::string_view text) override {
    for (int peer = network_.size - 1; peer >= 0; --peer) {
      const std::scoped_lock lock(network_.mutex);
      Step();
      if (!network_.Parts(rank_, peer)) network_.mail[peer].emplace_back(text);
    }
    return absl::OkStatus();
  }
  std::vector<std::string> Collect() override {
    const std::scoped_lock lock(network_.mutex);
    return std::exchange(network_.mail[rank_], {});
  }
  void Deliver(const std::vector<int>& /*ranks*/) override {}
  Reach ReachOf(int rank) const override {
    const std::scoped_lock lock(network_.mutex);
    return network_.closed.contains(rank) || network_.Parts(rank_, rank) ? Reach::kCutOff
                                                                         : Reach::kReached;
  }
  // Word of a death crosses even a partition, as when that has healed.
  Deaths KnownDeaths() const override {
    const std::scoped_lock lock(network_.mutex);
    return network_.has_witnesses ? network_.deaths : Deaths();
  }
  absl::Status RecordVote(Vote vote) override {
    const std::scoped_lock lock(network_.mutex);
    Step();
    network_.votes[rank_] = vote;
    return absl::OkStatus();
  }

 private:
  void Step() {
    if (network_.steps_until_parted > 0) --network_.steps_until_parted;
    const auto left = network_.steps_to_live.find(rank_);
    if (left != network_.steps_to_live.end() && left->second-- == 0) throw Killed();
  }

  Network& network_;
  int rank_;
};

// As Regroup(), with one exchange for a new communicator's start-up. Nothing if it does not go on.
std::vector<int> Regroup(Network& network, int rank, Duration patience) try {
  Channel channel(network, rank);
  Survivors survivors(channel, rank, Numbering::Fresh(network.size), {});
  for (int rounds = 0; rounds < 2 * network.size + 2; ++rounds) {
    const absl::StatusOr<Roster> roster = survivors.Meet({}, patience);
    if (!roster.ok()) break;
    Deadline deadline(patience);
    bool all_heard = survivors.Say(absl::StrCat(rank), "").ok();
    for (const int member : roster->members)
      all_heard = all_heard && survivors.Hear(absl::StrCat(member), deadline).ok();
    if (all_heard && survivors.Confirm(deadline)) return roster->members;
  }
  return {};
} catch (const Killed&) {
  return {};
}

std::vector<std::vector<int>> RostersAfter(Network& network, Duration patience) {
  std::vector<std::vector<int>> rosters(network.size);
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < network.size; ++rank)
    threads.emplace_back([&, rank] { rosters[rank] = Regroup(network, rank, patience); });
  threads.clear();
  return rosters;
}

int Trials() {
  return getenv("QUORUM_TRIALS") != nullptr ? std::stoi(getenv("QUORUM_TRIALS")) : 150;
}

TEST_CASE("whenever ranks die before witnesses, all the others go on together") {
  const int seed = GENERATE(range(0, Trials()));
  std::mt19937 random(seed);
  Network network{.size = 2 + static_cast<int>(random() % 5)};
  for (int deaths = 1 + static_cast<int>(random() % (network.size - 1)); deaths > 0; --deaths)
    network.steps_to_live[static_cast<int>(random() % network.size)] =
        static_cast<int>(random() % (7 * network.size));
  const std::vector<std::vector<int>> rosters = RostersAfter(network, std::chrono::seconds(5));
  std::set<std::vector<int>> outcomes;
  for (int rank = 0; rank < network.size; ++rank) {
    const auto left = network.steps_to_live.find(rank);
    if (left == network.steps_to_live.end() || left->second >= 0) outcomes.insert(rosters[rank]);
  }
  INFO("seed " << seed);
  CHECK(outcomes.size() == 1);
  CHECK(!outcomes.begin()->empty());
}

TEST_CASE("whenever the network parts and ranks die, any two rosters that succeed overlap") {
  const int seed = GENERATE(range(0, Trials()));
  std::mt19937 random(seed);
  Network network{.size = 2 + static_cast<int>(random() % 5)};
  network.steps_until_parted = static_cast<int>(random() % (5 * network.size * network.size));
  network.side = random();
  network.has_witnesses = random() % 4 != 0;
  for (int deaths = static_cast<int>(random() % 3); deaths > 0; --deaths)
    network.steps_to_live[static_cast<int>(random() % network.size)] =
        static_cast<int>(random() % (7 * network.size));
  const std::vector<std::vector<int>> rosters =
      RostersAfter(network, std::chrono::milliseconds(30));
  for (const std::vector<int>& one : rosters) {
    for (const std::vector<int>& other : rosters) {
      INFO("seed " << seed << ": " << absl::StrJoin(one, ",") << " and "
                   << absl::StrJoin(other, ","));
      REQUIRE(
          (one.empty() || other.empty() || std::ranges::find_first_of(one, other) != one.end()));
    }
  }
}

}  // namespace
}  // namespace fusecomm::test
