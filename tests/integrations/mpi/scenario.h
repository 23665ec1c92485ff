/* For programs that run the scenario which their argument names. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define CHECK(condition) \
  ((condition) ? 0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), MPI_Abort(WORLD, 3)))
#define SCENARIO(function) {#function, function}

typedef struct {
  const char* name;
  void (*run)(void);
} Scenario;

static int rank, size;

static void RunScenario(const Scenario* scenarios, const char* name) {
  MPI_Comm_rank(WORLD, &rank);
  MPI_Comm_size(WORLD, &size);
  while (strcmp(scenarios->name, name) != 0) ++scenarios;
  scenarios->run();
}
