/* Pipeline parallelism: schedules, the exchange between neighbouring stages, and a runner.
 *
 * A pipeline's communicator has one rank for each stage. The model is cut into stages x chunks
 * parts, and chunk c of rank r is part c x stages + r. In ZB-V, chunk 1 is part 2 x stages - 1 - r.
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
  FUSECOMM_SCHEDULE_ALL_FORWARD_ALL_BACKWARD = 1,
  /* These split backward into the gradient of the input, and later that of the weights. */
  FUSECOMM_SCHEDULE_ZB_H1 = 2,
  FUSECOMM_SCHEDULE_ZB_V = 3 /* Two chunks. The first rank has both ends of the model. */
};

/* All ranks must choose alike, except for `stream`. */
typedef struct fusecomm_pipeline_options {
  size_t struct_size;
  fusecomm_schedule schedule;
  int32_t stages;        /* Default: the communicator's size, where there is one. */
  int32_t micro_batches; /* Default: 1. */
  int32_t chunks;        /* On each rank. Default: 1, or 2 in ZB-V. */
  int32_t contiguous; /* Micro-batches that a chunk takes in a row. Default: the fewest that always
                         work. */
  int32_t tied;       /* The first and the last part share weights. */
  int32_t no_overlap; /* Wait for transfers as soon as they are posted. */
  int32_t batch;      /* Transfers that are posted together are one group, and complete together. */
  fusecomm_memory memory;
  int32_t reserved;
  void* stream; /* For device memory. */
  /* For the runner: each step sizes its own output; see fusecomm_turn_allocate(). */
  int64_t dynamic_sizes;
} fusecomm_pipeline_options;

/* ---- Schedules. These calls are local, and refuse a shape that could deadlock. ---- */

typedef struct fusecomm_step {
  int32_t forward; /* Otherwise backward. */
  int32_t micro_batch;
  int32_t chunk;
} fusecomm_step;

/* Sets `*count` to the number of `rank`'s steps, and lists them if `capacity` allows. For the
 * schedules that split backward, use fusecomm_schedule_actions(). */
fusecomm_status fusecomm_schedule_steps(const fusecomm_pipeline_options* options, int rank,
                                        fusecomm_step* steps, size_t capacity, size_t* count);

typedef int32_t fusecomm_phase;
enum {
  FUSECOMM_PHASE_FORWARD = 0,
  FUSECOMM_PHASE_BACKWARD = 1,
  FUSECOMM_PHASE_INPUT_GRADIENT = 2,
  FUSECOMM_PHASE_WEIGHT_GRADIENT = 3
};

typedef struct fusecomm_action {
  fusecomm_phase phase;
  int32_t micro_batch;
  int32_t chunk;
  int32_t part;
} fusecomm_action;

/* The same, for every schedule. */
fusecomm_status fusecomm_schedule_actions(const fusecomm_pipeline_options* options, int rank,
                                          fusecomm_action* actions, size_t capacity, size_t* count);

typedef struct fusecomm_forecast {
  size_t struct_size;
  double step;              /* In the unit of the times given. */
  double bubble_fraction;   /* Idle over busy time, if transfers took none. */
  double exposed;           /* What transfers add to the step. */
  int64_t peak_activations; /* Forward steps that await their backward one, on the fullest rank. */
} fusecomm_forecast;

/* The times are those of one chunk and one micro-batch. Half of `backward` is the weights'. */
fusecomm_status fusecomm_schedule_simulate(const fusecomm_pipeline_options* options, double forward,
                                           double backward, double transfer,
                                           fusecomm_forecast* forecast);

fusecomm_status fusecomm_schedule_simulate_split(const fusecomm_pipeline_options* options,
                                                 double forward, double input_gradient,
                                                 double weight_gradient, double transfer,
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
      forward_input;  /* In training it stays from the forward step through the backward one. */
  double loss;        /* For the last part's forward step to set. */
  double loss_weight; /* Its share of the mean, such as a count of tokens. It starts as 1. */
  /* With `dynamic_sizes`: bytes in host memory that go with the output, such as its shapes. What
   * you set must last until the next callback. */
  const void* input_description;
  size_t input_description_bytes;
  const void* output_description;
  size_t output_description_bytes;
  const char* error; /* A callback that fails may say why here. All ranks' errors repeat it. */
} fusecomm_turn;

/* With `dynamic_sizes`, once, inside the callback: sets `output`, which is otherwise empty. */
fusecomm_status fusecomm_turn_allocate(fusecomm_turn* turn, size_t bytes);

typedef struct fusecomm_pipeline_work {
  size_t struct_size;
  void* context;
  /* The size of a part's forward output. Both of its ranks ask, perhaps ahead of the step. Not
   * needed with `dynamic_sizes`. */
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
  /* For the schedules that split backward, where `backward` then fills in only its output. This
   * later gets the same turn without an output, and adds or marks the weights' gradients. */
  int (*backward_weights)(void* context, fusecomm_turn* turn);
  /* Optional, for gradients that are complete only after this rank's last step. It is called then,
   * and may still mark them: with it, no sync is flushed before. It fails as the others do. */
  int (*end_of_backward)(void* context, const char** error);
} fusecomm_pipeline_work;

typedef struct fusecomm_pipeline fusecomm_pipeline;

/* Collective. */
fusecomm_status fusecomm_pipeline_create(fusecomm_comm* comm,
                                         const fusecomm_pipeline_options* options,
                                         fusecomm_pipeline** pipeline);

/* Collective, between steps. If `contiguous` does not suit the new count, its default is used. */
fusecomm_status fusecomm_pipeline_set_micro_batches(fusecomm_pipeline* pipeline, int count);

/* Collective. One training step. `loss` may be NULL; it gets the mean over the micro-batches on the
 * first and the last rank, and NaN on the others. */
fusecomm_status fusecomm_pipeline_train(fusecomm_pipeline* pipeline,
                                        const fusecomm_pipeline_work* work, double* loss);

/* With `tied`, inside `end_of_backward` of the first and the last rank, instead of `tied_gradient`.
 * Sums the gradient between the two before it is marked, as a sharded sync needs. `*produced` says
 * whether this rank has produced it, and becomes whether either has; pass zeros if not. A `count`
 * of 0 is a frozen weight, and is refused unless both ranks give it. */
fusecomm_status fusecomm_pipeline_sum_tied(fusecomm_pipeline* pipeline, void* gradient,
                                           size_t count, fusecomm_dtype dtype, int* produced);

/* Collective. The forward steps alone. Every rank gets the loss. */
fusecomm_status fusecomm_pipeline_evaluate(fusecomm_pipeline* pipeline,
                                           const fusecomm_pipeline_work* work, double* loss);

/* Local. NULL is fine. */
fusecomm_status fusecomm_pipeline_destroy(fusecomm_pipeline* pipeline);

#ifdef __cplusplus
}
#endif
#endif
