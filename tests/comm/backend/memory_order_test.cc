// The shared-memory protocol with ranks as threads, each with an engine of its own. TSan then
// reports any access that the flags do not order, whatever this processor would forgive.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <map>
#include <thread>

#include "capi/boundary.h"
#include "comm/backend/shm/shared_file.h"
#include "comm/bootstrap/store.h"
#include "tests/support/ranks.h"
#include "tests/support/trial.h"

// TSan knows memory by its address, so these replace the library's and give all ranks the same one.
// OpenSSL is prebuilt, so ThreadSanitizer cannot see the atomics of its lock-free hash table.
extern "C" const char* __tsan_default_suppressions() { return "race:ossl_ht_get"; }

namespace fusecomm::shm {

Mapping::~Mapping() { data_ = nullptr; }

absl::Status CheckAvailableMemory(size_t /*bytes*/) { return absl::OkStatus(); }

absl::StatusOr<SharedFile> SharedFile::Create() {
  return SharedFile(Descriptor(memfd_create("fusecomm", 0)));
}

absl::StatusOr<Mapping> SharedFile::Map(size_t offset, size_t bytes) const {
  constexpr size_t kWholeFileBytes = 1024 * kMiB;
  static std::mutex mutex;
  static std::map<ino_t, void*> files;
  struct stat file{};
  fstat(fd(), &file);
  const std::scoped_lock lock(mutex);
  void*& start = files[file.st_ino];
  if (start == nullptr)
    start = mmap(nullptr, kWholeFileBytes, PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return Mapping(static_cast<std::byte*>(start) + offset, bytes);
}

absl::Status SharedFile::Reserve(size_t /*offset*/, size_t /*bytes*/, std::byte* /*data*/) const {
  return absl::OkStatus();
}

void SharedFile::Release(size_t /*offset*/, size_t /*bytes*/) const {}

}  // namespace fusecomm::shm

namespace fusecomm::test {
namespace {

class SharedMap final : public Store {
 public:
  absl::Status Set(const std::string& key, std::string_view value) override {
    const std::scoped_lock lock(mutex_);
    values_[key] = value;
    return absl::OkStatus();
  }
  absl::StatusOr<std::optional<std::string>> Get(const std::string& key) override {
    const std::scoped_lock lock(mutex_);
    return values_[key];
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::optional<std::string>> values_;
};

TEST_CASE("ranks that are threads do not race in shared memory") {
  const int size = GENERATE(2, 3);
  SharedMap store;
  std::vector<std::string> failures(size);
  std::vector<std::jthread> ranks;
  for (int rank = 0; rank < size; ++rank) {
    ranks.emplace_back([&, rank] {
      try {
        fusecomm_comm comm{
            Communicator::Create(Runtime::Create().value(),
                                 *MakeStoreBootstrap(store, {.rank = rank, .size = size}), {})
                .value()};
        const Subject subject(&comm);
        std::mt19937_64 random(size);
        for (int i = 0; i < 300; ++i)
          Trial::Run(subject, TrialSpec::Random(random, size, 100 * kKiB));
        for (const std::string& collective : AllCollectives()) {
          Trial::Run(subject, {.collective = collective, .dtype = DType::kInt64, .count = 300'000});
        }
      } catch (const std::exception& failure) {
        failures[rank] = failure.what();
      }
    });
  }
  ranks.clear();
  CHECK(failures == std::vector<std::string>(size));
}

}  // namespace
}  // namespace fusecomm::test
