/* Usage: mpirun -n N fusecomm mpi -- time_under_mpi single|stream LARGEST [COLLECTIVE...]
 *
 * Prints the time of the MPI's own collectives divided by their time under fusecomm. Both run in
 * these processes, in alternating rounds, so they see the same buffers and the same placement of
 * cores. The MPI's own function comes from dlsym() on its library, which nothing intercepts.
 *
 * single: each rank rewrites its input, all start at an agreed moment, and a call takes as long as
 *         its slowest rank. A round's time is that of its median call.
 * stream: calls follow each other with nothing between. A round's time is their mean. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { kRounds = 9, kMostCalls = 400, kMostRanks = 256, kInFlight = 32 };

#define FUNCTIONS(X)      \
  X(Allreduce)            \
  X(Iallreduce)           \
  X(Waitall)              \
  X(Reduce)               \
  X(Reduce_scatter_block) \
  X(Reduce_scatter)       \
  X(Allgather)            \
  X(Allgatherv)           \
  X(Alltoall) X(Alltoallv) X(Bcast) X(Gather) X(Gatherv) X(Scatter) X(Scatterv) X(Barrier)
#define DECLARE(name) __typeof__(MPI_##name)* name;
#define NAME(name) #name,
#define NUMBER(name) k##name,
typedef struct {
  FUNCTIONS(DECLARE)
} Functions;
enum { FUNCTIONS(NUMBER) kCases };
static const char* const kNames[] = {FUNCTIONS(NAME)};

static Functions own, intercepted;
static int rank, size, counts[kMostRanks], starts[kMostRanks];
static float *in, *out;

static double Now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

/* `count` is that of the whole buffer. The case "Waitall" is many all-reduces in flight. */
static void Call(const Functions* mpi, int which, int count) {
  const MPI_Comm all = MPI_COMM_WORLD;
  const MPI_Datatype type = MPI_FLOAT;
  const int part = counts[0], calls = which == kWaitall ? kInFlight : 1;
  MPI_Request requests[kInFlight];
  switch (which) {
    case kAllreduce:
      mpi->Allreduce(in, out, count, type, MPI_SUM, all);
      break;
    case kReduce:
      mpi->Reduce(in, out, count, type, MPI_SUM, 0, all);
      break;
    case kReduce_scatter_block:
      mpi->Reduce_scatter_block(in, out, part, type, MPI_SUM, all);
      break;
    case kReduce_scatter:
      mpi->Reduce_scatter(in, out, counts, type, MPI_SUM, all);
      break;
    case kAllgather:
      mpi->Allgather(in, part, type, out, part, type, all);
      break;
    case kAllgatherv:
      mpi->Allgatherv(in, part, type, out, counts, starts, type, all);
      break;
    case kAlltoall:
      mpi->Alltoall(in, part, type, out, part, type, all);
      break;
    case kAlltoallv:
      mpi->Alltoallv(in, counts, starts, type, out, counts, starts, type, all);
      break;
    case kBcast:
      mpi->Bcast(rank == 0 ? in : out, count, type, 0, all);
      break;
    case kGather:
      mpi->Gather(in, part, type, out, part, type, 0, all);
      break;
    case kGatherv:
      mpi->Gatherv(in, part, type, out, counts, starts, type, 0, all);
      break;
    case kScatter:
      mpi->Scatter(in, part, type, out, part, type, 0, all);
      break;
    case kScatterv:
      mpi->Scatterv(in, counts, starts, type, out, part, type, 0, all);
      break;
    case kBarrier:
      mpi->Barrier(all);
      break;
    default:
      for (int i = 0; i < calls; ++i)
        mpi->Iallreduce(in + i * count, out + i * count, count, type, MPI_SUM, all, &requests[i]);
      mpi->Waitall(calls, requests, MPI_STATUSES_IGNORE);
  }
}

static int Compare(const void* a, const void* b) {
  return (*(const double*)a > *(const double*)b) - (*(const double*)a < *(const double*)b);
}

