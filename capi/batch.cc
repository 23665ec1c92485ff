#include "absl/strings/str_join.h"
#include "capi/boundary.h"
#include "fusion/plan/batch_arithmetic.h"

using namespace fusecomm;
using namespace fusecomm::capi;

fusecomm_status fusecomm_batch_solve(const fusecomm_batch_question* question,
                                     fusecomm_batch_answer* answer) {
  return Guarded([&] {
    FUSECOMM_ASSIGN_OR_RETURN(const fusecomm_batch_question q, ReadSized(question));
    FUSECOMM_ASSIGN_OR_RETURN(
        const BatchAnswer a,
        SolveBatch({q.dp, q.world_size, q.tp, q.pp, q.global_batch, q.global_batch_tokens,
                    q.micro_batch, q.accumulation, q.sequence_length, q.dataset_samples,
                    q.dataset_tokens, q.epochs, q.token_budget}));
    thread_local std::string working;
    working = absl::StrJoin(a.working, "\n");
    return WriteSized(
        {0, a.dp, a.global_batch, a.micro_batch, a.accumulation, a.global_batch_tokens,
         a.steps_per_epoch, a.iterations_per_epoch, a.samples_left_per_epoch, a.steps, a.iterations,
         a.tokens_left, working.c_str()},
        answer);
  });
}
