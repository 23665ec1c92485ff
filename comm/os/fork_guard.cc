#include "comm/os/fork_guard.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <set>

#include "comm/os/descriptor.h"

namespace fusecomm {
namespace {

// Negative if `fd` is no socket.
int Listens(int fd) {
  int listens = 0;
  socklen_t length = sizeof(listens);
  return getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &length) == 0 ? listens : -1;
}

// The number stays taken, so that nothing which still holds it can reach another file.
void Sever(int fd, const Descriptor& nothing) {
  if (Listens(fd) >= 0) {
    dup3(nothing.get(), fd, O_CLOEXEC);
    return;
  }
  std::ifstream info("/proc/self/fdinfo/" + std::to_string(fd));
  for (std::string word; info >> word;) {
    if (int watched = -1; word == "tfd:" && info >> watched) Sever(watched, nothing);
  }
}

struct Guarded {
  std::mutex mutex;
  std::set<int> descriptors;
};

Guarded& AllGuarded() {
  static Guarded& guarded = *new Guarded;
  [[maybe_unused]] static const int kHandlers =
      pthread_atfork([] { guarded.mutex.lock(); }, [] { guarded.mutex.unlock(); },
                     [] {
                       const Descriptor nothing(open("/dev/null", O_RDWR | O_CLOEXEC));
                       for (const int fd : std::exchange(guarded.descriptors, {}))
                         Sever(fd, nothing);
                       guarded.mutex.unlock();
                     });
  return guarded;
}

}  // namespace

std::vector<int> ListeningSockets() {
  std::vector<int> listening;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    if (const int fd = std::stoi(entry.path().filename()); Listens(fd) > 0) listening.push_back(fd);
  }
  std::ranges::sort(listening);
  return listening;
}

ForkGuard::ForkGuard(std::vector<int> descriptors) : descriptors_(std::move(descriptors)) {
  const std::scoped_lock lock(AllGuarded().mutex);
  AllGuarded().descriptors.insert(descriptors_.begin(), descriptors_.end());
}

ForkGuard::~ForkGuard() {
  const std::scoped_lock lock(AllGuarded().mutex);
  for (const int fd : descriptors_) AllGuarded().descriptors.erase(fd);
}

}  // namespace fusecomm
