/* Questions to the dynamic loader. */
#ifndef FUSECOMM_INTEGRATIONS_MPI_PRELOAD_LOADER_H_
#define FUSECOMM_INTEGRATIONS_MPI_PRELOAD_LOADER_H_

#include <stdint.h>

typedef uintptr_t Word;

/* The definition of `name` that this library hides, or NULL. */
void* FindNext(const char* name);

typedef struct {
  const char* name;
  void* next;
} Symbol;

/* FindNext() with a cache, and with Missing() in place of NULL. */
void* Next(Symbol* symbol);

/* Returns an MPI error code. */
int Missing(void);

/* A loaded segment. */
typedef struct {
  Word start;
  Word bytes;
} Code;

Code CodeAround(const void* function);

static inline int Contains(Code code, const void* address) {
  return (Word)address - code.start < code.bytes;
}

#endif
