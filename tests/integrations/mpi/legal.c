/* Usage: legal SCENARIO... Programs that work on any MPI, and are hard for a layer on top of it. */
#include <pthread.h>

#include "scenario.h"

static void CheckSum(MPI_Comm comm) {
  int one = 1, sum = 0, members = 0;
  MPI_Comm_size(comm, &members);
  MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, comm);
  CHECK(sum == members);
}

/* A strided message moves only while its sender is in the MPI. */
static void mpi_progresses(void) {
  enum { kCount = 200000 };
  static int data[2 * kCount];
  MPI_Datatype strided;
  MPI_Type_vector(kCount, 1, 2, MPI_INT, &strided);
  MPI_Type_commit(&strided);
  for (int blocks = 0; blocks < 2; ++blocks) {
    MPI_Request message = MPI_REQUEST_NULL, sum = MPI_REQUEST_NULL;
    int one = 1;
    if (rank == 0) MPI_Isend(data, 1, strided, 1, 0, WORLD, &message);
    if (rank == 1) MPI_Recv(data, 1, strided, 0, 0, WORLD, MPI_STATUS_IGNORE);
    if (blocks) CheckSum(WORLD);
    if (!blocks) MPI_Iallreduce(MPI_IN_PLACE, &one, 1, MPI_INT, MPI_SUM, WORLD, &sum);
    MPI_Wait(&sum, MPI_STATUS_IGNORE);
    MPI_Wait(&message, MPI_STATUS_IGNORE);
  }
  MPI_Type_free(&strided);
}

