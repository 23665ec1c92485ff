// LightGBM's network on fusecomm: a complete example of embedding the C ABI in a framework.
// docs/lightgbm.md walks through it, and train.py uses it.
#include <fusecomm.h>

#include <cstring>
#include <stdexcept>
#include <vector>

namespace {

// LightGBM builds all its communication on two functions that it lets us supply. Both work on one
// block of bytes for each rank. These types are those of its meta.h and c_api.h.
using Reducer = void (*)(const char* from, char* into, int element_bytes, int32_t bytes);
using InitFunction = int (*)(int size, int rank, void* reduce_scatter, void* all_gather);

// LightGBM keeps its network for each thread, and passes no context to the two functions.
thread_local fusecomm_comm* comm = nullptr;

// The two functions return nothing, but LightGBM turns an exception into its own error.
void Check(fusecomm_status status) {
  if (status != FUSECOMM_OK) throw std::runtime_error(fusecomm_last_error());
}

// Every rank gets every rank's block.
void AllGather(char* in, int32_t in_bytes, const int32_t* starts, const int32_t* lengths, int size,
               char* out, int32_t /*out_bytes*/) {
  const std::vector<size_t> counts(lengths, lengths + size);
  const std::vector<size_t> offsets(starts, starts + size);
  fusecomm_call_options options = {};
  options.struct_size = sizeof(options);
  options.out_displacements = offsets.data();

  // `in` may lie anywhere in `out`, but a call works in place only from the rank's own block.
  char* own = out + starts[fusecomm_comm_rank(comm)];
  std::memmove(own, in, in_bytes);
  Check(fusecomm_all_gatherv(comm, own, out, counts.data(), FUSECOMM_UINT8, &options, nullptr));
}

// Every rank gets the sum of its own block from all ranks. Only LightGBM's reducer knows what the
// bytes mean, so we bring the blocks here and let it add them.
void ReduceScatter(char* in, int32_t /*in_bytes*/, int element_bytes, const int32_t* starts,
                   const int32_t* lengths, int size, char* out, int32_t /*out_bytes*/,
                   const Reducer& reduce) {
  const int32_t own_bytes = lengths[fusecomm_comm_rank(comm)];
  const std::vector<size_t> send_counts(lengths, lengths + size);
  const std::vector<size_t> offsets(starts, starts + size);
  const std::vector<size_t> recv_counts(size, own_bytes);
  fusecomm_call_options options = {};
  options.struct_size = sizeof(options);
  options.in_displacements = offsets.data();

  thread_local std::vector<char> blocks;
  blocks.resize(size * recv_counts[0]);
  Check(fusecomm_alltoallv(comm, in, send_counts.data(), blocks.data(), recv_counts.data(),
                           FUSECOMM_UINT8, &options, nullptr));
  if (own_bytes == 0) return;

  // In the order of the ranks, so that every run gives the same bits.
  std::memcpy(out, blocks.data(), own_bytes);
  for (int rank = 1; rank < size; ++rank)
    reduce(&blocks[rank * recv_counts[0]], out, element_bytes, own_bytes);
}

}  // namespace

// Joins the job that a launcher has started, and makes it the network of LightGBM on this thread.
// `init` is LGBM_NetworkInitWithFunctions. Returns null, or else why it has failed.
extern "C" const char* network_join(InitFunction init, int* rank, int* size) {
  // All calls here block, so no thread is needed to advance them in the background.
  fusecomm_comm_options options = {};
  options.struct_size = sizeof(options);
  options.no_progress_thread = 1;
  if (fusecomm_comm_create(&options, &comm) != FUSECOMM_OK) return fusecomm_last_error();

  *rank = fusecomm_comm_rank(comm);
  *size = fusecomm_comm_size(comm);
  const int status = init(*size, *rank, reinterpret_cast<void*>(ReduceScatter),
                          reinterpret_cast<void*>(AllGather));
  return status == 0 ? nullptr : "LightGBM has refused the network";
}

// Ranks that still wait for this one get an error that names it.
extern "C" void network_leave() {
  fusecomm_comm_destroy(comm);
  comm = nullptr;
}
