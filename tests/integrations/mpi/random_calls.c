/* Usage: random_calls SEED CALLS. Makes random legal collective calls, and writes a hash of all
 * buffers after each to a file for each rank. A run without fusecomm is the oracle. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kMostRanks = 8, kMostPending = 40 };

/* All ranks draw the same numbers from `shared`. */
static uint64_t shared, own;
static FILE* hashes;

static int Draw(uint64_t* state, int limit) {
  *state = *state * 6364136223846793005u + 1442695040888963407u;
  return (int)((*state >> 33) % (uint64_t)limit);
}

static void Note(const char* name, const void* data, size_t bytes) {
  uint64_t hash = bytes;
  for (size_t i = 0; i < bytes; ++i) hash = hash * 1099511628211u + ((const uint8_t*)data)[i];
  fprintf(hashes, "%s %zu %016llx\n", name, bytes, (unsigned long long)hash);
}

/* Mostly one of a few, so that signatures repeat. */
static int DrawCount(void) {
  static const int kCounts[] = {0, 1, 1, 2, 2, 2, 7, 64, 600, 5000};
  return Draw(&shared, 40) == 0 ? Draw(&shared, 50000) : kCounts[Draw(&shared, 10)];
}

/* Reductions. The values are small integers, so that every order gives the same result. */

typedef struct {
  MPI_Datatype type;
  int bytes;
  char kind; /* Integer, float, complex, bool, byte or pair. */
  MPI_Op op;
} Reduction;

static void AddModulo(void* in, void* both, int* count, MPI_Datatype* type) {
  int bytes = 0;
  MPI_Type_size(*type, &bytes);
  for (int i = 0; i < *count * bytes / 4; ++i)
    ((int*)both)[i] = (((int*)in)[i] + ((int*)both)[i]) % 5;
}
static MPI_Op add_modulo;

static Reduction DrawReduction(void) {
  const int is_odd_rank = Draw(&own, 2);
  const Reduction all[] = {{MPI_FLOAT, 4, 'f'},
                           {MPI_DOUBLE, 8, 'f'},
                           {MPI_DOUBLE, 8, 'f'},
                           {MPI_INT, 4, 'i'},
                           {MPI_SIGNED_CHAR, 1, 'i'},
                           {MPI_SHORT, 2, 'i'},
                           {MPI_UNSIGNED, 4, 'i'},
                           {is_odd_rank ? MPI_LONG : MPI_INT64_T, 8, 'i'},
                           {MPI_UINT16_T, 2, 'i'},
                           {MPI_UNSIGNED_LONG_LONG, 8, 'i'},
                           {MPI_C_DOUBLE_COMPLEX, 16, 'c'},
                           {MPI_C_BOOL, 1, 'b'},
                           {MPI_BYTE, 1, 'y'},
                           {MPI_2INT, 8, 'p'}};
  const MPI_Op ops[] = {MPI_SUM,  MPI_PROD, MPI_MIN, MPI_MAX,  MPI_BAND,   MPI_BOR,
                        MPI_BXOR, MPI_LAND, MPI_LOR, MPI_LXOR, MPI_MINLOC, MPI_MAXLOC};
  Reduction reduction = all[Draw(&shared, sizeof(all) / sizeof(all[0]))];
  const char kind = reduction.kind;
  const int first = kind == 'y' ? 4 : kind == 'b' ? 7 : kind == 'p' ? 10 : 0;
  const int choices = kind == 'i' ? 9 : kind == 'f' ? 4 : kind == 'c' || kind == 'p' ? 2 : 3;
  reduction.op = ops[first + Draw(&shared, choices)];
  if (reduction.type == MPI_INT && Draw(&shared, 3) == 0) reduction.op = add_modulo;
  return reduction;
}

