// Counts past 2^31.
#include <cstring>

#include "comm/os/machine.h"
#include "tests/support/ranks.h"
#include "tools/measure/buffers.h"

namespace fusecomm::test {
namespace {

constexpr size_t kCount = (size_t{1} << 31) + 4099;

// Three stretches, so that an offset cut to 31 bits lands in the wrong one.
void Fill(std::byte* data, int value) {
  std::memset(data, value, 5000);
  std::memset(data + 5000, 2 * value, (size_t{1} << 31) - 5000);
  std::memset(data + (size_t{1} << 31), 3 * value, kCount - (size_t{1} << 31));
}

bool Holds(const std::byte* data, int value) {
  const auto all = [data](size_t begin, size_t end, int wanted) {
    return data[begin] == static_cast<std::byte>(wanted) &&
           std::memcmp(data + begin, data + begin + 1, end - begin - 1) == 0;
  };
  return all(0, 5000, value) && all(5000, size_t{1} << 31, 2 * value) &&
         all(size_t{1} << 31, kCount, 3 * value);
}

TEST_CASE("all-reduce, broadcast and send/recv of over 2^31 elements") {
  if (AvailableMemoryBytes() < 3 * kCount) SKIP("this needs 6 GiB of memory");
  const bool bucket = GENERATE(false, true);
  const World world = GENERATE(from_range(EveryBackend(2)));
  if (bucket && !world.variables.empty()) return;
  RunRanks(world, [bucket](Rank& self) {
    const std::shared_ptr<std::byte> memory =
        tools::AllocateBuffer(self.comm(), kCount, FUSECOMM_HOST, bucket);
    std::byte* const data = memory.get();
    Fill(data, self.rank + 1);
    EXPECT_OK(fusecomm_all_reduce(self.comm(), data, data, kCount, FUSECOMM_UINT8, FUSECOMM_SUM,
                                  nullptr, nullptr));
    EXPECT(Holds(data, 3));
    Fill(data, self.rank + 4);
    EXPECT_OK(
        fusecomm_broadcast(self.comm(), data, data, kCount, FUSECOMM_UINT8, 1, nullptr, nullptr));
    EXPECT(Holds(data, 5));
    Fill(data, self.rank + 6);
    EXPECT_OK(self.rank == 0
                  ? fusecomm_send(self.comm(), data, kCount, FUSECOMM_UINT8, 1, 0, nullptr, nullptr)
                  : fusecomm_recv(self.comm(), data, kCount, FUSECOMM_UINT8, 0, 0, nullptr, nullptr,
                                  nullptr));
    EXPECT(Holds(data, 6));
  });
}

}  // namespace
}  // namespace fusecomm::test
