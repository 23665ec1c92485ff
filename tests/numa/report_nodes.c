/* A rank that asks the kernel on which NUMA nodes its cores and its shared memory are. */
#define _GNU_SOURCE
#include <fusecomm.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { kBytes = 6 << 20, kPage = 4096, kOfAddress = 3 /* MPOL_F_NODE | MPOL_F_ADDR */ };

/* One bit for each node that has a page of `data`. */
static int NodesOf(const char* data, size_t bytes) {
  int nodes = 0;
  for (size_t at = 0; at < bytes; at += kPage) {
    int node = -1;
    if (syscall(SYS_get_mempolicy, &node, NULL, 0, data + at, kOfAddress) != 0) exit(2);
    nodes |= 1 << node;
  }
  return nodes;
}

/* The ranks' stages are the largest mapping of a new communicator: a block for each, in order. */
static int NodesOfOwnStages(int rank, int size) {
  FILE* maps = fopen("/proc/self/maps", "r");
  char line[512];
  char* first = NULL;
  size_t most = 0;
  while (fgets(line, sizeof(line), maps) != NULL) {
    char* begin = NULL;
    char* end = NULL;
    if (strstr(line, "memfd:fusecomm") == NULL ||
        sscanf(line, "%p-%p", (void**)&begin, (void**)&end) != 2 || (size_t)(end - begin) <= most)
      continue;
    first = begin;
    most = end - begin;
  }
  fclose(maps);
  return NodesOf(first + rank * (most / size), most / size);
}

int main(void) {
  fusecomm_comm* comm = NULL;
  void* bucket = NULL;
  void* local = NULL;
  if (fusecomm_comm_create(NULL, &comm)) return puts(fusecomm_last_error());
  const int rank = fusecomm_comm_rank(comm);
  const int stages = NodesOfOwnStages(rank, fusecomm_comm_size(comm));
  if (fusecomm_alloc(comm, kBytes, NULL, &bucket) || fusecomm_alloc_local(comm, kBytes, &local) ||
      fusecomm_all_reduce(comm, bucket, bucket, kBytes, FUSECOMM_UINT8, FUSECOMM_SUM, NULL, NULL))
    return puts(fusecomm_last_error());

  cpu_set_t cores;
  sched_getaffinity(0, sizeof(cores), &cores);
  printf("{\"rank\": %d, \"stages\": %d, \"bucket\": %d, \"local\": %d, \"cores\": [", rank, stages,
         NodesOf(bucket, kBytes), NodesOf(local, kBytes));
  for (int core = 0, shown = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &cores)) printf(shown++ ? ", %d" : "%d", core);
  }
  puts("]}");
  return fusecomm_comm_destroy(comm);
}