static char* NewValues(Reduction reduction, int count) {
  char* const values = calloc(count + 1, reduction.bytes);
  for (int i = 0; i < count; ++i) {
    char* const value = values + (size_t)i * reduction.bytes;
    const int number = Draw(&own, reduction.kind == 'b' ? 2 : 4);
    if (reduction.kind == 'c') {
      memcpy(value, (double[]){number + 1, 0.25}, 16);
    } else if (reduction.kind == 'p') {
      memcpy(value, (int[]){number, Draw(&own, 100)}, 8);
    } else if (reduction.kind != 'f') {
      *value = (char)number;
    } else if (reduction.bytes == 4) {
      *(float*)value = (float)number - 1.5f;
    } else {
      *(double*)value = number - 1.5;
    }
  }
  return values;
}

typedef struct {
  char* in;
  char* out;
  size_t bytes;
} Pending;
static Pending pending[kMostPending];
static MPI_Request requests[kMostPending];
static int pending_count;

static void FinishPending(void) {
  MPI_Waitall(pending_count, requests, MPI_STATUSES_IGNORE);
  for (int i = 0; i < pending_count; ++i) {
    Note("Iallreduce", pending[i].out, pending[i].bytes);
    free(pending[i].in);
    free(pending[i].out);
  }
  pending_count = 0;
}

/* Each rank tests and waits in its own way, at its own points. */
static void Meddle(void) {
  int flag = 0, index = 0, indices[kMostPending];
  if (pending_count == 0) return;
  MPI_Request* const one = &requests[Draw(&own, pending_count)];
  switch (Draw(&own, 40)) {
    case 0:
      MPI_Test(one, &flag, MPI_STATUS_IGNORE);
      break;
    case 1:
      MPI_Testall(pending_count, requests, &flag, MPI_STATUSES_IGNORE);
      break;
    case 2:
      MPI_Testany(pending_count, requests, &index, &flag, MPI_STATUS_IGNORE);
      break;
    case 3:
      MPI_Testsome(pending_count, requests, &index, indices, MPI_STATUSES_IGNORE);
      break;
    case 4:
      MPI_Wait(one, MPI_STATUS_IGNORE);
      break;
    case 5:
      MPI_Waitany(pending_count, requests, &index, MPI_STATUS_IGNORE);
      break;
    case 6:
      MPI_Waitsome(pending_count, requests, &index, indices, MPI_STATUSES_IGNORE);
      break;
    case 7:
      MPI_Request_get_status(*one, &flag, MPI_STATUS_IGNORE);
      break;
    default:
      break;
  }
}

static void StartAllReduces(MPI_Comm comm) {
  const int calls = 1 + Draw(&shared, 2) * Draw(&shared, 12);
  if (pending_count + calls > kMostPending) FinishPending();
  for (int call = 0; call < calls; ++call) {
    const Reduction r = DrawReduction();
    const int count = DrawCount();
    const Pending buffers = {NewValues(r, count), NewValues(r, count), (size_t)count * r.bytes};
    pending[pending_count] = buffers;
    MPI_Iallreduce(Draw(&shared, 3) == 0 ? MPI_IN_PLACE : buffers.in, buffers.out, count, r.type,
                   r.op, comm, &requests[pending_count++]);
    Meddle();
  }
}

static void Reduce(MPI_Comm comm, int rank, int size) {
  const Reduction r = DrawReduction();
  const int count = DrawCount(), root = Draw(&shared, size), in_place = Draw(&shared, 3) == 0;
  int counts[kMostRanks];
  for (int part = 0; part < size; ++part) counts[part] = count - Draw(&shared, 2) * count;
  char* const in = NewValues(r, count * size);
  char* const out = NewValues(r, count * size);
  void* const from = in_place ? MPI_IN_PLACE : in;
  switch (Draw(&shared, 5)) {
    case 0:
      MPI_Reduce(rank == root ? from : in, rank == root ? out : NULL, count, r.type, r.op, root,
                 comm);
      Note("Reduce", out, (size_t)count * size * r.bytes);
      break;
    case 1:
      MPI_Reduce_scatter_block(from, out, count, r.type, r.op, comm);
      Note("Reduce_scatter_block", out, (size_t)count * r.bytes);
      break;
    case 2:
      MPI_Reduce_scatter(from, out, counts, r.type, r.op, comm);
      Note("Reduce_scatter", out, (size_t)counts[rank] * r.bytes);
      break;
    default:
#if MPI_VERSION >= 4
      if (Draw(&own, 2) == 0) {
        MPI_Allreduce_c(from, out, count, r.type, r.op, comm);
      } else
#endif
        MPI_Allreduce(from, out, count, r.type, r.op, comm);
      Note("Allreduce", out, (size_t)count * size * r.bytes);
  }
  free(in);
  free(out);
}

