/* What Debian's build of Catch2 takes from a glibc later than 2.28. */
#include <stdlib.h>

char __libc_single_threaded;

unsigned long long __isoc23_strtoull(const char* text, char** end, int base) {
  return strtoull(text, end, base);
}

/* In place of sysconf, which it asks only for _SC_SIGSTKSZ. */
long size_of_signal_stack(int name) { return 1 << 16; }
