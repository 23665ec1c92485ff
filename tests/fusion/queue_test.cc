#include "tests/support/gpus.h"
#include "tests/support/values.h"

namespace fusecomm::test {
namespace {

cpp::Handle<fusecomm_queue> QueueOf(Rank& self, size_t bucket_bytes) {
  const fusecomm_queue_options options{
      .struct_size = sizeof(options), .bucket_bytes = bucket_bytes, .memory = self.world.memory};
  return cpp::Create(fusecomm_queue_create, self.comm(), &options);
}

cpp::Request Submit(fusecomm_queue* queue, std::byte* floats, size_t first, size_t count,
                    fusecomm_op op = FUSECOMM_SUM) {
  std::byte* const data = floats + first * sizeof(float);
  return cpp::Create(fusecomm_queue_all_reduce, queue, data, data, count, FUSECOMM_FLOAT32, op,
                     nullptr);
}

TEST_CASE("consecutive compatible all-reduces are fused up to the bound", "[short]") {
  RunRanks(GENERATE(from_range(EveryPlace(3))), [](Rank& self) {
    const auto data = BufferOf(self, Floats(2000, static_cast<float>(self.rank)));
    const auto queue = QueueOf(self, 1024);
    const uint64_t before = cpp::Get(fusecomm_comm_get_counters, self.comm()).collectives;
    std::vector<cpp::Request> requests;
    for (size_t first = 0; first < 1000; first += 50)
      requests.push_back(Submit(queue.get(), data.get(), first, 50));
    requests.push_back(Submit(queue.get(), data.get(), 1000, 990));
    requests.push_back(Submit(queue.get(), data.get(), 1990, 5));
    requests.push_back(Submit(queue.get(), data.get(), 1995, 5, FUSECOMM_MAX));
    while (!cpp::Test(requests.back())) {
    }
    for (cpp::Request& request : requests) cpp::Wait(std::move(request));
    Floats expected(1995, 3);
    expected.resize(2000, 2);
    EXPECT(Fetch(self, data.get(), 2000) == expected);
    EXPECT(cpp::Get(fusecomm_comm_get_counters, self.comm()).collectives == before + 4 + 3);
  });
}

TEST_CASE("ranks that wait at different moments get an error, even for equal totals") {
  RunRanks(GENERATE(from_range(EveryPlace(2))), [](Rank& self) {
    const auto data = BufferOf(self, Floats(8));
    const auto queue = QueueOf(self, 1024);
    const cpp::Request first = Submit(queue.get(), data.get(), 0, 4);
    cpp::Request second = self.rank == 0 ? nullptr : Submit(queue.get(), data.get(), 4, 0);
    EXPECT_ERROR(fusecomm_wait_for(first.get(), 50), FUSECOMM_MISMATCH, "1 queued all-reduces",
                 "2 queued all-reduces");
  });
}

TEST_CASE("destroying the queue flushes it") {
  RunRanks("aa", [](Rank& self) {
    const auto data = BufferOf(self, Floats(4, 1));
    fusecomm_request_release(Submit(QueueOf(self, 0).get(), data.get(), 0, 4).release());
    EXPECT(Fetch(self, data.get(), 4) == Floats(4, 2));
  });
}

}  // namespace
}  // namespace fusecomm::test
