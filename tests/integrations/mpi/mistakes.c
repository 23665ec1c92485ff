/* Usage: mistakes fatal|return REPEATS SCENARIO... Each scenario makes a call REPEATS times on a
 * new communicator, and then once more, with a mistake on the last rank. With "return", each rank
 * prints the first error that its handler gets. */
#include "scenario.h"

enum { kLarge = 100000 };
static MPI_Comm comm;
static int wrong; /* On the last rank, in the last call. */
static long double in[kLarge], out[kLarge];
static int handled;

static void Keep(void* from, void* to, int* count, MPI_Datatype* type) {}
static MPI_Op user_op;

static void count(void) { MPI_Allreduce(in, out, wrong ? 5 : 4, MPI_INT, MPI_SUM, comm); }
static void large_count(void) {
  MPI_Allreduce(in, out, wrong ? kLarge : 4, MPI_INT, MPI_SUM, comm);
}
static void no_count(void) { MPI_Allreduce(in, out, wrong ? 0 : 4, MPI_INT, MPI_SUM, comm); }
static void type(void) { MPI_Allreduce(in, out, 4, wrong ? MPI_FLOAT : MPI_INT, MPI_MAX, comm); }
static void type_of_mpi(void) {
  MPI_Allreduce(in, out, 4, wrong ? MPI_LONG_DOUBLE : MPI_DOUBLE, MPI_MAX, comm);
}
static void op(void) { MPI_Allreduce(in, out, 4, MPI_INT, wrong ? MPI_MAX : MPI_SUM, comm); }
static void op_of_user(void) {
  MPI_Allreduce(in, out, 4, MPI_INT, wrong ? user_op : MPI_SUM, comm);
}
static void count_with_user_op(void) {
  MPI_Allreduce(in, out, wrong ? 5 : 4, MPI_INT, user_op, comm);
}
static void root(void) { MPI_Bcast(in, 4, MPI_INT, wrong ? rank : 0, comm); }
static void broadcast_size(void) { MPI_Bcast(in, wrong ? kLarge : 4, MPI_INT, 0, comm); }
static void broadcast_type(void) { MPI_Bcast(in, 4, wrong ? MPI_FLOAT : MPI_INT, 0, comm); }
static void own_part(void) { MPI_Allgather(in, wrong ? 3 : 4, MPI_INT, out, 4, MPI_INT, comm); }
static void collective(void) {
  if (wrong) MPI_Barrier(comm);
  if (!wrong) MPI_Allreduce(in, out, 4, MPI_INT, MPI_SUM, comm);
}
static void swapped(void) {
  MPI_Allreduce(in, out, 4, MPI_INT, wrong ? MPI_MAX : MPI_SUM, comm);
  MPI_Allreduce(in, out, 4, MPI_INT, wrong ? MPI_SUM : MPI_MAX, comm);
}
static void skipped(void) {
  if (!wrong) MPI_Allreduce(in, out, 4, MPI_INT, MPI_SUM, comm);
}

static const int kFours[] = {4, 4, 4, 4}, kStarts[] = {0, 4, 8, 12};
static void gatherv(void) {
  MPI_Gatherv(in, wrong ? 3 : 4, MPI_INT, out, kFours, kStarts, MPI_INT, 0, comm);
}
static void alltoallv(void) {
  const int counts[] = {wrong ? 3 : 4, 4, 4, 4};
  MPI_Alltoallv(in, counts, kStarts, MPI_INT, out, kFours, kStarts, MPI_INT, comm);
}

static void StartAndWait(int count, MPI_Op op) {
  MPI_Request request;
  MPI_Iallreduce(in, out, count, MPI_INT, op, comm, &request);
  CHECK((MPI_Wait(&request, MPI_STATUS_IGNORE) != MPI_SUCCESS) == handled);
}
static void request_count(void) { StartAndWait(wrong ? 5 : 4, MPI_SUM); }
static void request_size(void) { StartAndWait(wrong ? kLarge : 4, MPI_SUM); }
static void request_op(void) { StartAndWait(4, wrong ? user_op : MPI_SUM); }

/* Two calls of equal shape are swapped, among others that are fused with them. */
static void swapped_requests(void) {
  MPI_Request requests[4];
  MPI_Status statuses[4];
  int class = 0, token = 0;
  for (int i = 0; i < 3; ++i) {
    const int is_sum = i == 0 || (i == 1) != wrong;
    MPI_Iallreduce(&in[i], &out[i], 1, MPI_INT, is_sum ? MPI_SUM : MPI_MAX, comm, &requests[i]);
  }
  MPI_Isend(&token, 1, MPI_INT, MPI_PROC_NULL, 0, comm, &requests[3]);
  MPI_Error_class(MPI_Waitall(4, requests, statuses), &class);
  CHECK(class == (handled ? MPI_ERR_IN_STATUS : MPI_SUCCESS));
  CHECK(!handled || (statuses[2].MPI_ERROR != MPI_SUCCESS && statuses[3].MPI_ERROR == MPI_SUCCESS));
}

static const char* scenario;

static void Print(MPI_Comm* where, int* code, ...) {
  char text[MPI_MAX_ERROR_STRING];
  int length = 0;
  CHECK(*where == comm);
  MPI_Error_string(*code, text, &length);
  if (!handled) printf("%s %d %s\n", scenario, rank, text);
  fflush(stdout);
  handled = 1;
}

int main(int argc, char** argv) {
  const Scenario scenarios[] = {SCENARIO(count),
                                SCENARIO(large_count),
                                SCENARIO(no_count),
                                SCENARIO(type),
                                SCENARIO(type_of_mpi),
                                SCENARIO(op),
                                SCENARIO(op_of_user),
                                SCENARIO(count_with_user_op),
                                SCENARIO(root),
                                SCENARIO(broadcast_size),
                                SCENARIO(broadcast_type),
                                SCENARIO(own_part),
                                SCENARIO(collective),
                                SCENARIO(skipped),
                                SCENARIO(swapped),
                                SCENARIO(gatherv),
                                SCENARIO(alltoallv),
                                SCENARIO(request_count),
                                SCENARIO(request_size),
                                SCENARIO(request_op),
                                SCENARIO(swapped_requests)};
  const int returns = strcmp(argv[1], "return") == 0, repeats = atoi(argv[2]);
  MPI_Errhandler handler;
  MPI_Init(&argc, &argv);
  MPI_Op_create(Keep, 1, &user_op);
  MPI_Comm_create_errhandler(Print, &handler);
  for (int i = 3; i < argc; ++i) {
    scenario = argv[i];
    handled = 0;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    if (returns) MPI_Comm_set_errhandler(comm, handler);
    for (int call = 0; call <= repeats; ++call) {
      wrong = call == repeats && rank == size - 1;
      RunScenario(scenarios, scenario);
    }
    /* A rank that has returned early hears of it here. */
    if (returns) CHECK(MPI_Barrier(comm) != MPI_SUCCESS);
  }
  return MPI_Finalize();
}
