/** @file
 * Pipeline parallelism: schedules, the exchange between neighbouring stages, and a runner.
 *
 * A pipeline's communicator has one rank for each stage. The model is cut into stages x chunks
 * parts, and chunk c of rank r is part c x stages + r. In ZB-V, chunk 1 is part 2 x stages - 1 -
 * r. */
#ifndef FUSECOMM_PIPELINE_H_
#define FUSECOMM_PIPELINE_H_

#include "fusecomm/sync.h"

#ifdef __cplusplus
extern "C" {
#endif

/** The order in which a stage runs its passes. The zero-bubble (ZB) schedules split backward into
 * the gradient of the input, and later that of the weights. */
typedef int32_t fusecomm_schedule;
enum {
  /** One forward, one backward. With more than one chunk it is interleaved. */
  FUSECOMM_SCHEDULE_1F1B = 0,
  FUSECOMM_SCHEDULE_ALL_FORWARD_ALL_BACKWARD = 1, /**< Every forward pass before any backward. */
  /** Like 1F1B, with the weights' gradients put off to fill idle time. */
  FUSECOMM_SCHEDULE_ZB_H1 = 2,
  FUSECOMM_SCHEDULE_ZB_V = 3 /**< Two chunks. The first rank has both ends of the model. */
};

/** Options of a pipeline. A flag is on if it is nonzero. All ranks must choose alike, except for
 * `stream`. */
typedef struct fusecomm_pipeline_options {
  size_t struct_size;         /**< The sizeof of this struct. */
  fusecomm_schedule schedule; /**< The order of the passes. Default: 1F1B. */
  int32_t stages; /**< The number of ranks. Default: the communicator's size, where there is one. */
  int32_t micro_batches; /**< The micro-batches in a training step. Default: 1. */
  int32_t chunks;        /**< The parts of the model on each rank. Default: 1, or 2 in ZB-V. */
  /** The micro-batches that a chunk takes in a row. Default: the fewest that always work. */
  int32_t contiguous;
  int32_t tied;       /**< The first and the last part share weights. */
  int32_t no_overlap; /**< Wait for transfers as soon as they are posted. */
  int32_t batch; /**< Transfers that are posted together are one group, and complete together. */
  fusecomm_memory memory; /**< Where the activations lie. Default: on the host. */
  int32_t reserved;       /**< Leave it 0. */
  void* stream;           /**< For device memory: the cudaStream_t on which you compute. */
  /** For the runner: each step sizes its own output; see fusecomm_turn_allocate(). */
  int64_t dynamic_sizes;
} fusecomm_pipeline_options;

/* ---- Schedules. These calls are local, and refuse a shape that could deadlock. ---- */

/** One pass of one chunk over one micro-batch. */
typedef struct fusecomm_step {
  int32_t forward;     /**< 1 for a forward pass, and 0 for a backward pass. */
  int32_t micro_batch; /**< The micro-batch's number, from 0. */
  int32_t chunk;       /**< The chunk's number on its rank. */
} fusecomm_step;

/** Lists a rank's steps in order. For the schedules that split backward, use
 * fusecomm_schedule_actions().
 * @param options The pipeline's shape, with `stages` set.
 * @param rank The stage.
 * @param steps Receives the steps, if there is room for all.
 * @param capacity The length of `steps`. With 0 that may be NULL.
 * @param count Receives the number of steps. */
fusecomm_status fusecomm_schedule_steps(const fusecomm_pipeline_options* options, int rank,
                                        fusecomm_step* steps, size_t capacity, size_t* count);

/** What a step computes. */
typedef int32_t fusecomm_phase;
enum {
  FUSECOMM_PHASE_FORWARD = 0,  /**< A forward pass. */
  FUSECOMM_PHASE_BACKWARD = 1, /**< A whole backward pass. */
  /** The half of a backward pass that the previous part waits for. */
  FUSECOMM_PHASE_INPUT_GRADIENT = 2,
  FUSECOMM_PHASE_WEIGHT_GRADIENT = 3 /**< The other half. */
};

/** A step of any schedule. */
typedef struct fusecomm_action {
  fusecomm_phase phase; /**< What it computes. */
  int32_t micro_batch;  /**< The micro-batch's number, from 0. */
  int32_t chunk;        /**< The chunk's number on its rank. */
  int32_t part;         /**< The chunk's position in the whole model. */
} fusecomm_action;

/** Like fusecomm_schedule_steps(), for every schedule.
 * @param actions Receives the steps, if there is room for all.
 * @param options,rank,capacity,count As for fusecomm_schedule_steps(). */
fusecomm_status fusecomm_schedule_actions(const fusecomm_pipeline_options* options, int rank,
                                          fusecomm_action* actions, size_t capacity, size_t* count);

/** The result of a simulation. */
typedef struct fusecomm_forecast {
  size_t struct_size;     /**< The sizeof of this struct. */
  double step;            /**< The time of a training step, in the unit of the times given. */
  double bubble_fraction; /**< Idle time over busy time, if transfers took no time. */
  double exposed;         /**< The time that transfers add to the step. */
  /** The most forward steps that await their backward step on any one rank. */
  int64_t peak_activations;
} fusecomm_forecast;

/** Simulates a training step. The times are those of one chunk and one micro-batch, in any unit.
 * @param options The pipeline's shape, with `stages` set.
 * @param forward The time of a forward pass.
 * @param backward The time of a backward pass. Half of it counts as the weights' gradient.
 * @param transfer The time of one transfer between stages.
 * @param forecast Receives the result. Set its `struct_size` first. */
fusecomm_status fusecomm_schedule_simulate(const fusecomm_pipeline_options* options, double forward,
                                           double backward, double transfer,
                                           fusecomm_forecast* forecast);

/** Like fusecomm_schedule_simulate(), with a time for each half of the backward pass.
 * @param input_gradient The time for the gradient of the input.
 * @param weight_gradient The time for the gradient of the weights.
 * @param options,forward,transfer,forecast As for fusecomm_schedule_simulate(). */
fusecomm_status fusecomm_schedule_simulate_split(const fusecomm_pipeline_options* options,
                                                 double forward, double input_gradient,
                                                 double weight_gradient, double transfer,
                                                 fusecomm_forecast* forecast);

/* ---- The exchange, for callers with a scheduler of their own. ---- */

/** Moves activations and their gradients between neighbouring stages. */
typedef struct fusecomm_exchange fusecomm_exchange;

/** Which way a transfer goes. The last rank's next rank is the first. */
typedef int32_t fusecomm_direction;
enum {
  FUSECOMM_SEND_FORWARD = 0,  /**< To the next rank. */
  FUSECOMM_RECV_FORWARD = 1,  /**< From the previous rank. */
  FUSECOMM_SEND_BACKWARD = 2, /**< To the previous rank. */
  FUSECOMM_RECV_BACKWARD = 3  /**< From the next rank. */
};

/** One send or recv between neighbouring stages. */
typedef struct fusecomm_transfer {
  fusecomm_direction direction; /**< Which way it goes. */
  void* data;                   /**< The buffer. */
  /** Its size, which may change between transfers, but must be the same on both sides. */
  size_t bytes;
} fusecomm_transfer;

/** Creates an exchange. Collective.
 * @param comm The stages.
 * @param options NULL, or options of which `no_overlap`, `batch`, `memory` and `stream` are used.
 * @param exchange Receives the exchange. */
fusecomm_status fusecomm_exchange_create(fusecomm_comm* comm,
                                         const fusecomm_pipeline_options* options,
                                         fusecomm_exchange** exchange);

/** Posts transfers together. Each direction keeps its order. With `no_overlap` it waits for them.
 * @param exchange The exchange.
 * @param transfers The transfers.
 * @param count Their number.
 * @param requests Receives a handle for each. With NULL the call waits for all. */
fusecomm_status fusecomm_exchange_post(fusecomm_exchange* exchange,
                                       const fusecomm_transfer* transfers, size_t count,
                                       fusecomm_request** requests);

/** Destroys an exchange. Local.
 * @param exchange The exchange, or NULL. */
fusecomm_status fusecomm_exchange_destroy(fusecomm_exchange* exchange);

/** Passes the loss on from the last rank.
 * @param comm The stages.
 * @param loss In host memory. It is read on the last rank, and written on those that receive it.
 * @param evaluation If nonzero, this is a collective, and all ranks get the loss. With 0 only the
 *   first rank does, and the ranks between need not call.
 * @param request Receives the handle of the call. With NULL it blocks. */
fusecomm_status fusecomm_relay_loss(fusecomm_comm* comm, double* loss, int evaluation,
                                    fusecomm_request** request);

/* ---- The runner. ---- */

/** One step for a callback to compute. The buffers are the runner's. */
typedef struct fusecomm_turn {
  size_t struct_size;  /**< Set by the runner. */
  int32_t micro_batch; /**< The micro-batch's number, from 0. */
  int32_t chunk;       /**< The chunk's number on this rank. */
  int32_t part;        /**< The chunk's position in the whole model. */
  int32_t reserved;    /**< Leave it 0. */
  /** In a forward step, the previous part's output. In a backward step, the gradient of this part's
   * output. It is NULL at the end of the model that has none. */
  const void* input;
  size_t input_bytes; /**< Its size. */
  /** For the callback to fill: with this part's output in a forward step, and with the gradient of
   * its input in a backward step. It is NULL at the end of the model that has none. */
  void* output;
  size_t output_bytes; /**< Its size. */
  /** The forward step's `input`. In training it stays valid through the backward step. */
  const void* forward_input;
  double loss; /**< For the last part's forward step to set. */
  /** The loss's weight in the mean, such as a count of tokens. It starts as 1. */
  double loss_weight;
  /** With `dynamic_sizes`: the `output_description` of the step that made `input`. */
  const void* input_description;
  size_t input_description_bytes; /**< Its size. */
  /** With `dynamic_sizes`: bytes in host memory to send with the output, such as its shapes. They
   * must last until the next callback. */
  const void* output_description;
  size_t output_description_bytes; /**< Their number. */
  const char* error; /**< A callback that fails may say why here. All ranks' errors repeat it. */
} fusecomm_turn;

/** With `dynamic_sizes`, allocates a turn's `output`, which is otherwise empty. Call it once,
 * inside the callback.
 * @param turn The turn that the callback was given.
 * @param bytes The size of the output. */
fusecomm_status fusecomm_turn_allocate(fusecomm_turn* turn, size_t bytes);

/** The model, as callbacks. Each that returns an int returns 0 on success. Anything else aborts the
 * pipeline on all ranks. */
typedef struct fusecomm_pipeline_work {
  size_t struct_size; /**< The sizeof of this struct. */
  void* context;      /**< Passed to every callback. */
  /** Returns the size of a part's forward output for a micro-batch. The sender and the receiver
   * both ask, perhaps ahead of the step. It is not needed with `dynamic_sizes`. */
  size_t (*output_bytes)(void* context, int micro_batch, int part);
  int (*forward)(void* context, fusecomm_turn* turn); /**< Computes a forward step. */
  /** Computes a backward step. Evaluation does not need it. */
  int (*backward)(void* context, fusecomm_turn* turn);
  /** For data parallelism: each chunk's sync, or NULL. Add or mark the gradients in `backward`. The
   * runner counts the micro-batches, starts a chunk's buckets with its last one, and finishes. */
  fusecomm_sync* const* syncs;
  /** With `tied`, on the first and the last rank: the shared weight's gradient. It is summed
   * between the two, after the syncs. */
  void* tied_gradient;
  size_t tied_count;         /**< The number of its elements. */
  fusecomm_dtype tied_dtype; /**< Their type. */
  int32_t reserved;          /**< Leave it 0. */
  /** For the schedules that split backward, where `backward` then fills in only its output. This
   * later gets the same turn without an output, and adds or marks the weights' gradients. */
  int (*backward_weights)(void* context, fusecomm_turn* turn);
  /** Optional, for gradients that are complete only after this rank's last step. It is called then,
   * and may still mark them: with it, no sync is flushed before. On failure it may set `*error`. */
  int (*end_of_backward)(void* context, const char** error);
} fusecomm_pipeline_work;

/** The runner: it follows a schedule, calls your callbacks, and makes the transfers. */
typedef struct fusecomm_pipeline fusecomm_pipeline;

/** Creates a runner. Collective.
 * @param comm The stages.
 * @param options The options, or NULL.
 * @param pipeline Receives the runner. */
fusecomm_status fusecomm_pipeline_create(fusecomm_comm* comm,
                                         const fusecomm_pipeline_options* options,
                                         fusecomm_pipeline** pipeline);

/** Replaces the option `micro_batches`. Collective, between steps. If `contiguous` does not suit
 * the new count, its default is used.
 * @param pipeline The runner.
 * @param count The number of micro-batches in a training step. */
fusecomm_status fusecomm_pipeline_set_micro_batches(fusecomm_pipeline* pipeline, int count);

/** Runs the forward and backward passes of one training step. Collective.
 * @param pipeline The runner.
 * @param work The model.
 * @param loss Unless it is NULL, receives the mean over the micro-batches on the first and the
 *   last rank, and NaN on the others. */
fusecomm_status fusecomm_pipeline_train(fusecomm_pipeline* pipeline,
                                        const fusecomm_pipeline_work* work, double* loss);

/** Sums a tied weight's gradient between the first and the last rank before it is marked, as a
 * sharded sync needs. With `tied`, both call this inside `end_of_backward`, instead of setting
 * `tied_gradient`.
 * @param pipeline The runner.
 * @param gradient This rank's gradient, or zeros if it has produced none. It becomes the sum.
 * @param count The number of elements. 0 means a frozen weight, and is refused unless both give
 *   it.
 * @param dtype Their type.
 * @param produced Whether this rank has produced the gradient. It becomes whether either has. */
fusecomm_status fusecomm_pipeline_sum_tied(fusecomm_pipeline* pipeline, void* gradient,
                                           size_t count, fusecomm_dtype dtype, int* produced);

/** Runs the forward passes alone. Collective.
 * @param pipeline The runner.
 * @param work The model.
 * @param loss Unless it is NULL, receives the mean over the micro-batches, on every rank. */
fusecomm_status fusecomm_pipeline_evaluate(fusecomm_pipeline* pipeline,
                                           const fusecomm_pipeline_work* work, double* loss);

/** Destroys a runner. Local.
 * @param pipeline The runner, or NULL. */
fusecomm_status fusecomm_pipeline_destroy(fusecomm_pipeline* pipeline);

#ifdef __cplusplus
}
#endif
#endif
