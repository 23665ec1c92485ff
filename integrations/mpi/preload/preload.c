/* Stands in front of the MPI's functions, and passes each call on: to the MPI until MPI_Init has
 * returned, and from then on to libfusecomm_mpi.so.
 *
 * It knows no MPI's types. Every argument of these functions is an integer or a pointer, and takes
 * one register or one word of the stack. It has the PMPI_ names too, because Fortran's bindings
 * and profilers call those. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "integrations/mpi/intercepted.h"
#include "integrations/mpi/preload/loader.h"
#include "integrations/mpi/preload/narrow.h"

#define EXPORTED __attribute__((visibility("default")))

#define PARAMETERS_1 Word a
#define PARAMETERS_2 PARAMETERS_1, Word b
#define PARAMETERS_3 PARAMETERS_2, Word c
#define PARAMETERS_4 PARAMETERS_3, Word d
#define PARAMETERS_5 PARAMETERS_4, Word e
#define PARAMETERS_6 PARAMETERS_5, Word f
#define PARAMETERS_7 PARAMETERS_6, Word g
#define PARAMETERS_8 PARAMETERS_7, Word h
#define PARAMETERS_9 PARAMETERS_8, Word i
#define PARAMETERS_10 PARAMETERS_9, Word j
#define ARGUMENTS_1 a
#define ARGUMENTS_2 ARGUMENTS_1, b
#define ARGUMENTS_3 ARGUMENTS_2, c
#define ARGUMENTS_4 ARGUMENTS_3, d
#define ARGUMENTS_5 ARGUMENTS_4, e
#define ARGUMENTS_6 ARGUMENTS_5, f
#define ARGUMENTS_7 ARGUMENTS_6, g
#define ARGUMENTS_8 ARGUMENTS_7, h
#define ARGUMENTS_9 ARGUMENTS_8, i
#define ARGUMENTS_10 ARGUMENTS_9, j

typedef struct {
  void* ours;
  Symbol plain;
  Symbol profiling;
} Function;

/* Calls from the MPI itself, such as those of MPI-IO, are its own business; and so are ours. */
static Code code_of_mpi;
static Code code_of_ours;

static inline int IsForUs(const Function* function, const void* caller) {
  return function->ours != NULL && !Contains(code_of_mpi, caller) &&
         !Contains(code_of_ours, caller);
}

#define CALL(target, count) ((int (*)(PARAMETERS_##count))(target))(ARGUMENTS_##count)
#define DECLARE(name) static Function name = {NULL, {"MPI_" #name, NULL}, {"PMPI_" #name, NULL}};

/* The rare case has a function of its own, so that the common one saves no registers. */
#define DEFINE_SYMBOL(symbol, function, count, otherwise)                                       \
  static __attribute__((noinline)) int Bypass##symbol(PARAMETERS_##count) { return otherwise; } \
  EXPORTED int symbol(PARAMETERS_##count) {                                                     \
    if (!IsForUs(&(function), __builtin_return_address(0)))                                     \
      return Bypass##symbol(ARGUMENTS_##count);                                                 \
    return CALL((function).ours, count);                                                        \
  }
#define DEFINE(name, count)                                                \
  DECLARE(name)                                                            \
  DEFINE_SYMBOL(MPI_##name, name, count, CALL(Next(&(name).plain), count)) \
  DEFINE_SYMBOL(PMPI_##name, name, count, CALL(Next(&(name).profiling), count))
#define DEFINE_BOTH(name, count, kinds)                                                        \
  DEFINE(name, count)                                                                          \
  DECLARE(name##_c)                                                                            \
  DEFINE_SYMBOL(                                                                               \
      MPI_##name##_c, name##_c, count,                                                         \
      Next(&name##_c.plain) != (void*)Missing                                                  \
          ? CALL(name##_c.plain.next, count)                                                   \
          : CallNarrowed((void*)MPI_##name, kinds, (Word[kMostArguments]){ARGUMENTS_##count})) \
  DEFINE_SYMBOL(PMPI_##name##_c, name##_c, count, CALL(Next(&name##_c.profiling), count))
FUSECOMM_MPI_WITH_COUNTS(DEFINE_BOTH)
FUSECOMM_MPI_WITHOUT_COUNTS(DEFINE)
FUSECOMM_MPI_CONSTRUCTORS(DEFINE)

static void Redirect(const char* name, void* ours) {
#define LIST(name, count) &(name),
#define LIST_BOTH(name, count, kinds) &(name), &name##_c,
  Function* const functions[] = {FUSECOMM_MPI_WITH_COUNTS(LIST_BOTH) FUSECOMM_MPI_WITHOUT_COUNTS(
      LIST) FUSECOMM_MPI_CONSTRUCTORS(LIST) NULL};
  for (Function* const* function = functions; *function != NULL; ++function) {
    if (strcmp((*function)->plain.name + strlen("MPI_"), name) == 0) (*function)->ours = ours;
  }
}

static int Start(int status_of_init) {
  static int has_started = 0;
  if (status_of_init != 0 || has_started) return status_of_init;
  has_started = 1;
  /* A sequential program's stand-in for MPI has no profiling interface. */
  void* const in_mpi = FindNext("PMPI_Comm_dup");
  Dl_info mpi;
  if (in_mpi == NULL || dladdr(in_mpi, &mpi) == 0) return 0;

  void* const ours = dlopen("$ORIGIN/libfusecomm_mpi.so", RTLD_NOW | RTLD_LOCAL);
  if (ours == NULL) {
    /* The other ranks would wait for this one. */
    fprintf(stderr, "fusecomm: %s\n", dlerror());
    exit(EXIT_FAILURE);
  }
  void* const start = dlsym(ours, "fusecomm_mpi_start");
  code_of_mpi = CodeAround(in_mpi);
  code_of_ours = CodeAround(start);
  ((fusecomm_mpi_start_function)start)(dlopen(mpi.dli_fname, RTLD_LAZY | RTLD_NOLOAD), Redirect);
  return 0;
}

/* The MPI's own MPI_Init may call one of the others. */
static int initialising = 0;

#define DEFINE_INIT(name, count)                         \
  EXPORTED int name(PARAMETERS_##count) {                \
    static Symbol symbol = {#name, NULL};                \
    ++initialising;                                      \
    const int status = CALL(Next(&symbol), count);       \
    return --initialising == 0 ? Start(status) : status; \
  }
DEFINE_INIT(MPI_Init, 2)
DEFINE_INIT(PMPI_Init, 2)
DEFINE_INIT(MPI_Init_thread, 4)
DEFINE_INIT(PMPI_Init_thread, 4)
