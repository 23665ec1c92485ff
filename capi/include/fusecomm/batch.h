/** @file
 * Batch arithmetic: global batch = micro-batch x accumulation steps x data-parallel ranks. */
#ifndef FUSECOMM_BATCH_H_
#define FUSECOMM_BATCH_H_

#include "fusecomm/types.h"

#ifdef __cplusplus
extern "C" {
#endif

/** What is known about a job, with 0 for what is not. Give `dp` or the world size, and any two of
 * the global batch, the micro-batch and accumulation. Numbers of tokens need the sequence
 * length. */
typedef struct fusecomm_batch_question {
  size_t struct_size;          /**< The sizeof of this struct. */
  int64_t dp;                  /**< The number of ranks that see different data. */
  int64_t world_size;          /**< The number of all ranks. */
  int64_t tp;                  /**< The degree of tensor parallelism. Default: 1. */
  int64_t pp;                  /**< The number of pipeline stages. Default: 1. */
  int64_t global_batch;        /**< The samples of all ranks in one optimizer step. */
  int64_t global_batch_tokens; /**< The same, in tokens. */
  int64_t micro_batch;         /**< The samples in one forward pass of one rank. */
  int64_t accumulation;        /**< The micro-batches of one rank in a step. */
  int64_t sequence_length;     /**< The tokens in a sample. */
  int64_t dataset_samples;     /**< The samples in the data set. */
  int64_t dataset_tokens;      /**< The same, in tokens. */
  int64_t epochs;              /**< The passes over the data set. */
  int64_t token_budget;        /**< The tokens to train on in all. */
} fusecomm_batch_question;

/** What follows from a question, with 0 where it does not determine a value. A step is one of the
 * optimizer, and an iteration is one micro-batch of one rank. */
typedef struct fusecomm_batch_answer {
  size_t struct_size;             /**< The sizeof of this struct. */
  int64_t dp;                     /**< The number of ranks that see different data. */
  int64_t global_batch;           /**< The samples of all ranks in a step. */
  int64_t micro_batch;            /**< The samples in an iteration. */
  int64_t accumulation;           /**< The iterations in a step. */
  int64_t global_batch_tokens;    /**< The tokens of all ranks in a step. */
  int64_t steps_per_epoch;        /**< The whole steps in one pass over the data set. */
  int64_t iterations_per_epoch;   /**< The iterations of those steps. */
  int64_t samples_left_per_epoch; /**< The rest, too few for another step. */
  int64_t steps;                  /**< The steps of the whole run. */
  int64_t iterations;             /**< The iterations of the whole run. */
  int64_t tokens_left;            /**< The rest of the token budget. */
  /** The calculations, one a line. Valid until this thread's next question. */
  const char* working;
} fusecomm_batch_answer;

/** Works out the missing values. Local. It refuses values that do not divide, contradict each other
 * or overflow, and names the nearest that work.
 * @param question What is known.
 * @param answer Receives the result. Set its `struct_size` first. */
fusecomm_status fusecomm_batch_solve(const fusecomm_batch_question* question,
                                     fusecomm_batch_answer* answer);

#ifdef __cplusplus
}
#endif

#endif
