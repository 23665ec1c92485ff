#include "comm/os/private_socket.h"

#include <fcntl.h>
#include <pthread.h>

#include <mutex>
#include <set>

namespace fusecomm {
namespace {

struct Guarded {
  std::mutex mutex;
  std::set<int> descriptors;
};

// Their numbers stay taken, so that nothing which still holds one can reach another file.
void Sever(std::set<int>& descriptors) {
  const Descriptor nothing(open("/dev/null", O_RDWR | O_CLOEXEC));
  for (const int fd : std::exchange(descriptors, {})) dup3(nothing.get(), fd, O_CLOEXEC);
}

Guarded& AllGuarded() {
  static Guarded& guarded = *new Guarded;
  [[maybe_unused]] static const int kHandlers =
      pthread_atfork([] { guarded.mutex.lock(); }, [] { guarded.mutex.unlock(); },
                     [] {
                       Sever(guarded.descriptors);
                       guarded.mutex.unlock();
                     });
  return guarded;
}

}  // namespace

PrivateSocket::PrivateSocket(Descriptor socket) : socket_(std::move(socket)) {
  const std::scoped_lock lock(AllGuarded().mutex);
  AllGuarded().descriptors.insert(fd());
}

PrivateSocket::~PrivateSocket() {
  if (!valid()) return;
  const std::scoped_lock lock(AllGuarded().mutex);
  AllGuarded().descriptors.erase(fd());
  socket_ = Descriptor();  // Under the lock, or a fork in between would keep it.
}

}  // namespace fusecomm