/* Rank 0 blocks in the MPI until rank 1 has the results. */
static void requests_progress(void) {
  static int data[3][100000];
  for (int way = 0; way < 3; ++way) {
    const int counts[] = {1, way == 2 ? 100000 : 3, 2};
    MPI_Request requests[3];
    int token = 0;
    for (int i = 0; i < 3; ++i) {
      data[i][0] = i;
      MPI_Iallreduce(MPI_IN_PLACE, data[i], counts[i], MPI_INT, MPI_SUM, WORLD, &requests[i]);
    }
    if (rank == 0 && way == 0) MPI_Recv(&token, 1, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE);
    if (rank == 0 && way > 0) MPI_Ssend(&token, 1, MPI_INT, 1, 0, WORLD);
    MPI_Waitall(3, requests, MPI_STATUSES_IGNORE);
    if (rank == 1 && way == 0) MPI_Send(&token, 1, MPI_INT, 0, 0, WORLD);
    if (rank == 1 && way > 0) MPI_Recv(&token, 1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    CHECK(data[1][0] == size && data[2][0] == 2 * size);
  }
}

static void mixed_requests(void) {
  for (int way = 0; way < 6; ++way) {
    MPI_Request requests[5];
    MPI_Status statuses[5];
    int sums[2] = {1, 2}, got = -1, flag = 0, done = 0, indices[5];
    requests[0] = MPI_REQUEST_NULL;
    MPI_Iallreduce(MPI_IN_PLACE, &sums[0], 1, MPI_INT, MPI_SUM, WORLD, &requests[1]);
    MPI_Irecv(&got, 1, MPI_INT, MPI_ANY_SOURCE, way, WORLD, &requests[2]);
    MPI_Iallreduce(MPI_IN_PLACE, &sums[1], 1, MPI_INT, MPI_MAX, WORLD, &requests[3]);
    MPI_Isend(&rank, 1, MPI_INT, (rank + 1) % size, way, WORLD, &requests[4]);
    switch ((way + rank) % 6) {
      case 0:
        MPI_Waitall(5, requests, statuses);
        MPI_Test_cancelled(&statuses[1], &flag);
        CHECK(!flag && statuses[2].MPI_SOURCE == got && statuses[2].MPI_TAG == way);
        break;
      case 1:
        while (!flag) MPI_Testall(5, requests, &flag, statuses);
        break;
      case 2:
        while (done != MPI_UNDEFINED) MPI_Waitany(5, requests, &done, statuses);
        break;
      case 3:
        while (!flag || done != MPI_UNDEFINED) MPI_Testany(5, requests, &done, &flag, statuses);
        break;
      case 4:
        while (done != MPI_UNDEFINED) MPI_Waitsome(5, requests, &done, indices, statuses);
        break;
      default:
        while (!flag) MPI_Request_get_status(requests[3], &flag, statuses);
        CHECK(sums[1] == 2);
        while (done != MPI_UNDEFINED) MPI_Testsome(5, requests, &done, indices, statuses);
    }
    CHECK(sums[0] == size && sums[1] == 2 && got == (rank + size - 1) % size);
    for (int i = 0; i < 5; ++i) CHECK(requests[i] == MPI_REQUEST_NULL);
  }
}

/* Ranks start and wait on two communicators in opposite orders. */
static void crossed_requests(void) {
  MPI_Comm comms[2];
  MPI_Request requests[2];
  int sums[2] = {1, 2};
  for (int i = 0; i < 2; ++i) MPI_Comm_dup(WORLD, &comms[i]);
  for (int i = rank % 2, n = 0; n < 2; ++n, i = 1 - i)
    MPI_Iallreduce(MPI_IN_PLACE, &sums[i], 1, MPI_INT, MPI_SUM, comms[i], &requests[i]);
  for (int i = 0; i < 2; ++i) MPI_Wait(&requests[(rank + i) % 2], MPI_STATUS_IGNORE);
  CHECK(sums[0] == size && sums[1] == 2 * size);
  for (int i = 0; i < 2; ++i) MPI_Comm_free(&comms[i]);
}

static void fusion(void) {
  enum { kCalls = 100 };
  MPI_Request requests[kCalls];
  double values[kCalls];
  for (int i = 0; i < kCalls; ++i) {
    values[i] = i;
    MPI_Iallreduce(MPI_IN_PLACE, &values[i], 1, MPI_DOUBLE, i % 2 ? MPI_SUM : MPI_MAX, WORLD,
                   &requests[i]);
  }
  MPI_Waitall(kCalls, requests, MPI_STATUSES_IGNORE);
  for (int i = 0; i < kCalls; ++i) CHECK(values[i] == (i % 2 ? i * size : i));
}

/* MPI does not promise it, but programs rely on it: rank 0 is done before the others begin. */
static void early_return(void) {
#ifdef OPEN_MPI
  enum { kCalls = 150 };
#else
  enum { kCalls = 4 }; /* MPICH's ranks meet in the fifth broadcast, to set up shared memory. */
#endif
  int token = 0, all[8], ones[8] = {1, 1, 1, 1, 1, 1, 1, 1}, places[8] = {0, 1, 2, 3, 4, 5, 6, 7};
  MPI_Comm comm;
  MPI_Comm_dup(WORLD, &comm);
  if (rank > 0) MPI_Recv(&token, 1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
  for (int i = 0; i < kCalls; ++i) {
    int value = rank == 0 ? i : -1, sum = 0;
    MPI_Bcast(&value, 1, MPI_INT, 0, comm);
    CHECK(value == i);
    if (size > 2 || i > 3) continue; /* With more ranks, the MPI's own trees make rank 0 wait. */
    MPI_Reduce(&value, &sum, 1, MPI_INT, MPI_SUM, 1, comm);
    MPI_Gather(&value, 1, MPI_INT, all, 1, MPI_INT, 1, comm);
    CHECK(rank == 0 || (sum == 2 * i && all[0] == i));
    MPI_Scatter(places, 1, MPI_INT, &value, 1, MPI_INT, 0, comm);
    CHECK(value == rank);
    MPI_Scatterv(places, ones, places, MPI_INT, &value, 1, MPI_INT, 0, comm);
    MPI_Gatherv(&value, 1, MPI_INT, all, ones, places, MPI_INT, 1, comm);
    CHECK(rank == 0 || (all[0] == 0 && all[1] == 1));
  }
  for (int to = 1; rank == 0 && to < size; ++to) MPI_Send(&token, 1, MPI_INT, to, 0, WORLD);
  MPI_Comm_free(&comm);
}

static void intercommunicator(void) {
  MPI_Comm half, inter, copy, merged;
  int one = 1, sum = 0, others = 0;
  MPI_Comm_split(WORLD, rank % 2, 0, &half);
  MPI_Intercomm_create(half, 0, WORLD, 1 - rank % 2, 0, &inter);
  MPI_Comm_dup(inter, &copy);
  MPI_Comm_remote_size(copy, &others);
  MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, copy);
  CHECK(sum == others);
  MPI_Intercomm_merge(inter, rank % 2, &merged);
  CheckSum(merged);
  CheckSum(half);
  CheckSum(MPI_COMM_SELF);
}

static void constructors(void) {
  const int next = (rank + 1) % size, previous = (rank + size - 1) % size, one = 1;
  MPI_Comm comms[9];
  MPI_Group all;
  MPI_Request request;
  MPI_Comm_group(WORLD, &all);
  MPI_Cart_create(WORLD, 2, (int[]){size, 1}, (int[]){1, 0}, 1, &comms[0]);
  MPI_Cart_sub(comms[0], (int[]){1, 0}, &comms[1]);
  MPI_Comm_create(WORLD, all, &comms[2]);
  MPI_Comm_create_group(WORLD, all, 7, &comms[3]);
  MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &comms[4]);
  MPI_Dist_graph_create_adjacent(WORLD, 1, &previous, &one, 1, &next, &one, MPI_INFO_NULL, 0,
                                 &comms[5]);
  MPI_Comm_dup_with_info(WORLD, MPI_INFO_NULL, &comms[6]);
  MPI_Comm_split(WORLD, rank == 0 ? MPI_UNDEFINED : 0, 0, &comms[7]);
  MPI_Comm_idup(WORLD, &comms[8], &request);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  for (int i = 0; i < 9; ++i) {
    if (comms[i] == MPI_COMM_NULL) continue;
    CheckSum(comms[i]);
    MPI_Comm_free(&comms[i]);
  }
}

