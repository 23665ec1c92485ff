// What a C++ program that embeds the library expects of it.
#include <span>
#include <thread>

#include "capi/boundary.h"
#include "tests/support/ranks.h"

namespace fusecomm::test {
namespace {

TEST_CASE("typed calls take their type and count from the containers") {
  RunRanks(World("aa"), [](Rank& self) {
    using Longs = std::vector<int64_t>;
    fusecomm_comm* const comm = self.comm();
    const Longs own = {self.rank + 1, 10};
    Longs two(2);
    Longs four(4);
    cpp::Wait(cpp::AllReduce(comm, own, two, FUSECOMM_SUM));
    EXPECT(two == Longs{3, 20});
    cpp::Wait(cpp::AllGather(comm, own, four));
    EXPECT(four == Longs{1, 10, 2, 10});
    cpp::Wait(cpp::ReduceScatter(comm, own, std::span(four).first(1), FUSECOMM_MAX));
    EXPECT(four[0] == (self.rank == 0 ? 2 : 10));
    cpp::Wait(cpp::AllToAll(comm, own, two));
    EXPECT(two == (self.rank == 0 ? Longs{1, 2} : Longs{10, 10}));
    cpp::Wait(cpp::Reduce(comm, own, std::span(two).first(2 * self.rank), FUSECOMM_PROD, 1));
    cpp::Wait(cpp::Broadcast(comm, two, 1));
    EXPECT(two == Longs{2, 100});
    cpp::Wait(cpp::Gather(comm, own, std::span(four).first(4 * self.rank), 1));
    cpp::Wait(cpp::Scatter(comm, std::span(four).first(4 * self.rank), two, 1));
    EXPECT(two == own);

    std::array<std::complex<float>, 1> got{};
    const std::array sent = {std::complex<float>(1, static_cast<float>(self.rank))};
    cpp::Request recv = cpp::Recv(comm, got, 1 - self.rank, 7);
    cpp::Wait(cpp::Send(comm, sent, 1 - self.rank, 7));
    cpp::Wait(std::move(recv));
    EXPECT(got[0].imag() == static_cast<float>(1 - self.rank));

    fusecomm_status refusal = FUSECOMM_OK;
    try {
      cpp::AllGather(comm, own, two);
    } catch (const cpp::Error& error) {
      refusal = error.status();
    }
    EXPECT(refusal == FUSECOMM_INVALID_ARGUMENT);
  });
}

TEST_CASE("an exception reaches its handler although a request can never complete") {
  RunRanks(World("aa"), [](Rank& self) {
    std::array<float, 1> reply{};
    int context = 0;
    fusecomm_set_interrupt_check([](void* /*context*/) { return 0; }, &context);
    try {
      const cpp::Request request = cpp::Recv(self.comm(), reply, 1 - self.rank, 0);
      throw std::range_error("before the send");
    } catch (const std::range_error&) {
      EXPECT_ERROR(fusecomm_comm_check(self.comm()), FUSECOMM_ABORTED, "interrupted");
    }
    void* kept = nullptr;
    fusecomm_get_interrupt_check(nullptr, &kept);
    EXPECT(kept == &context);
    fusecomm_set_interrupt_check(nullptr, nullptr);
  });
}

TEST_CASE("ranks that are threads of one process each have an engine") {
  RunRanks(World("a"), [](Rank& /*self*/) {
    std::array<cpp::Comm, 3> comms;
    std::vector<std::jthread> threads;
    threads.reserve(comms.size());
    for (int rank = 0; rank < 3; ++rank) {
      threads.emplace_back([&comms, rank] {
        const fusecomm_comm_options options{
            .struct_size = sizeof(options), .rank = rank, .world_size = 3};
        comms[rank] = cpp::Create(fusecomm_comm_create, &options);
        ExpectWorking(comms[rank].get());
        std::vector<float> large(1 << 20, 1);
        cpp::Wait(cpp::AllReduce(comms[rank].get(), large, large, FUSECOMM_SUM));
        EXPECT(large.back() == 3);
      });
    }
    threads.clear();
    for (int rank = 0; rank < 3; ++rank)
      EXPECT(comms[rank]->comm->runtime().get() != comms[(rank + 1) % 3]->comm->runtime().get());
  });
}

}  // namespace
}  // namespace fusecomm::test