static double Median(double* values, int count) {
  qsort(values, count, sizeof(double), Compare);
  return values[count / 2];
}

static double TimeRound(const Functions* mpi, int which, int count, int is_stream) {
  const int calls = (int)fmax(
      1, fmin(kMostCalls, (4 << 20) / (count * 4.0 * (which == kWaitall ? kInFlight : 1))));
  double times[kMostCalls];
  MPI_Barrier(MPI_COMM_WORLD);
  for (int turn = 0; turn < (is_stream ? 1 : calls); ++turn) {
    for (int i = 0; i < count; ++i) in[i] = (float)(turn + i);
    double start = Now() + 3;
    own.Allreduce(MPI_IN_PLACE, &start, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    for (const double agreed = start; (start = Now()) < agreed;) continue;
    for (int call = 0; call < (is_stream ? calls : 1); ++call) Call(mpi, which, count);
    times[turn] = (Now() - start) / (is_stream ? calls : 1);
  }
  own.Allreduce(MPI_IN_PLACE, times, is_stream ? 1 : calls, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return Median(times, is_stream ? 1 : calls);
}

static double Ratio(int which, size_t bytes, int is_stream) {
  const int count = (int)fmax(size, bytes / sizeof(float));
  const size_t room = count * sizeof(float) * (which == kWaitall ? kInFlight : 1);
  in = memset(malloc(room), 0, room);
  out = memset(malloc(room), 1, room);
  for (int part = 0; part < size; ++part) starts[part] = part * (counts[part] = count / size);
  /* Enough calls for fusecomm's first trial of routes. */
  for (int round = 0; round < (bytes > (1 << 20) ? 20 : 12); ++round)
    TimeRound(&intercepted, which, count, is_stream);
  double ratios[kRounds];
  for (int round = 0; round < kRounds; ++round) {
    const double alone = TimeRound(&own, which, count, is_stream);
    ratios[round] = alone / TimeRound(&intercepted, which, count, is_stream);
  }
  free(in);
  free(out);
  return Median(ratios, kRounds);
}

int main(int argc, char** argv) {
  static const size_t kSizes[] = {8, 256, 4 << 10, 64 << 10, 1 << 20, 8 << 20, 32 << 20, 128 << 20};
  if (argc < 3) return fputs("see the top of time_under_mpi.c for its usage\n", stderr), 2;
  Dl_info file;
  dladdr(dlsym(RTLD_DEFAULT, "PMPI_Comm_rank"), &file);
  void* const library = dlopen(file.dli_fname, RTLD_NOW | RTLD_NOLOAD);
#define FIND(name) own.name = dlsym(library, "PMPI_" #name), intercepted.name = MPI_##name;
  FUNCTIONS(FIND)
  MPI_Init(NULL, NULL);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  if (size > kMostRanks) MPI_Abort(MPI_COMM_WORLD, 2);
  if (rank > 0) fclose(stdout);
  printf("%-21s    8 B  256 B  4 KiB 64 KiB  1 MiB  8 MiB 32 MiB 128 MiB\n", argv[1]);
  for (int which = 0; which < kCases; ++which) {
    int is_wanted = argc == 3, sizes = 0;
    for (int i = 3; i < argc; ++i) is_wanted |= strcmp(argv[i], kNames[which]) == 0;
    if (!is_wanted) continue;
    const size_t largest = which == kBarrier ? 8 : which == kWaitall ? 4096 : atol(argv[2]);
    double logarithms = 0;
    printf("%-21s", kNames[which]);
    for (; sizes < 8 && kSizes[sizes] <= largest; ++sizes) {
      const double ratio = Ratio(which, kSizes[sizes], strcmp(argv[1], "stream") == 0);
      logarithms += log(ratio);
      printf("%7.2f", ratio);
    }
    printf("%*s geometric mean %.2f\n", 7 * (8 - sizes), "", exp(logarithms / sizes));
    fflush(stdout);
  }
  return MPI_Finalize();
}