/* Ranks free a communicator at different times, one of them with calls pending. */
static void free_with_pending_calls(void) {
  for (int round = 0; round < 3; ++round) {
    MPI_Comm first, second;
    MPI_Request requests[2];
    int sums[2] = {1, 2};
    MPI_Comm_dup(WORLD, &first);
    for (int i = 0; i < 2; ++i)
      MPI_Iallreduce(MPI_IN_PLACE, &sums[i], 1, MPI_INT, MPI_SUM, first, &requests[i]);
    if (round > 0 || rank == 0) MPI_Comm_free(&first);
    MPI_Comm_dup(WORLD, &second);
    CheckSum(second);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    CHECK(sums[0] == size && sums[1] == 2 * size);
    if (first != MPI_COMM_NULL) MPI_Comm_free(&first);
    MPI_Comm_free(&second);
  }
}

static void many_communicators(void) {
  enum { kComms = 1200 };
  static MPI_Comm comms[kComms];
  for (int i = 0; i < kComms; ++i) {
    MPI_Comm_dup(WORLD, &comms[i]);
    CheckSum(comms[i]);
  }
  for (int i = 0; i < kComms; ++i) MPI_Comm_free(&comms[i]);
  for (int i = 0; i < 300; ++i) {
    MPI_Comm_split(WORLD, (rank + i) % 3 == 0, (rank * i) % 7, &comms[0]);
    CheckSum(comms[0]);
    MPI_Comm_free(&comms[0]);
  }
}

static void* UseOwnCommunicator(void* given) {
  for (int i = 0; i < 20; ++i) {
    MPI_Comm comm;
    MPI_Request request;
    int sum = i;
    MPI_Comm_dup(*(MPI_Comm*)given, &comm);
    MPI_Iallreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, comm, &request);
    if (i % 2) CheckSum(comm);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(sum == i * size);
    MPI_Comm_free(&comm);
  }
  return NULL;
}

static void* WaitFor(void* request) {
  MPI_Wait(request, MPI_STATUS_IGNORE);
  return NULL;
}

