/* Preloaded, it keeps a process's affinity in the variable CPUS, so that any CPUs will do. */
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

int sched_getaffinity(pid_t process, size_t bytes, cpu_set_t* set) {
  (void)process;
  CPU_ZERO_S(bytes, set);
  for (char* list = getenv("CPUS"); list != NULL && *list != 0;) {
    const long cpu = strtol(list, &list, 10);
    CPU_SET_S(cpu, bytes, set);
  }
  return 0;
}

int sched_setaffinity(pid_t process, size_t bytes, const cpu_set_t* set) {
  (void)process;
  char list[8 * CPU_SETSIZE] = "";
  size_t length = 0;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET_S(cpu, bytes, set))
      length += snprintf(list + length, sizeof(list) - length, " %d", cpu);
  }
  return setenv("CPUS", list, 1);
}