/* Moving data. It is pairs of ints, which each rank describes in its own way. */

typedef struct {
  MPI_Datatype type;
  int per_pair; /* The count that makes one pair. */
  int extent;   /* In ints. */
} Shape;
static Shape shapes[6];

static void MakeShapes(void) {
  MPI_Datatype types[5];
  MPI_Type_contiguous(2, MPI_INT, &types[0]);
  MPI_Type_vector(2, 1, 2, MPI_INT, &types[1]);
  MPI_Type_create_indexed_block(2, 1, (int[]){1, 0}, MPI_INT, &types[2]); /* No gaps, swapped. */
  MPI_Type_create_resized(MPI_INT, 0, 8, &types[3]);
  types[4] = MPI_2INT;
  for (int i = 0; i < 4; ++i) MPI_Type_commit(&types[i]);
  const Shape all[] = {{MPI_INT, 2, 1},  {types[0], 1, 2}, {types[1], 1, 3},
                       {types[2], 1, 2}, {types[3], 2, 2}, {types[4], 1, 2}};
  memcpy(shapes, all, sizeof(all));
}

typedef struct {
  MPI_Datatype type;
  int counts[kMostRanks];
  int starts[kMostRanks];
  int* memory;
  int* base;
  size_t bytes;
} Buffer;

/* With `is_scattered`, the parts have gaps and any order, and displacements may be negative. */
static Buffer NewBuffer(Shape shape, const int* pairs, int parts, int is_scattered) {
  const int first = is_scattered ? Draw(&own, parts) : 0, shift = is_scattered * Draw(&own, 2) * 5;
  Buffer buffer = {shape.type};
  int end = 0;
  for (int i = 0; i < parts; ++i) {
    const int part = (first + i) % parts;
    end += is_scattered * Draw(&own, 2);
    buffer.starts[part] = end - shift;
    end += buffer.counts[part] = pairs[part] * shape.per_pair;
  }
  const size_t ints = (size_t)(end + 6) * shape.extent;
  buffer.bytes = ints * sizeof(int);
  buffer.memory = malloc(buffer.bytes);
  for (size_t i = 0; i < ints; ++i) buffer.memory[i] = Draw(&own, 1 << 30);
  buffer.base = buffer.memory + shift * shape.extent;
  return buffer;
}

