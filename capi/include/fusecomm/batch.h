/* Batch arithmetic: global batch = micro-batch x accumulation steps x data-parallel ranks. */
#ifndef FUSECOMM_BATCH_H_
#define FUSECOMM_BATCH_H_

#include "fusecomm/types.h"

#ifdef __cplusplus
extern "C" {
#endif

/* 0 means "not given". Give dp or the world size, and any two of the global batch, the micro-batch
 * and accumulation. Batches are in samples, unless their name says tokens. */
typedef struct fusecomm_batch_question {
  size_t struct_size;
  int64_t dp;
  int64_t world_size;
  int64_t tp;
  int64_t pp;
  int64_t global_batch;
  int64_t global_batch_tokens;
  int64_t micro_batch;
  int64_t accumulation;
  int64_t sequence_length;
  int64_t dataset_samples;
  int64_t dataset_tokens;
  int64_t epochs;
  int64_t token_budget;
} fusecomm_batch_question;

/* 0 where the question does not determine a value. Steps are the optimizer's; iterations are the
 * micro-batches of one rank. */
typedef struct fusecomm_batch_answer {
  size_t struct_size;
  int64_t dp;
  int64_t global_batch;
  int64_t micro_batch;
  int64_t accumulation;
  int64_t global_batch_tokens;
  int64_t steps_per_epoch;
  int64_t iterations_per_epoch;
  int64_t samples_left_per_epoch; /* Too few for another step. */
  int64_t steps;
  int64_t iterations;
  int64_t tokens_left; /* Of the budget. */
  const char* working; /* One line a calculation; valid until this thread's next question. */
} fusecomm_batch_answer;

/* Local. Refuses values that do not divide, contradict each other or overflow, and names the
 * nearest that work. */
fusecomm_status fusecomm_batch_solve(const fusecomm_batch_question* question,
                                     fusecomm_batch_answer* answer);

#ifdef __cplusplus
}
#endif

#endif
