// Misuse gets a status, and has no effect.
#include <cmath>
#include <cstring>

#include "tests/support/ranks.h"

#define EXPECT_REFUSED(call, ...) EXPECT_ERROR(call, FUSECOMM_INVALID_ARGUMENT, __VA_ARGS__)

namespace fusecomm::test {
namespace {

template <typename... Parameters>
void ExpectZerosRefused(fusecomm_status (*function)(Parameters...)) {
  EXPECT_REFUSED(function(Parameters{}...), "");
}

template <typename... Functions>
void ExpectAllRefuseZeros(Functions... functions) {
  (ExpectZerosRefused(functions), ...);
}

TEST_CASE("null handles are refused, and destroying one is fine") {
  ExpectAllRefuseZeros(
      fusecomm_comm_create, fusecomm_comm_abort, fusecomm_comm_shrink, fusecomm_comm_open_gpu,
      fusecomm_comm_get_info, fusecomm_comm_split, fusecomm_comm_create_group, fusecomm_alloc,
      fusecomm_wait, fusecomm_test, fusecomm_wait_for, fusecomm_on_completion, fusecomm_stream_wait,
      fusecomm_all_reduce, fusecomm_reduce, fusecomm_reduce_scatter, fusecomm_reduce_scatterv,
      fusecomm_all_gather, fusecomm_all_gatherv, fusecomm_broadcast, fusecomm_gather,
      fusecomm_scatter, fusecomm_alltoall, fusecomm_alltoallv, fusecomm_barrier, fusecomm_send,
      fusecomm_recv, fusecomm_send_recv, fusecomm_grid_ranks, fusecomm_grid_create,
      fusecomm_comm_last_calls, fusecomm_comm_get_counters, fusecomm_comm_get_sharp,
      fusecomm_plan_create, fusecomm_plan_bucket, fusecomm_plan_locate, fusecomm_sync_create,
      fusecomm_sync_view, fusecomm_sync_bind, fusecomm_sync_zero, fusecomm_sync_mark_ready,
      fusecomm_sync_add, fusecomm_sync_next_micro_batch, fusecomm_sync_set_micro_batches,
      fusecomm_sync_set_token_count, fusecomm_sync_bucket_ready, fusecomm_sync_start_bucket,
      fusecomm_sync_bucket_request, fusecomm_sync_flush, fusecomm_sync_finish, fusecomm_sync_norm,
      fusecomm_sync_unused, fusecomm_sync_rebuild, fusecomm_sync_shard,
      fusecomm_sync_parameter_view, fusecomm_sync_gather_parameters,
      fusecomm_sync_parameter_request, fusecomm_queue_create, fusecomm_queue_all_reduce,
      fusecomm_queue_flush, fusecomm_batch_solve, fusecomm_schedule_steps,
      fusecomm_schedule_simulate, fusecomm_exchange_create, fusecomm_exchange_post,
      fusecomm_relay_loss, fusecomm_pipeline_create, fusecomm_pipeline_train,
      fusecomm_pipeline_evaluate, fusecomm_comm_exclude, fusecomm_comm_agree, fusecomm_comm_grow,
      fusecomm_comm_join, fusecomm_listener_create, fusecomm_sync_move, fusecomm_sync_non_finite,
      fusecomm_sync_get_residuals, fusecomm_sync_set_residuals, fusecomm_schedule_actions,
      fusecomm_schedule_simulate_split, fusecomm_turn_allocate,
      fusecomm_pipeline_set_micro_batches);
  CHECK(fusecomm_comm_destroy(nullptr) + fusecomm_sync_destroy(nullptr) +
            fusecomm_grid_destroy(nullptr) + fusecomm_queue_destroy(nullptr) +
            fusecomm_exchange_destroy(nullptr) + fusecomm_pipeline_destroy(nullptr) ==
        FUSECOMM_OK);
  CHECK(fusecomm_comm_rank(nullptr) == -1);
  CHECK(fusecomm_dtype_bytes(-1) == 0);
}

TEST_CASE("a rank's refused calls take no place in the sequence") {
  RunRanks(GENERATE(from_range(EveryBackend(2))), [](Rank& self) {
    fusecomm_comm* const comm = self.comm();
    std::array<float, 16> floats{};
    float* const data = floats.data();
    const auto sum = [&](const void* in, void* out, size_t count,
                         fusecomm_dtype dtype = FUSECOMM_FLOAT32, fusecomm_op op = FUSECOMM_SUM,
                         fusecomm_call_options options = {}) {
      options.struct_size = sizeof(options);
      return fusecomm_all_reduce(comm, in, out, count, dtype, op, &options, nullptr);
    };
    if (self.rank == 1) {
      EXPECT_REFUSED(sum(nullptr, data, 4), "in is null");
      EXPECT_REFUSED(sum(data, data + 1, 4), "overlap");
      EXPECT_REFUSED(sum(data, data, SIZE_MAX / 4 + 2), "too large");
      EXPECT_REFUSED(sum(data, data, 4, -1), "dtype -1");
      EXPECT_REFUSED(sum(data, data, 4, 256), "dtype 256");
      EXPECT_REFUSED(sum(data, data, 4, FUSECOMM_FLOAT8_E5M2), "not reduced");
      EXPECT_REFUSED(sum(data, data, 4, FUSECOMM_FLOAT32, 256), "op 256");
      EXPECT_REFUSED(sum(data, data, 4, FUSECOMM_FLOAT32, FUSECOMM_BXOR), "integers");
      EXPECT_REFUSED(sum(data, data, 4, FUSECOMM_FLOAT32, FUSECOMM_SUM, {.scale = NAN}), "scale");
      EXPECT_REFUSED(sum(data, data, 4, FUSECOMM_FLOAT32, FUSECOMM_SUM, {.memory = 7}),
                     "memory is 7");
      EXPECT_REFUSED(sum(data, data, 4, FUSECOMM_FLOAT32, FUSECOMM_SUM, {.timeout_seconds = -1}),
                     "timeout");
      EXPECT_REFUSED(fusecomm_all_gather(comm, data, data, 4, FUSECOMM_FLOAT32, nullptr, nullptr),
                     "in must be out + 16 bytes");
      EXPECT_REFUSED(fusecomm_all_gather(comm, data, data + 8, SIZE_MAX / 2 + 1, FUSECOMM_UINT8,
                                         nullptr, nullptr),
                     "too large");
      EXPECT_REFUSED(
          fusecomm_all_gatherv(comm, data, data + 8, nullptr, FUSECOMM_UINT8, nullptr, nullptr),
          "counts");
      EXPECT_REFUSED(fusecomm_broadcast(comm, data, data, 4, FUSECOMM_FLOAT32, 2, nullptr, nullptr),
                     "root 2");
      EXPECT_REFUSED(fusecomm_send(comm, data, 4, FUSECOMM_FLOAT32, 2, 0, nullptr, nullptr), "2");
      EXPECT_REFUSED(fusecomm_send(comm, data, 4, FUSECOMM_FLOAT32, 0, -1, nullptr, nullptr),
                     "tag");
      EXPECT_REFUSED(fusecomm_free(comm, data), "did not allocate");
    }
    ExpectWorking(comm);
  });
}

TEST_CASE("option structs of earlier and later releases work, unless they ask for the unknown") {
  RunRanks("a", [](Rank& self) {
    const auto barrier = [&](const void* options) {
      return fusecomm_barrier(self.comm(), static_cast<const fusecomm_call_options*>(options),
                              nullptr);
    };
    const auto shorter = std::make_unique<size_t>(sizeof(size_t));
    EXPECT_OK(barrier(shorter.get()));
    *shorter = 0;
    EXPECT_REFUSED(barrier(shorter.get()), "struct_size");
    struct {
      fusecomm_call_options known;
      int64_t later;
    } longer{{.struct_size = sizeof(longer)}, 0};
    EXPECT_OK(barrier(&longer));
    longer.later = 1;
    EXPECT_REFUSED(barrier(&longer), "does not know");

    fusecomm_comm_info info{.struct_size = offsetof(fusecomm_comm_info, hosts), .hosts = 99};
    EXPECT_OK(fusecomm_comm_get_info(self.comm(), &info));
    EXPECT(std::strcmp(info.backend, "shm") == 0);
    EXPECT(info.hosts == 99);
  });
}

TEST_CASE("memory in use is not freed, and handles may outlive their communicator") {
  RunRanks("aa", [](Rank& self) {
    const fusecomm_tensor tensor{"w", 100};
    const cpp::Sync sync = cpp::Create(fusecomm_sync_create, self.comm(), &tensor, 1, nullptr);
    EXPECT_REFUSED(fusecomm_sync_mark_ready(sync.get(), 1), "no tensor 1");
    void* const data = cpp::Get(fusecomm_alloc, self.comm(), 64, nullptr);
    if (self.rank == 1) self.AwaitSignals(1);
    cpp::Request request = cpp::Create(fusecomm_all_reduce, self.comm(), data, data, 16,
                                       FUSECOMM_INT32, FUSECOMM_SUM, nullptr);
    if (self.rank == 0) EXPECT_REFUSED(fusecomm_free(self.comm(), data), "request");
    self.Signal();
    EXPECT_OK(fusecomm_wait_for(request.get(), 50));
    EXPECT_OK(self.Destroy());
    cpp::Wait(std::move(request));
    EXPECT(fusecomm_sync_finish(sync.get()) != FUSECOMM_OK);
  });
}

}  // namespace
}  // namespace fusecomm::test
