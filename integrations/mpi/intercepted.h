/* The MPI functions that are intercepted, each with its number of arguments. */
#ifndef FUSECOMM_INTEGRATIONS_MPI_INTERCEPTED_H_
#define FUSECOMM_INTEGRATIONS_MPI_INTERCEPTED_H_

/* The third column has the kind of each argument, for preload/narrow.h. */
#define FUSECOMM_MPI_COLLECTIVES(X)    \
  X(Allgather, 7, ".c..c.m")           \
  X(Allgatherv, 8, ".c..aa.m")         \
  X(Allreduce, 6, "..c..m")            \
  X(Alltoall, 7, ".c..c.m")            \
  X(Alltoallv, 9, ".aa..aa.m")         \
  X(Bcast, 5, ".c..m")                 \
  X(Gather, 8, ".c..c..m")             \
  X(Gatherv, 9, ".c..aa..m")           \
  X(Iallreduce, 7, "..c..m.")          \
  X(Reduce, 7, "..c...m")              \
  X(Reduce_scatter, 6, "..l..m")       \
  X(Reduce_scatter_block, 6, "..c..m") \
  X(Scatter, 8, ".c..c..m")            \
  X(Scatterv, 9, ".aa..c..m")

/* Since MPI 4, each of these also has a form with 64-bit counts, whose name ends in _c. */
#define FUSECOMM_MPI_WITH_COUNTS(X) FUSECOMM_MPI_COLLECTIVES(X) X(Recv, 7, ".c...m.")

#define FUSECOMM_MPI_WITHOUT_COUNTS(X) \
  X(Barrier, 1)                        \
  X(Mprobe, 5)                         \
  X(Probe, 4)                          \
  X(Request_get_status, 3)             \
  X(Request_get_status_all, 4)         \
  X(Request_get_status_any, 5)         \
  X(Request_get_status_some, 5)        \
  X(Test, 3)                           \
  X(Testall, 4)                        \
  X(Testany, 5)                        \
  X(Testsome, 5)                       \
  X(Wait, 2)                           \
  X(Waitall, 3)                        \
  X(Waitany, 4)                        \
  X(Waitsome, 5)

/* Each blocks, and returns a new communicator in its last argument. */
#define FUSECOMM_MPI_CONSTRUCTORS(X) \
  X(Cart_create, 6)                  \
  X(Cart_sub, 3)                     \
  X(Comm_create, 3)                  \
  X(Comm_create_group, 4)            \
  X(Comm_dup, 2)                     \
  X(Comm_dup_with_info, 3)           \
  X(Comm_split, 4)                   \
  X(Comm_split_type, 5)              \
  X(Dist_graph_create, 9)            \
  X(Dist_graph_create_adjacent, 10)  \
  X(Graph_create, 6)                 \
  X(Intercomm_merge, 3)

/* Makes calls of "MPI_<name>" and "PMPI_<name>" go to `function`. */
typedef void (*fusecomm_mpi_redirect)(const char* name, void* function);

/* Of the second library. `mpi_library` is a handle for dlsym(), and the MPI is initialised. */
typedef void (*fusecomm_mpi_start_function)(void* mpi_library, fusecomm_mpi_redirect redirect);

#endif
