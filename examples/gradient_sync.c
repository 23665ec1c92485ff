/* Averages the gradients of a small model in fused buckets. Start it on any number of ranks:
 *
 *   cc -std=c99 gradient_sync.c $(pkg-config --cflags --libs fusecomm) -o gradient_sync
 *   fusecomm run -n 2 -- ./gradient_sync
 */
#include <fusecomm.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { TENSORS = 4 };

static void check(fusecomm_status status) {
  if (status == FUSECOMM_OK) return;
  fprintf(stderr, "%s\n", fusecomm_last_error());
  exit(1);
}

static float* gradient_of(fusecomm_sync* sync, size_t tensor) {
  void* view = NULL;
  check(fusecomm_sync_view(sync, tensor, &view));
  return view;
}

int main(void) {
  const fusecomm_tensor model[TENSORS] = {{"hidden.weight", 200704, FUSECOMM_FLOAT32},
                                          {"hidden.bias", 256, FUSECOMM_FLOAT32},
                                          {"output.weight", 2560, FUSECOMM_FLOAT32},
                                          {"output.bias", 10, FUSECOMM_FLOAT32}};
  fusecomm_comm* comm = NULL;
  fusecomm_sync* sync = NULL;
  check(fusecomm_comm_create(NULL, &comm));
  check(fusecomm_sync_create(comm, model, TENSORS, NULL, &sync));
  const int rank = fusecomm_comm_rank(comm);

  /* The backward pass writes each gradient straight into its bucket. */
  for (size_t tensor = TENSORS; tensor-- > 0;) {
    float* gradient = gradient_of(sync, tensor);
    for (size_t i = 0; i < model[tensor].count; ++i) gradient[i] = (float)rank;
    check(fusecomm_sync_mark_ready(sync, tensor));
  }
  check(fusecomm_sync_finish(sync));

  const float average = (float)(fusecomm_comm_size(comm) - 1) / 2;
  size_t wrong = 0;
  for (size_t tensor = 0; tensor < TENSORS; ++tensor) {
    const float* gradient = gradient_of(sync, tensor);
    for (size_t i = 0; i < model[tensor].count; ++i) wrong += gradient[i] != average;
  }
  printf("rank %d: %d tensors in %" PRIu64 " all-reduce, %zu elements wrong\n", rank, TENSORS,
         fusecomm_sync_collectives(sync), wrong);

  check(fusecomm_sync_destroy(sync));
  check(fusecomm_comm_destroy(comm));
  return wrong != 0;
}