static void threads(void) {
  MPI_Comm comms[3];
  pthread_t threads[4];
  MPI_Request request;
  int sum = 1;
  for (int i = 0; i < 3; ++i) MPI_Comm_dup(WORLD, &comms[i]);
  for (int i = 0; i < 3; ++i) pthread_create(&threads[i], NULL, UseOwnCommunicator, &comms[i]);
  MPI_Iallreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, WORLD, &request);
  pthread_create(&threads[3], NULL, WaitFor, &request);
  CheckSum(WORLD);
  for (int i = 0; i < 4; ++i) pthread_join(threads[i], NULL);
  CHECK(sum == size);
}

static void unusual_buffers(void) {
  int value = rank == 0 ? 42 : 0, position = 0;
  char packed[64];
  MPI_Aint address;
  MPI_Datatype absolute;
  MPI_Get_address(&value, &address);
  MPI_Type_create_hindexed(1, (int[]){1}, &address, MPI_INT, &absolute);
  MPI_Type_commit(&absolute);
  MPI_Bcast(MPI_BOTTOM, 1, absolute, 0, WORLD);
  CHECK(*(volatile int*)&value == 42);

  value = rank == 0 ? 43 : 0;
  MPI_Pack(&value, 1, MPI_INT, packed, sizeof(packed), &position, WORLD);
  if (rank == 0) MPI_Bcast(packed, position, MPI_PACKED, 0, WORLD);
  if (rank != 0) MPI_Bcast(&value, 1, MPI_INT, 0, WORLD);
  CHECK(value == 43);

  /* The buffers interleave, and every rank is sent the same element. */
  int both[16] = {rank}, ones[8], zeros[8] = {0}, odd[8];
  for (int i = 0; i < size; ++i) ones[i] = 1, odd[i] = 2 * i - 1;
  both[2] = rank;
  MPI_Alltoallv(&both[2], ones, zeros, MPI_INT, &both[2] + 2, ones, odd, MPI_INT, WORLD);
  for (int i = 0; i < size; ++i) CHECK(both[2 * i + 3] == i);

  /* A profiler calls these names. */
  value = 1;
  (rank == 0 ? PMPI_Allreduce : MPI_Allreduce)(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, WORLD);
  CHECK(value == size);
}

/* Only MPICH takes predefined ops on derived datatypes. */
static void derived_reduction(void) {
  int data[4] = {1, 2, 3, 4};
  MPI_Datatype strided;
  MPI_Request request;
  MPI_Type_vector(2, 1, 2, MPI_INT, &strided);
  MPI_Type_commit(&strided);
  if (rank != 0) data[1] = 3;
  const MPI_Datatype type = rank == 0 ? strided : MPI_INT;
  MPI_Allreduce(MPI_IN_PLACE, data, rank == 0 ? 1 : 2, type, MPI_MAX, WORLD);
  MPI_Iallreduce(MPI_IN_PLACE, data, rank == 0 ? 1 : 2, type, MPI_SUM, WORLD, &request);
  MPI_Type_free(&strided);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  CHECK(data[0] == size && data[rank == 0 ? 2 : 1] == 3 * size && data[3] == 4);
}

static void one_sided(void) {
  MPI_Win window;
  int value = rank, got = -1;
  MPI_Win_create(&value, sizeof(value), 1, MPI_INFO_NULL, WORLD, &window);
  if (rank == 0) {
    MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, window);
    MPI_Get(&got, 1, MPI_INT, 1, 0, 1, MPI_INT, window);
    MPI_Win_unlock(1, window);
    CHECK(got == 1);
  }
  MPI_Barrier(WORLD);
  MPI_Win_free(&window);
}

static void file(void) {
  MPI_File file;
  int got = -1;
  MPI_File_open(WORLD, "file", MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file);
  MPI_File_write_at_all(file, rank * sizeof(int), &rank, 1, MPI_INT, MPI_STATUS_IGNORE);
  MPI_File_read_at_all(file, rank * sizeof(int), &got, 1, MPI_INT, MPI_STATUS_IGNORE);
  MPI_File_close(&file);
  CHECK(got == rank);
}

