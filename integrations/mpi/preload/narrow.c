#include "integrations/mpi/preload/narrow.h"

#include <stdlib.h>
#include <string.h>

static int Ask(Symbol* question, Word comm) {
  int answer = 0;
  ((int (*)(Word, int*))Next(question))(comm, &answer);
  return answer;
}

static int LengthOf(char kind, Word comm) {
  static Symbol is_inter = {"PMPI_Comm_test_inter", NULL};
  static Symbol remote_size = {"PMPI_Comm_remote_size", NULL};
  static Symbol size = {"PMPI_Comm_size", NULL};
  return Ask(kind == 'a' && Ask(&is_inter, comm) ? &remote_size : &size, comm);
}

int CallNarrowed(void* function, const char* kinds, Word arguments[kMostArguments]) {
  enum { kCountError = 2 }; /* MPI_ERR_COUNT, in every ABI. */
  const Word comm = arguments[strchr(kinds, 'm') - kinds];
  int* copies[kMostArguments] = {NULL};
  int fits = 1;
  for (int i = 0; kinds[i] != '\0'; ++i) {
    if (kinds[i] == 'c') fits &= (int64_t)arguments[i] == (int)arguments[i];
    if ((kinds[i] != 'a' && kinds[i] != 'l') || arguments[i] == 0) continue;
    const int64_t* const large = (const int64_t*)arguments[i]; /* NOLINT(*-no-int-to-ptr) */
    const int length = LengthOf(kinds[i], comm);
    copies[i] = malloc(length * sizeof(int));
    fits &= copies[i] != NULL;
    for (int rank = 0; fits && rank < length; ++rank) {
      copies[i][rank] = (int)large[rank];
      fits = copies[i][rank] == large[rank];
    }
    arguments[i] = (Word)copies[i];
  }

  static Symbol raise = {"PMPI_Comm_call_errhandler", NULL};
  const Word* const a = arguments;
  int code = kCountError;
  if (fits) {
    code = ((int (*)(Word, Word, Word, Word, Word, Word, Word, Word, Word))function)(
        a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8]);
  } else {
    ((int (*)(Word, int))Next(&raise))(comm, code);
  }
  for (int i = 0; i < kMostArguments; ++i) free(copies[i]);
  return code;
}
