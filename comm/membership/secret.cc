#include "comm/membership/secret.h"

#include <fcntl.h>
#include <pwd.h>
#include <sys/stat.h>

#include <array>
#include <filesystem>
#include <thread>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "comm/os/descriptor.h"
#include "comm/os/machine.h"
#include "comm/os/mutex.h"

namespace fusecomm {
namespace {

std::string HomeFolder() {
  if (std::optional<std::string> home = EnvironmentVariable("HOME")) return *std::move(home);
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 16384> buffer;
  getpwuid_r(geteuid(), &entry, buffer.data(), buffer.size(), &found);
  return found != nullptr ? found->pw_dir : "/nonexistent";
}

// Ranks of many hosts may do this at once. A link is atomic on NFS too, and only the first counts.
absl::Status MakeKeyFile(const std::filesystem::path& path) {
  if (mkdir(path.parent_path().c_str(), S_IRWXU) != 0 && errno != EEXIST)
    return ErrnoError("make " + path.parent_path().string());
  std::string draft = path.string() + ".XXXXXX";
  const Descriptor file(mkostemp(draft.data(), O_CLOEXEC));
  if (!file.valid()) return ErrnoError("make " + path.string());
  const absl::Cleanup remove = [&] { unlink(draft.c_str()); };
  const std::string line = Key::Random().Hex() + "\n";
  if (write(file.get(), line.data(), line.size()) != std::ssize(line) || fsync(file.get()) != 0 ||
      (link(draft.c_str(), path.c_str()) != 0 && errno != EEXIST))
    return ErrnoError("write " + path.string());
  return absl::OkStatus();
}

absl::StatusOr<std::string> ReadKeyFile(const Descriptor& file, const std::string& path) {
  struct stat about{};
  fstat(file.get(), &about);
  if (about.st_uid != geteuid()) return SystemFailure(path, " belongs to another user");
  if ((about.st_mode & (S_IRWXG | S_IRWXO)) != 0)
    return Invalid(path, " must be closed to other users: run chmod 600 ", path);
  std::string text(256, '\0');
  text.resize(std::max<ssize_t>(read(file.get(), text.data(), text.size()), 0));
  const std::optional<Key> key =
      Key::FromHex(absl::StripAsciiWhitespace(absl::StripPrefix(text, "\xEF\xBB\xBF")));
  if (key) return key->Hex();
  return Invalid(path, " must hold 64 hexadecimal digits as plain text, and nothing else. Copy it ",
                 "from another host again, or delete it to have a new key made");
}

struct Stretched {
  std::string secret;
  std::string salt;
  Key key;
};
struct Cache {
  Mutex mutex;
  std::vector<Stretched> entries ABSL_GUARDED_BY(mutex);
};
Cache& CacheOfThisProcess() {
  static Cache& cache = *new Cache;
  return cache;
}

}  // namespace

bool IsBlank(std::string_view secret) { return absl::StripAsciiWhitespace(secret).empty(); }

std::string KeyFilePath() { return std::filesystem::path(HomeFolder()) / ".fusecomm/key"; }

absl::StatusOr<std::string> SecretOfUser() {
  // NFS may go on saying for a minute that another host's new file does not exist.
  constexpr int kMostLooks = 650;
  const std::string path = KeyFilePath();
  for (int looks = 0;; ++looks) {
    const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    if (file.valid()) return ReadKeyFile(file, path);
    const int error = errno;
    std::error_code ignored;
    if (error != ENOENT || looks == kMostLooks || std::filesystem::is_symlink(path, ignored))
      return ErrnoError("read " + path, error);
    if (looks > 0) std::this_thread::sleep_for(std::chrono::milliseconds(100));
    FUSECOMM_RETURN_IF_ERROR(MakeKeyFile(path));
  }
}

std::string SaltFor(std::string_view secret) {
  Cache& cache = CacheOfThisProcess();
  const MutexLock lock(cache.mutex);
  const auto found =
      std::ranges::find(cache.entries, absl::StripAsciiWhitespace(secret), &Stretched::secret);
  return found != cache.entries.end() ? found->salt : RandomBytes(kSaltBytes);
}

absl::StatusOr<Key> KeyOfSecret(std::string_view secret, std::string_view salt) {
  constexpr size_t kMostEntries = 16;
  secret = absl::StripAsciiWhitespace(secret);  // A secret from a file may end in a line break.
  if (secret.empty()) return Key();
  if (const std::optional<Key> generated = Key::FromHex(secret)) return *generated;
  Cache& cache = CacheOfThisProcess();
  {
    const MutexLock lock(cache.mutex);
    for (const Stretched& entry : cache.entries) {
      if (entry.secret == secret && entry.salt == salt) return entry.key;
    }
  }
  FUSECOMM_ASSIGN_OR_RETURN(const Key key, Key::FromPassword(secret, salt));
  const MutexLock lock(cache.mutex);
  if (cache.entries.size() == kMostEntries) cache.entries.pop_back();
  cache.entries.push_back({std::string(secret), std::string(salt), key});
  return key;
}

}  // namespace fusecomm