static void Move(MPI_Comm comm, int rank, int size) {
  static const char* const kNames[] = {"Bcast",   "Allgather", "Gather",
                                       "Scatter", "Alltoall",  "Allgatherv",
                                       "Gatherv", "Scatterv",  "Alltoallv"};
  const int which = Draw(&shared, 9), is_uneven = which >= 5;
  const int count = DrawCount(), root = Draw(&shared, size), in_place = Draw(&shared, 3) == 0;
  int pairs[kMostRanks][kMostRanks], to_me[kMostRanks];
  for (int from = 0; from < size; ++from) {
    for (int to = 0; to < size; ++to) {
      pairs[from][to] = is_uneven ? count * Draw(&shared, 3) : count;
      if (in_place && to < from) pairs[from][to] = pairs[to][from];
    }
    to_me[from] = pairs[from][which == 8 ? rank : 0];
  }
  /* The MPIs themselves fail on long messages whose datatypes differ. */
  const int common = Draw(&shared, 2) * Draw(&shared, 6);
  const Shape of_all = shapes[count > 64 ? common : Draw(&own, 6)];
  const Shape of_one = shapes[count > 64 ? common : Draw(&own, 6)];
  Buffer all = NewBuffer(of_all, to_me, size, is_uneven);
  Buffer one = which == 4 || which == 8 ? NewBuffer(of_one, pairs[rank], size, is_uneven)
                                        : NewBuffer(of_one, &to_me[rank], 1, 0);
  const int is_rooted = which == 2 || which == 3 || which == 6 || which == 7;
  const int has_all = !is_rooted || rank == root;
  /* What MPI says that it ignores is invalid. */
  void* const base = in_place && has_all ? MPI_IN_PLACE : one.base;
  const MPI_Datatype type = in_place && has_all ? MPI_DATATYPE_NULL : one.type;
  const int n = one.counts[0];
  void* const all_base = has_all ? all.base : NULL;
  const MPI_Datatype all_type = has_all ? all.type : MPI_DATATYPE_NULL;
  const int* const counts = has_all ? all.counts : NULL;
  const int* const starts = has_all ? all.starts : NULL;
  switch (which) {
    case 0:
      MPI_Bcast(one.base, n, one.type, root, comm);
      break;
    case 1:
      MPI_Allgather(base, n, type, all_base, all.counts[0], all_type, comm);
      break;
    case 2:
      MPI_Gather(base, n, type, all_base, all.counts[0], all_type, root, comm);
      break;
    case 3:
      MPI_Scatter(all_base, all.counts[0], all_type, base, n, type, root, comm);
      break;
    case 4:
      MPI_Alltoall(base, n, type, all_base, all.counts[0], all_type, comm);
      break;
    case 5:
      MPI_Allgatherv(base, n, type, all_base, counts, starts, all_type, comm);
      break;
    case 6:
      MPI_Gatherv(base, n, type, all_base, counts, starts, all_type, root, comm);
      break;
    case 7:
      MPI_Scatterv(all_base, counts, starts, all_type, base, n, type, root, comm);
      break;
    default:
      MPI_Alltoallv(base, one.counts, one.starts, type, all_base, counts, starts, all_type, comm);
  }
  Note(kNames[which], one.memory, one.bytes);
  Note(kNames[which], all.memory, all.bytes);
  memset(one.memory, 0, one.bytes); /* A call that has returned must not read them later. */
  memset(all.memory, 0, all.bytes);
  free(one.memory);
  free(all.memory);
}

int main(int argc, char** argv) {
  int world_rank = 0;
  char name[32];
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &world_rank);
  shared = atoi(argv[1]);
  own = shared * 1000 + world_rank;
  snprintf(name, sizeof(name), "hashes.%d", world_rank);
  hashes = fopen(name, "w");
  MPI_Op_create(AddModulo, 1, &add_modulo);
  MakeShapes();

  MPI_Comm other = MPI_COMM_NULL;
  for (int call = 0; call < atoi(argv[2]); ++call) {
    if (call % 100 == 0) {
      FinishPending();
      if (other != MPI_COMM_NULL) MPI_Comm_free(&other);
      MPI_Comm_split(MPI_COMM_WORLD, 0, Draw(&own, 2), &other);
    }
    const MPI_Comm comm = Draw(&shared, 4) == 0 ? other : MPI_COMM_WORLD;
    int rank = 0, size = 0;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    const int choice = Draw(&shared, 20);
    if (choice == 0) {
      MPI_Barrier(comm);
    } else if (choice < 3) {
      StartAllReduces(comm);
    } else if (choice < 9) {
      Reduce(comm, rank, size);
    } else {
      Move(comm, rank, size);
    }
    Meddle();
  }
  FinishPending();
  fclose(hashes);
  return MPI_Finalize();
}
