// The library's own threads.
#pragma once

#include <pthread.h>

#include <csignal>
#include <thread>

#include "absl/cleanup/cleanup.h"

namespace fusecomm {

template <typename Body>
std::thread StartThread(const char* name, Body body) {
  // The thread inherits this mask, and so leaves the program's signals to the program's threads.
  sigset_t all;
  sigset_t previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  const absl::Cleanup restore = [&] { pthread_sigmask(SIG_SETMASK, &previous, nullptr); };
  std::thread thread(std::move(body));
  pthread_setname_np(thread.native_handle(), name);
  return thread;
}

}  // namespace fusecomm
