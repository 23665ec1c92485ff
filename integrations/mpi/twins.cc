#include "integrations/mpi/twins.h"

#include <algorithm>
#include <list>
#include <numeric>

#include "integrations/mpi/ticker.h"

namespace fusecomm::mpi {
namespace {

constexpr size_t kMostSpareTwins = 8;

bool WatchTwins();

struct Entry {
  std::shared_ptr<Twin> twin;  // Null while it is being made.
  int64_t id = 0;              // Tells twins with the same members apart.
  bool is_spare = false;
};

struct Registry {
  Settings settings;
  int keyval = 0;
  Handle world_group = 0;
  std::atomic<int64_t> last_id = 0;
  Ticker watchdog{Watchdog::kInterval, WatchTwins};

  // Guards the rest, and changes of `twin_table`. Nobody calls the MPI while holding it.
  std::mutex mutex;
  std::list<Entry> entries;  // Spare ones are in the order in which they were freed.
  Counters counters;         // Of those that are gone.
  bool has_ended = false;
};

// Never destroyed, since a program may exit while the watchdog runs.
Registry& registry = *new Registry;

using Place = std::list<Entry>::iterator;

bool WatchTwins() {
  Queue::ProgressAll();
  const std::lock_guard lock(registry.mutex);
  for (const Entry& entry : registry.entries) {
    if (entry.twin != nullptr) entry.twin->Watch();
  }
  return true;
}

// In MPI_COMM_WORLD. Empty if some are of another job, which may be running without us.
std::vector<int> MembersOf(Handle comm) {
  int size = 0;
  Handle group = 0;
  pmpi.Comm_size(comm, &size);
  pmpi.Comm_group(comm, &group);
  std::vector<int> ranks(size);
  std::vector<int> members(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  pmpi.Group_translate_ranks(group, size, ranks.data(), registry.world_group, members.data());
  pmpi.Group_free(&group);
  return std::ranges::min(members) >= 0 ? members : std::vector<int>();
}

void Erase(Place place) {
  if (place->twin != nullptr) place->twin->AddTo(registry.counters);
  registry.entries.erase(place);
}

// A failure that has not been raised waits for MPI_Finalize.
void DropOldSpares() {
  size_t spares = std::ranges::count_if(registry.entries, &Entry::is_spare);
  for (Place place = registry.entries.begin(); place != registry.entries.end();) {
    const Place oldest = place++;
    if (spares <= kMostSpareTwins && registry.entries.size() < kMostTwins) return;
    if (!oldest->is_spare || !oldest->twin->is_idle() || oldest->twin->has_failure_to_raise()) {
      continue;
    }
    Erase(oldest);
    --spares;
  }
}

// Returns the newest spare twin of these members, which is then no longer spare.
std::optional<Place> TakeSpare(const std::vector<int>& members) {
  std::optional<Place> newest;
  for (Place place = registry.entries.begin(); place != registry.entries.end(); ++place) {
    if (place->is_spare && !place->twin->has_failed() && place->twin->members() == members &&
        (!newest || place->id > (*newest)->id)) {
      newest = place;
    }
  }
  if (newest) (*newest)->is_spare = false;
  return newest;
}

void Publish(Twin& twin, Handle comm) {
  twin.set_handle(comm);
  size_t place = 0;
  while (twin_table.comms[place] != 0) ++place;
  twin_table.twins[place] = &twin;
  twin_table.comms[place].store(comm, std::memory_order_release);  // Pairs with TwinOf().
  if (place == twin_table.used) ++twin_table.used;
}

void Withdraw(const Twin& twin) {
  for (size_t place = 0; place < twin_table.used; ++place) {
    if (twin_table.twins[place] == &twin) twin_table.comms[place] = 0;
  }
}

// The MPI calls this when it frees a communicator, by whichever function.
int OnFree(Handle /*comm*/, int /*keyval*/, void* attribute, void* /*state*/) {
  const std::lock_guard lock(registry.mutex);
  if (registry.has_ended) return 0;
  const Place place = std::ranges::find_if(
      registry.entries, [attribute](const Entry& entry) { return &entry == attribute; });
  Withdraw(*place->twin);
  place->twin->set_handle(0);
  place->twin->End();
  place->is_spare = true;
  registry.entries.splice(registry.entries.end(), registry.entries, place);
  return 0;
}

// Returns an error only on a rank that has caused it.
std::string TryToMakeTwin(Handle comm) {
  int is_inter = 0;
  if (comm == pmpi.comm_null || pmpi.Comm_test_inter(comm, &is_inter) != 0 || is_inter != 0)
    return {};
  std::vector<int> members = MembersOf(comm);
  if (members.size() < 2) return {};

  Queue::ProgressAll();  // Spare twins can go only once they are idle.
  std::unique_lock lock(registry.mutex);
  if (registry.has_ended) return {};
  const std::optional<Place> spare = TakeSpare(members);
  DropOldSpares();
  std::optional<Place> fresh;
  if (registry.entries.size() < kMostTwins)
    fresh = registry.entries.emplace(registry.entries.end());
  lock.unlock();

  const int64_t spare_id = spare ? (*spare)->id : 0;
  std::array<int64_t, 4> votes{spare_id, -spare_id, !fresh,
                               members[0] == pmpi.world_rank ? ++registry.last_id : 0};
  Maximise(votes, comm);
  const auto [highest_spare, minus_lowest_spare, lacks_room, new_id] = votes;
  const bool reuses = highest_spare > 0 && highest_spare == -minus_lowest_spare;
  const Connection connection = reuses || lacks_room != 0 ? Connection() : Connect(comm);
  std::shared_ptr<Twin> made;
  if (connection.comm != nullptr)
    made = std::make_shared<Twin>(connection, std::move(members), registry.settings);

  lock.lock();
  if (spare) (*spare)->is_spare = !reuses;
  if (fresh && made == nullptr) Erase(*fresh);
  if (!reuses && made == nullptr) return connection.error;
  Entry& entry = reuses ? **spare : **fresh;
  if (!reuses) entry = {made, new_id};
  Publish(*entry.twin, comm);
  lock.unlock();
  pmpi.Comm_set_attr(comm, registry.keyval, &entry);
  return {};
}

}  // namespace

std::string StartTwins(const Settings& settings) {
  registry.settings = settings;
  pmpi.Comm_group(pmpi.world, &registry.world_group);
  pmpi.Comm_create_keyval(CopyNoAttribute, OnFree, &registry.keyval, nullptr);
  std::string error = TryToMakeTwin(pmpi.world);
  registry.has_ended = TwinOf(pmpi.world) == nullptr;
  if (!registry.has_ended) registry.watchdog.Wake();
  return error;
}

void MakeTwin(Handle comm) { TryToMakeTwin(comm); }

Counters EndTwins() {
  std::vector<std::shared_ptr<Twin>> twins;
  {
    const std::lock_guard lock(registry.mutex);
    registry.has_ended = true;
    for (const Entry& entry : registry.entries) {
      Withdraw(*entry.twin);
      if (!entry.is_spare) entry.twin->End();
      twins.push_back(entry.twin);
    }
  }
  // A failure must be raised even if another twin waits for the ranks that it has stopped.
  for (Backoff backoff; !twins.empty(); backoff.Pause()) {
    Queue::ProgressAll();
    pmpi.Progress();
    std::erase_if(twins, [](const std::shared_ptr<Twin>& twin) {
      if (!twin->is_idle()) return false;
      if (twin->has_failure_to_raise()) twin->Raise();
      return true;
    });
  }
  registry.watchdog.Stop();
  Queue::StopTicker();
  // Leaving would fail the other ranks' watchdogs, if they still listened.
  pmpi.Barrier(pmpi.own_world);
  while (!registry.entries.empty()) Erase(registry.entries.begin());
  pmpi.Group_free(&registry.world_group);
  return registry.counters;
}

}  // namespace fusecomm::mpi
