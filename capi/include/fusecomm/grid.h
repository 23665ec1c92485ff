/** @file
 * The parallel grid: each rank's tensor-, data-, pipeline- and sharding-parallel groups, numbered
 * as in Megatron-LM. */
#ifndef FUSECOMM_GRID_H_
#define FUSECOMM_GRID_H_

#include "fusecomm/comm.h"

#ifdef __cplusplus
extern "C" {
#endif

/** A kind of group in the grid. */
typedef int32_t fusecomm_axis;
enum {
  FUSECOMM_AXIS_TP = 0,       /**< The ranks that split each layer's tensors between them. */
  FUSECOMM_AXIS_DP = 1,       /**< All ranks that see different data. */
  FUSECOMM_AXIS_PP = 2,       /**< The stages of one pipeline. */
  FUSECOMM_AXIS_SHARDING = 3, /**< Neighbours along dp, which hold one replica between them. */
  FUSECOMM_AXIS_REPLICA = 4   /**< The ranks along dp that hold the same shard. */
};

/** The shape of a grid. The product of `tp`, `dp` and `pp` is the world size. */
typedef struct fusecomm_grid_options {
  size_t struct_size; /**< The sizeof of this struct. */
  int32_t tp;         /**< The degree of tensor parallelism. Default: 1. */
  int32_t dp;         /**< The degree of data parallelism. Default: what the world size leaves. */
  int32_t pp;         /**< The number of pipeline stages. Default: 1. */
  int32_t sharding;   /**< The size of a sharding group, which must divide `dp`. Default: 1. */
  /** The axes, beginning with the one whose ranks are adjacent. Default: "tp-dp-pp". */
  const char* order;
  /** SHARP for the dp, sharding and replica groups, which are created first. */
  fusecomm_sharp sharp;
  int32_t reserved; /**< Leave it 0. */
} fusecomm_grid_options;

/** Lists the members of a group, without creating it. Local.
 * @param options The grid's shape, or NULL.
 * @param world_size The number of ranks in the grid.
 * @param rank,axis The group is this rank's along this axis.
 * @param ranks Receives the members, if there is room for all.
 * @param capacity The length of `ranks`. With 0 that may be NULL.
 * @param count Receives the size of the group. */
fusecomm_status fusecomm_grid_ranks(const fusecomm_grid_options* options, int world_size, int rank,
                                    fusecomm_axis axis, int* ranks, size_t capacity, size_t* count);

/** This rank's group along every axis. */
typedef struct fusecomm_grid fusecomm_grid;

/** Creates this rank's group along every axis. Collective.
 * @param world The ranks to divide. The groups take its settings.
 * @param options The grid's shape, or NULL.
 * @param grid Receives the grid. */
fusecomm_status fusecomm_grid_create(fusecomm_comm* world, const fusecomm_grid_options* options,
                                     fusecomm_grid** grid);

/** Returns one of this rank's groups, which the grid owns.
 * @param grid The grid.
 * @param axis Which group. An unknown axis gives NULL. */
fusecomm_comm* fusecomm_grid_comm(fusecomm_grid* grid, fusecomm_axis axis);

/** Destroys a grid and its groups, as fusecomm_comm_destroy() does.
 * @param grid The grid, or NULL. */
fusecomm_status fusecomm_grid_destroy(fusecomm_grid* grid);

#ifdef __cplusplus
}
#endif

#endif
