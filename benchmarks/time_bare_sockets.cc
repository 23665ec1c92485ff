// The practical limit of loopback TCP: two ranks swap slices over one plain socket and add them,
// with no checks. Start it with `fusecomm run -n 2`. BARE_CIPHER=aes seals each slice with our
// transport's cipher in one call, and BARE_CIPHER=tls sends it through OpenSSL's TLS with that
// cipher.
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/evp.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <stdexcept>

#include "benchmarks/harness.h"

namespace benchmarks {
namespace {

constexpr size_t kSliceBytes = size_t{120} << 10;

constexpr int kTagBytes = 16;

// One direction of AES-128-GCM. Its key protects nothing.
class Cipher {
 public:
  explicit Cipher(bool seals) {
    const std::array<unsigned char, 16> key{};
    EVP_CipherInit_ex2(context_, EVP_aes_128_gcm(), key.data(), nullptr, seals ? 1 : 0, nullptr);
  }

  void Seal(const std::byte* in, size_t bytes, std::byte* out) {
    Run(in, bytes, out);
    Finish();
    EVP_CIPHER_CTX_ctrl(context_, EVP_CTRL_AEAD_GET_TAG, kTagBytes, out + bytes);
  }
  void Open(std::byte* data, size_t bytes) {
    Run(data, bytes, data);
    EVP_CIPHER_CTX_ctrl(context_, EVP_CTRL_AEAD_SET_TAG, kTagBytes, data + bytes);
    Finish();
  }

 private:
  void Run(const std::byte* in, size_t bytes, std::byte* out) {
    ++nonce_[0];
    EVP_CipherInit_ex2(context_, nullptr, nullptr, reinterpret_cast<unsigned char*>(nonce_.data()),
                       -1, nullptr);
    EVP_CipherUpdate(context_, reinterpret_cast<unsigned char*>(out), &written_,
                     reinterpret_cast<const unsigned char*>(in), static_cast<int>(bytes));
  }
  void Finish() {
    if (EVP_CipherFinal_ex(context_, nullptr, &written_) != 1)
      throw std::runtime_error("the cipher failed");
  }

  EVP_CIPHER_CTX* context_ = EVP_CIPHER_CTX_new();
  std::array<uint64_t, 2> nonce_{};
  int written_ = 0;
};

SSL* StartTls(int socket, bool is_server) {
  constexpr unsigned kKeyBytes = 32;
  SSL_CTX* const context = SSL_CTX_new(TLS_method());
  SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256");
  SSL_CTX_set_psk_client_callback(
      context, [](SSL*, const char*, char* name, unsigned, unsigned char* key, unsigned) {
        std::copy_n("x", 2, name);
        return std::fill_n(key, kKeyBytes, 0), kKeyBytes;
      });
  SSL_CTX_set_psk_server_callback(context, [](SSL*, const char*, unsigned char* key, unsigned) {
    return std::fill_n(key, kKeyBytes, 0), kKeyBytes;
  });
  SSL* const session = SSL_new(context);
  SSL_set_fd(session, socket);
  SSL_set_read_ahead(session, 1);
  SSL_set_mode(session, SSL_MODE_ENABLE_PARTIAL_WRITE);
  if ((is_server ? SSL_accept : SSL_connect)(session) != 1) throw std::runtime_error("TLS failed");
  fcntl(socket, F_SETFL, O_NONBLOCK);
  return session;
}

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
    if (cipher_ == "tls") tls_ = StartTls(socket_, rank_ == 0);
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

  size_t Send(const std::byte* data, size_t bytes) const {
    return Check(tls_ != nullptr ? SSL_write(tls_, data, static_cast<int>(bytes))
                                 : send(socket_, data, bytes, MSG_DONTWAIT));
  }
  size_t Receive(std::byte* data, size_t bytes) const {
    return Check(tls_ != nullptr ? SSL_read(tls_, data, static_cast<int>(bytes))
                                 : recv(socket_, data, bytes, MSG_DONTWAIT));
  }

  void SwapAndAdd(std::byte* own, size_t bytes) {
    auto* const theirs = reinterpret_cast<std::byte*>(theirs_.data());
    if (encrypts_) sealer_.Seal(own, bytes, sealed_.data());
    const std::byte* const out = encrypts_ ? sealed_.data() : own;
    const size_t total = bytes + (encrypts_ ? kTagBytes : 0);
    for (size_t sent = 0, got = 0; sent < total || got < total;) {
      if (sent < total) sent += Send(out + sent, total - sent);
      if (got < total) got += Receive(theirs + got, total - got);
    }
    if (encrypts_) opener_.Open(theirs, bytes);
    for (size_t i = 0; i < bytes / sizeof(float); ++i)
      reinterpret_cast<float*>(own)[i] += theirs_[i];
  }

  int rank_ = std::stoi(std::getenv("FUSECOMM_RANK"));
  int socket_ = socket(AF_INET, SOCK_STREAM, 0);
  std::vector<float> theirs_ = std::vector<float>((kSliceBytes + kTagBytes) / sizeof(float));
  std::string cipher_ = std::getenv("BARE_CIPHER") != nullptr ? std::getenv("BARE_CIPHER") : "";
  bool encrypts_ = cipher_ == "aes";
  SSL* tls_ = nullptr;
  std::vector<std::byte> sealed_ = std::vector<std::byte>(kSliceBytes + kTagBytes);
  Cipher sealer_{true};
  Cipher opener_{false};
};

}  // namespace
}  // namespace benchmarks

int main(int argc, char** argv) {
  benchmarks::BareSockets library;
  return RunCases(library, argc, argv);
}
