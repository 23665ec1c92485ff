#define _GNU_SOURCE
#include "integrations/mpi/preload/loader.h"

#include <dlfcn.h>
#include <link.h>
#include <stdio.h>

/* A library that was opened with RTLD_LOCAL, as Python does, is hidden from RTLD_NEXT. */
void* FindNext(const char* name) {
  void* found = dlsym(RTLD_NEXT, name);
  Dl_info unused;
  struct link_map* object = NULL;
  dladdr1((void*)FindNext, &unused, (void**)&object, RTLD_DL_LINKMAP);
  for (object = object->l_next; found == NULL && object != NULL; object = object->l_next) {
    void* const library = dlopen(object->l_name, RTLD_LAZY | RTLD_NOLOAD);
    if (library == NULL) continue;
    found = dlsym(library, name);
    dlclose(library);
  }
  return found;
}

void* Next(Symbol* symbol) {
  void* next = __atomic_load_n(&symbol->next, __ATOMIC_RELAXED);
  if (next != NULL) return next;
  next = FindNext(symbol->name);
  if (next == NULL) next = (void*)Missing;
  __atomic_store_n(&symbol->next, next, __ATOMIC_RELAXED);
  return next;
}

int Missing(void) {
  enum { kOtherOrInternalError = 16 };
  fputs("fusecomm: the program calls a function that its MPI does not have\n", stderr);
  return kOtherOrInternalError;
}

static int FindSegment(struct dl_phdr_info* object, size_t size, void* result) {
  Code* const code = result;
  (void)size;
  for (int i = 0; i < object->dlpi_phnum; ++i) {
    const ElfW(Phdr)* const header = &object->dlpi_phdr[i];
    const Code segment = {object->dlpi_addr + header->p_vaddr, header->p_memsz};
    if (header->p_type == PT_LOAD && code->start - segment.start < segment.bytes) {
      *code = segment;
      return 1;
    }
  }
  return 0;
}

Code CodeAround(const void* function) {
  Code code = {(Word)function, 0};
  dl_iterate_phdr(FindSegment, &code);
  return code;
}
