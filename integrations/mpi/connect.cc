#include "integrations/mpi/connect.h"

#include <algorithm>
#include <cstdlib>

#include "integrations/mpi/queue.h"

namespace fusecomm::mpi {
namespace {

double UnlessUserHasTimeout(double seconds) {
  return std::getenv("FUSECOMM_TIMEOUT") != nullptr ? 0 : seconds;
}

bool OnAnyRank(bool own, Handle comm) {
  std::array<int64_t, 1> any{own};
  Maximise(any, comm);
  return any[0] != 0;
}

fusecomm_comm* Create(Handle comm, std::string& error) {
  struct Context {
    Handle comm;
    bool has_given_up = false;
  } context{comm};
  const fusecomm_bootstrap bootstrap{
      sizeof(bootstrap), &context, [](void* opaque, const void* in, void* out, size_t bytes) {
        // A rank that has failed is in the vote below, and would never join the all-gather.
        auto& context = *static_cast<Context*>(opaque);
        context.has_given_up = context.has_given_up || OnAnyRank(false, context.comm);
        if (context.has_given_up) return 1;
        return pmpi.Allgather(const_cast<void*>(in), bytes, pmpi.byte, out, bytes, pmpi.byte,
                              context.comm);
      }};
  constexpr double kForever = 1e9;  // A rank of an MPI program may compute for as long as it likes.
  fusecomm_comm_options options{.struct_size = sizeof(options),
                                .timeout_seconds = UnlessUserHasTimeout(kForever),
                                .bootstrap = &bootstrap};
  pmpi.Comm_rank(comm, &options.rank);
  pmpi.Comm_size(comm, &options.world_size);
  fusecomm_comm* made = nullptr;
  const bool has_failed = fusecomm_comm_create(&options, &made) != FUSECOMM_OK;
  if (!context.has_given_up && !OnAnyRank(has_failed, comm)) return made;
  if (has_failed && !context.has_given_up) error = fusecomm_last_error();
  fusecomm_comm_destroy_within(made, 0);
  return nullptr;
}

template <typename AllReduce>
Queue::Clock::duration LeastTimeOfTwo(const AllReduce& all_reduce) {
  constexpr int kTries = 8;
  Queue::Clock::duration least = Queue::Clock::duration::max();
  for (int tries = 0; tries < kTries; ++tries) {
    const Queue::Clock::time_point start = Queue::Clock::now();
    all_reduce();
    all_reduce();
    least = std::min(least, Queue::Clock::now() - start);
  }
  return least;
}

// A firewall may stop our connections and not the MPI's. The program must then run without us.
void TryNetwork(Connection& connection, Handle comm) {
  constexpr double kSecondsToConnect = 30;
  const fusecomm_call_options options{.struct_size = sizeof(options),
                                      .timeout_seconds = UnlessUserHasTimeout(kSecondsToConnect)};
  int64_t in = 0;
  int64_t out = 0;
  const auto ours = LeastTimeOfTwo([&] {
    const WaitHook hook;
    if (fusecomm_all_reduce(connection.comm, &in, &out, 1, FUSECOMM_INT64, FUSECOMM_MAX, &options,
                            nullptr) != FUSECOMM_OK) {
      connection.error = fusecomm_last_error();
    }
  });
  const auto theirs = LeastTimeOfTwo([&] {
    Handle request = 0;
    pmpi.Iallreduce(&in, &out, 1, pmpi.int64, pmpi.max, comm, &request);
    pmpi.Wait(&request, pmpi.status_ignore());
  });
  connection.suits_non_blocking_calls = !OnAnyRank(ours > theirs, comm);
  if (OnAnyRank(!connection.error.empty(), comm))
    fusecomm_comm_destroy_within(std::exchange(connection.comm, nullptr), 0);
}

}  // namespace

Connection Connect(Handle comm) {
  Connection connection;
  connection.comm = Create(comm, connection.error);
  if (connection.comm == nullptr) return connection;
  fusecomm_comm_info info{.struct_size = sizeof(info)};
  fusecomm_comm_get_info(connection.comm, &info);
  connection.is_on_shared_memory = std::string_view(info.backend) == "shm";
  connection.suits_non_blocking_calls = true;
  if (!connection.is_on_shared_memory) TryNetwork(connection, comm);
  return connection;
}

}  // namespace fusecomm::mpi
