// The practical limit of loopback TCP: two ranks swap slices over one plain socket and add them,
// with no checks. Start it with `fusecomm run -n 2`.
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <stdexcept>

#include "benchmarks/harness.h"

namespace benchmarks {
namespace {

constexpr size_t kSliceBytes = size_t{120} << 10;

class BareSockets final : public Library {
 public:
  BareSockets() {
    auto& port = *reinterpret_cast<std::atomic<in_port_t>*>(MapShared("port", sizeof(in_port_t)));
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    auto* const generic = reinterpret_cast<sockaddr*>(&address);
    socklen_t length = sizeof(address);
    if (rank_ == 0) {
      Check(bind(socket_, generic, length) | listen(socket_, 1) |
            getsockname(socket_, generic, &length));
      port = address.sin_port;
      socket_ = accept(socket_, nullptr, nullptr);
    } else {
      while (address.sin_port == 0) address.sin_port = port;
      Check(connect(socket_, generic, length));
    }
    const int on = 1;
    Check(setsockopt(socket_, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)));
  }

  int rank() const override { return rank_; }
  int size() const override { return 2; }
  std::byte* BucketMemory(size_t /*bytes*/) override {
    throw std::invalid_argument("sockets have no bucket memory");
  }

  std::function<void()> Prepare(const Case& timed, std::byte* in, std::byte* /*out*/) override {
    return ForEachSize(timed, [this, in](size_t offset, size_t bytes) {
      for (size_t at = 0; at < bytes; at += kSliceBytes)
        SwapAndAdd(in + offset + at, std::min(kSliceBytes, bytes - at));
    });
  }

 private:
  static size_t Check(ssize_t result) {
    if (result < 0 && errno != EAGAIN) throw std::runtime_error("a socket call failed");
    return std::max<ssize_t>(result, 0);
  }

  void SwapAndAdd(std::byte* own, size_t bytes) {
    auto* const theirs = reinterpret_cast<std::byte*>(theirs_.data());
    for (size_t sent = 0, got = 0; sent < bytes || got < bytes;) {
      if (sent < bytes) sent += Check(send(socket_, own + sent, bytes - sent, MSG_DONTWAIT));
      if (got < bytes) got += Check(recv(socket_, theirs + got, bytes - got, MSG_DONTWAIT));
    }
    for (size_t i = 0; i < bytes / sizeof(float); ++i)
      reinterpret_cast<float*>(own)[i] += theirs_[i];
  }

  int rank_ = std::stoi(std::getenv("FUSECOMM_RANK"));
  int socket_ = socket(AF_INET, SOCK_STREAM, 0);
  std::vector<float> theirs_ = std::vector<float>(kSliceBytes / sizeof(float));
};

}  // namespace
}  // namespace benchmarks

int main(int argc, char** argv) {
  benchmarks::BareSockets library;
  return RunCases(library, argc, argv);
}
