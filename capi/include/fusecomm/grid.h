/* The parallel grid: each rank's tensor-, data-, pipeline- and sharding-parallel groups, numbered
 * as in Megatron-LM. */
#ifndef FUSECOMM_GRID_H_
#define FUSECOMM_GRID_H_

#include "fusecomm/comm.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t fusecomm_axis;
enum {
  FUSECOMM_AXIS_TP = 0,
  FUSECOMM_AXIS_DP = 1, /* All ranks that see different data. */
  FUSECOMM_AXIS_PP = 2,
  FUSECOMM_AXIS_SHARDING = 3, /* Neighbours along dp, which hold one replica between them. */
  FUSECOMM_AXIS_REPLICA = 4   /* The ranks along dp that hold the same shard. */
};

typedef struct fusecomm_grid_options {
  size_t struct_size;
  int32_t tp;           /* Default: 1. */
  int32_t dp;           /* Default: what the world size leaves. */
  int32_t pp;           /* Default: 1. */
  int32_t sharding;     /* Divides dp. Default: 1. */
  const char* order;    /* The axis of adjacent ranks comes first. Default: "tp-dp-pp". */
  fusecomm_sharp sharp; /* For the dp, sharding and replica groups, which are created first. */
  int32_t reserved;
} fusecomm_grid_options;

/* Local. Sets `*count` to the size of `rank`'s group, and lists its members if `capacity` allows.
 */
fusecomm_status fusecomm_grid_ranks(const fusecomm_grid_options* options, int world_size, int rank,
                                    fusecomm_axis axis, int* ranks, size_t capacity, size_t* count);

typedef struct fusecomm_grid fusecomm_grid;

/* Collective. Creates this rank's group along every axis, with the settings of `world`. */
fusecomm_status fusecomm_grid_create(fusecomm_comm* world, const fusecomm_grid_options* options,
                                     fusecomm_grid** grid);

/* The grid owns the communicator. NULL for an unknown axis. */
fusecomm_comm* fusecomm_grid_comm(fusecomm_grid* grid, fusecomm_axis axis);

/* Destroys the groups, as fusecomm_comm_destroy() does. NULL is fine. */
fusecomm_status fusecomm_grid_destroy(fusecomm_grid* grid);

#ifdef __cplusplus
}
#endif

#endif