/* The MPI reports invalid arguments, and the communicator works on. */
static void invalid_arguments(void) {
  float value = 0;
  int class = 0;
  MPI_Comm comm;
  MPI_Comm_dup(WORLD, &comm);
  MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
  MPI_Error_class(MPI_Bcast(&value, 1, MPI_FLOAT, size, comm), &class);
  CHECK(class == MPI_ERR_ROOT);
  MPI_Error_class(MPI_Bcast(&value, -1, MPI_FLOAT, 0, comm), &class);
  CHECK(class == MPI_ERR_COUNT);
  MPI_Error_class(MPI_Bcast(&value, 1, MPI_DATATYPE_NULL, 0, comm), &class);
  CHECK(class == MPI_ERR_TYPE);
  MPI_Error_class(MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_FLOAT, MPI_BAND, comm), &class);
  CHECK(class == MPI_ERR_OP);
  CheckSum(comm);
}

/* Long enough for the watchdog to look at each kind of wait. */
static void slow_rank(void) {
  for (int i = 0; i < 200; ++i) {
    if (rank == i % size && i >= 198) usleep(700000);
    if (i % 2) CheckSum(WORLD);
    if (i % 2 == 0) MPI_Bcast(&i, 1, MPI_INT, 198 % size, WORLD);
  }
}

static int SumAtTheEnd(MPI_Comm comm, int keyval, void* attribute, void* state) {
  CheckSum(WORLD);
  return MPI_SUCCESS;
}

/* Rank 0 makes its last call inside MPI_Finalize. */
static void call_in_finalize(void) {
  int keyval = 0;
  MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, SumAtTheEnd, &keyval, NULL);
  if (rank == 0) MPI_Comm_set_attr(MPI_COMM_SELF, keyval, NULL);
  if (rank != 0) CheckSum(WORLD);
}

/* Prints the sums that it has seen, of numbers whose order matters. */
static void repeated_sum(void) {
  const float value = (float[]){1e8f, 1, -1e8f, 1, 3}[rank];
  float last = -1;
  for (int i = 0; i < 300; ++i) {
    float sum = 0;
    MPI_Allreduce(&value, &sum, 1, MPI_FLOAT, MPI_SUM, WORLD);
    if (rank == 0 && sum != last) printf("%g\n", last = sum);
  }
}

/* Rank 1 comes late, once the file "go" exists. */
static void held_up(void) {
  for (int i = 0; i < 3; ++i) {
    if (rank == 1 && i == 2) fclose(fopen("late", "w"));
    while (rank == 1 && i == 2 && access("go", F_OK) != 0) usleep(10000);
    CheckSum(WORLD);
  }
}

int main(int argc, char** argv) {
  const Scenario scenarios[] = {SCENARIO(mpi_progresses),
                                SCENARIO(requests_progress),
                                SCENARIO(mixed_requests),
                                SCENARIO(crossed_requests),
                                SCENARIO(fusion),
                                SCENARIO(early_return),
                                SCENARIO(intercommunicator),
                                SCENARIO(constructors),
                                SCENARIO(free_with_pending_calls),
                                SCENARIO(many_communicators),
                                SCENARIO(threads),
                                SCENARIO(unusual_buffers),
                                SCENARIO(derived_reduction),
                                SCENARIO(one_sided),
                                SCENARIO(file),
                                SCENARIO(invalid_arguments),
                                SCENARIO(slow_rank),
                                SCENARIO(call_in_finalize),
                                SCENARIO(repeated_sum),
                                SCENARIO(held_up)};
  const int wanted = strcmp(argv[1], "threads") == 0 ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE;
  int provided = 0;
  MPI_Init_thread(&argc, &argv, wanted, &provided);
  for (int i = 1; i < argc; ++i) {
    RunScenario(scenarios, argv[i]);
    if (rank == 0) fprintf(stderr, "passed %s\n", argv[i]);
  }
  return MPI_Finalize();
}
