/* Pipeline parallelism: schedules, the exchange between neighbouring stages, and a runner.
 *
 * A pipeline's communicator has one rank for each stage. The model is cut into stages x chunks
 * parts, and chunk c of rank r is part c x stages + r.
 */
#ifndef FUSECOMM_PIPELINE_H_
#define FUSECOMM_PIPELINE_H_

#include "fusecomm/sync.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t fusecomm_schedule;
enum {
  FUSECOMM_SCHEDULE_1F1B = 0, /* Interleaved, with more than one chunk. */
  FUSECOMM_SCHEDULE_ALL_FORWARD_ALL_BACKWARD = 1
};

/* All ranks must choose alike, except for `stream`. */
typedef struct fusecomm_pipeline_options {
  size_t struct_size;
  fusecomm_schedule schedule;
  int32_t stages;        /* Default: the communicator's size, where there is one. */
  int32_t micro_batches; /* Default: 1. */
  int32_t chunks;        /* On each rank. Default: 1. */
  int32_t contiguous; /* Micro-batches that a chunk takes in a row. Default: the fewest that always
                         work. */
  int32_t tied;       /* The first and the last part share weights. */
  int32_t no_overlap; /* Wait for transfers as soon as they are posted. */
  int32_t batch;      /* Transfers that are posted together are one group, and complete together. */
  fusecomm_memory memory;
  int32_t reserved;
  void* stream; /* For device memory. */
} fusecomm_pipeline_options;

/* ---- Schedules. Both calls are local, and refuse a shape that could deadlock. ---- */

typedef struct fusecomm_step {
  int32_t forward; /* Otherwise backward. */
  int32_t micro_batch;
  int32_t chunk;
} fusecomm_step;

/* Sets `*count` to the number of `rank`'s steps, and lists them if `capacity` allows. */
fusecomm_status fusecomm_schedule_steps(const fusecomm_pipeline_options* options, int rank,
                                        fusecomm_step* steps, size_t capacity, size_t* count);

typedef struct fusecomm_forecast {
  size_t struct_size;
  double step;              /* In the unit of the times given. */
  double bubble_fraction;   /* Idle over busy time, if transfers took none. */
  double exposed;           /* What transfers add to the step. */
  int64_t peak_activations; /* Forward steps that await their backward one, on the fullest rank. */
} fusecomm_forecast;

/* The times are those of one chunk and one micro-batch. */
fusecomm_status fusecomm_schedule_simulate(const fusecomm_pipeline_options* options, double forward,
                                           double backward, double transfer,
                                           fusecomm_forecast* forecast);

/* ---- The exchange, for callers with a scheduler of their own. ---- */

typedef struct fusecomm_exchange fusecomm_exchange;

/* Forward is toward the next rank, and from the last to the first. */
typedef int32_t fusecomm_direction;
enum {
  FUSECOMM_SEND_FORWARD = 0,
  FUSECOMM_RECV_FORWARD = 1,
  FUSECOMM_SEND_BACKWARD = 2,
  FUSECOMM_RECV_BACKWARD = 3
};

typedef struct fusecomm_transfer {
  fusecomm_direction direction;
  void* data;
  size_t bytes; /* May differ from one transfer to the next, but not between its two sides. */
} fusecomm_transfer;

/* Collective. Of `options`, no_overlap, batch, memory and stream count. */
fusecomm_status fusecomm_exchange_create(fusecomm_comm* comm,
                                         const fusecomm_pipeline_options* options,
                                         fusecomm_exchange** exchange);

/* Posts one transfer, a pair, or any number together; each direction keeps its order. Gives each a
 * handle in `requests`, and without overlap has waited for all. NULL `requests` waits too. */
fusecomm_status fusecomm_exchange_post(fusecomm_exchange* exchange,
                                       const fusecomm_transfer* transfers, size_t count,
                                       fusecomm_request** requests);

/* Local. NULL is fine. */
fusecomm_status fusecomm_exchange_destroy(fusecomm_exchange* exchange);

/* Takes `*loss`, in host memory, from the last rank. In training it goes to the first rank alone,
 * and the others need not call. In evaluation it is a collective, and goes to all. */
fusecomm_status fusecomm_relay_loss(fusecomm_comm* comm, double* loss, int evaluation,
                                    fusecomm_request** request);

/* ---- The runner. ---- */

/* One step for a callback to compute. The buffers are the runner's. */
typedef struct fusecomm_turn {
  size_t struct_size;
  int32_t micro_batch;
  int32_t chunk;
  int32_t part;
  int32_t reserved;
  /* Forward: the previous part's output. Backward: the gradient of this part's. NULL at the end of
   * the model where there is none. */
  const void* input;
  size_t input_bytes;
  /* To fill in. Forward: this part's output. Backward: the gradient of its input. NULL likewise. */
  void* output;
  size_t output_bytes;
  const void*
      forward_input; /* In training it stays from the forward step through the backward one. */
  double loss;       /* For the last part's forward step to set. */
} fusecomm_turn;

typedef struct fusecomm_pipeline_work {
  size_t struct_size;
  void* context;
  /* The size of a part's forward output. Both of its ranks ask, perhaps ahead of the step. */
  size_t (*output_bytes)(void* context, int micro_batch, int part);
  /* They return 0, or else abort the pipeline on all ranks. */
  int (*forward)(void* context, fusecomm_turn* turn);
  int (*backward)(void* context, fusecomm_turn* turn);
  /* For data parallelism: each chunk's sync, or NULL. Add or mark the gradients in `backward`. The
   * runner counts the micro-batches, starts a chunk's buckets with its last one, and finishes. */
  fusecomm_sync* const* syncs;
  /* With `tied`, on the first and the last rank: summed between the two, after the syncs. */
  void* tied_gradient;
  size_t tied_count;
  fusecomm_dtype tied_dtype;
  int32_t reserved;
} fusecomm_pipeline_work;

typedef struct fusecomm_pipeline fusecomm_pipeline;

/* Collective. */
fusecomm_status fusecomm_pipeline_create(fusecomm_comm* comm,
                                         const fusecomm_pipeline_options* options,
                                         fusecomm_pipeline** pipeline);

/* Collective. One training step. `loss` may be NULL; it gets the mean over the micro-batches on the
 * first and the last rank, and NaN on the others. */
fusecomm_status fusecomm_pipeline_train(fusecomm_pipeline* pipeline,
                                        const fusecomm_pipeline_work* work, double* loss);

/* Collective. The forward steps alone. Every rank gets the loss. */
fusecomm_status fusecomm_pipeline_evaluate(fusecomm_pipeline* pipeline,
                                           const fusecomm_pipeline_work* work, double* loss);

/* Local. NULL is fine. */
fusecomm_status fusecomm_pipeline_destroy(fusecomm_pipeline* pipeline);

#ifdef __cplusplus
}
#endif
#endif
