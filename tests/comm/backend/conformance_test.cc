// The one suite that shared memory, each transport, and the two together all pass.
#include <complex>

#include <list>

#include "comm/core/numbers.h"
#include "tests/support/gpus.h"
#include "tests/support/ranks.h"
#include "tests/support/trial.h"
#include "tests/support/values.h"
#include "tools/measure/scalar.h"

namespace fusecomm::test {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr int kTrials = 150;
// Without cross-memory attach. UCX probes it by reading a peer's stack over its own iovec, which
// succeeds among forked ranks, and ASan then follows the overwritten pointer.
constexpr const char* kUcxSharedMemory = "posix,sysv,self";
#else
constexpr int kTrials = 1200;
constexpr const char* kUcxSharedMemory = "sm,self";
#endif

World OverUcx(const char* transports) {
  return {"aaa", {{"FUSECOMM_BACKEND", "ucx"}, {"UCX_TLS", transports}}};
}

TEST_CASE("random collectives match the reference bit for bit") {
  const World world = GENERATE(values<World>({"a",
                                              "aa",
                                              "aaa",
                                              "aaaa",
                                              "aaaaa",
                                              "aaaaaa",
                                              "aaaaaaa",
                                              "aaaaaaaa",
                                              "ab",
                                              "abc",
                                              "abcde",
                                              "abcdef",
                                              "aabb",
                                              "abab",
                                              "aab",
                                              "abbb",
                                              "abacbaa",
                                              World("ab").With("FUSECOMM_ENCRYPT", "off"),
                                              World("aabc").With("FUSECOMM_ENCRYPT", "off"),
                                              OverUcx(kUcxSharedMemory),
                                              OverUcx("tcp")}));
  RunRanks(world, [](Rank& self) {
    const Subject subject(self.comm());
    std::mt19937_64 random(MixHash(0, self.world.hosts));
    for (int i = 0; i < kTrials / (self.size + 2); ++i)
      Trial::Run(subject, TrialSpec::Random(random, self.size, 300 * kKiB));
  });
}

TEST_CASE("every collective works on no elements, on one each, and on many chunks", "[long]") {
  const World world = GENERATE(values<World>({"aa", "aaa", "ab", "abc", "aabb", "abb"}));
  RunRanks(world, [](Rank& self) {
    const Subject subject(self.comm());
    const size_t many = IsOverRdma() ? 200'007 : 1'200'007;  // Emulation is slow.
    for (const std::string& collective : AllCollectives()) {
      for (const size_t count : {size_t{0}, static_cast<size_t>(self.size), many}) {
        for (const bool bucket : {false, true}) {
          Trial::Run(subject, {.collective = collective,
                               .dtype = DType::kInt64,
                               .count = count,
                               .root = self.size - 1,
                               .in_place = bucket,
                               .bucket_ranks = bucket ? ~uint64_t{0} : 0});
        }
      }
    }
  });
}

TEST_CASE("the order is the same at the sizes where algorithms change", "[long]") {
  const World world = GENERATE(values<World>({"aa", "aaaaa", "ab", "abc", "aabbc"}));
  RunRanks(world, [](Rank& self) {
    const Subject subject(self.comm());
    for (const size_t edge : {size_t{32}, 16 * kKiB, 256 * kKiB}) {
      for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
        for (const size_t extra : {0, 1}) {
          for (const char* collective : {"all_reduce", "reduce_scatterv"}) {
            Trial::Run(subject, {.collective = collective,
                                 .dtype = dtype,
                                 .op = Op::kAvg,
                                 .count = edge / ElementBytes(dtype) + extra});
          }
        }
      }
    }
  });
}

TEST_CASE("many collectives in flight may be waited for in any order") {
  RunRanks(GENERATE(from_range(EveryBackend(3))), [](Rank& self) {
    const Subject subject(self.comm());
    std::mt19937_64 random(7);
    std::list<Trial> trials;
    while (trials.size() < 60)
      trials.emplace_back(subject, TrialSpec::Random(random, self.size, 200 * kKiB));
    std::vector<std::pair<Trial*, fusecomm_request*>> started;
    for (Trial& trial : trials)
      EXPECT_OK(trial.Start(&started.emplace_back(&trial, nullptr).second));
    std::ranges::shuffle(started, std::mt19937(self.rank));
    for (const auto& [trial, request] : started) {
      EXPECT_OK(fusecomm_wait(request));
      trial->Verify();
    }
  });
}

TEST_CASE("reduce-scatter and then all-gather give the bits of all-reduce") {
  RunRanks(GENERATE(from_range(EveryBackend(5))), [](Rank& self) {
    for (const size_t part : {3, 70'001}) {
      Bytes whole = RandomElements(DType::kBFloat16, part * self.size, self.rank);
      Bytes halves = whole;
      std::byte* const own = &halves[self.rank * part * 2];
      EXPECT_OK(fusecomm_all_reduce(self.comm(), whole.data(), whole.data(), part * self.size,
                                    FUSECOMM_BFLOAT16, FUSECOMM_AVG, nullptr, nullptr));
      EXPECT_OK(fusecomm_reduce_scatter(self.comm(), halves.data(), own, part, FUSECOMM_BFLOAT16,
                                        FUSECOMM_AVG, nullptr, nullptr));
      EXPECT_OK(fusecomm_all_gather(self.comm(), own, halves.data(), part, FUSECOMM_BFLOAT16,
                                    nullptr, nullptr));
      EXPECT(halves == whole);
    }
  });
}

TEST_CASE("uneven parts may be empty, and unused buffers null") {
  RunRanks(GENERATE(from_range(EveryBackend(3))), [](Rank& self) {
    for (const size_t count : {2, 100'000}) {
      const std::vector<size_t> counts = {0, count, 0};
      const bool owner = self.rank == 1;
      std::vector<int32_t> whole(count, self.rank + 1);
      std::vector<int32_t> part(count);
      int32_t* const own = owner ? part.data() : nullptr;
      EXPECT_OK(fusecomm_reduce_scatterv(self.comm(), whole.data(), own, counts.data(),
                                         FUSECOMM_INT32, FUSECOMM_SUM, nullptr, nullptr));
      EXPECT_OK(fusecomm_all_gatherv(self.comm(), own, whole.data(), counts.data(), FUSECOMM_INT32,
                                     nullptr, nullptr));
      EXPECT(whole == std::vector<int32_t>(count, 6));
      EXPECT_OK(fusecomm_reduce(self.comm(), whole.data(), own, count, FUSECOMM_INT32, FUSECOMM_SUM,
                                1, nullptr, nullptr));
      EXPECT_OK(fusecomm_broadcast(self.comm(), own, whole.data(), count, FUSECOMM_INT32, 1,
                                   nullptr, nullptr));
      EXPECT(whole == std::vector<int32_t>(count, 18));
    }
  });
}

TEST_CASE("a float16 average does not overflow on the way") {
  RunRanks(GENERATE(from_range(EveryBackend(4))), [](Rank& self) {
    std::array<std::byte, 2> value{};
    tools::StoreScalar(DType::kFloat16, 60000, value.data());
    EXPECT_OK(fusecomm_all_reduce(self.comm(), &value, &value, 1, FUSECOMM_FLOAT16, FUSECOMM_AVG,
                                  nullptr, nullptr));
    EXPECT(tools::LoadScalar(DType::kFloat16, value.data()) == 60000);
  });
}

TEST_CASE("eight ranks get through many calls however few the cores", "[long]") {
  // Spinning without yielding would take a time slice a call, and so run into the harness's limit.
  RunRanks("aaaaaaaa", [](Rank& self) {
    for (int i = 0; i < 30'000; ++i) ExpectWorking(self.comm());
  });
}

TEST_CASE("small collectives connect to a logarithmic number of peers") {
  RunRanks("abcdefgh", [](Rank& self) {
    EXPECT(cpp::Get(fusecomm_comm_get_info, self.comm()).connections == 0);
    ExpectWorking(self.comm());
    EXPECT(cpp::Get(fusecomm_comm_get_info, self.comm()).connections == 3);
  });
}

TEST_CASE("past eight hosts, sums in several levels keep the order", "[long]") {
  RunRanks(GENERATE("abcdefghi", "abcdefghijka"), [](Rank& self) {
    const Subject subject(self.comm());
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kInt32}) {
      for (const size_t count : {5, 8200, dtype == DType::kBFloat16 ? 530'001 : 20'001})
        Trial::Run(subject,
                   {.collective = "all_reduce", .dtype = dtype, .op = Op::kAvg, .count = count});
    }
  });
}

TEST_CASE("among many local ranks a large reduce is shared out", "[long]") {
  RunRanks("aaaaa", [](Rank& self) {
    const Subject subject(self.comm());
    for (const uint64_t bucket_ranks : {0b00000, 0b11111, 0b01000, 0b10111}) {
      for (const bool in_place : {false, true}) {
        Trial::Run(subject, {.collective = "reduce",
                             .dtype = DType::kFloat32,
                             .count = 400'001,
                             .root = 3,
                             .in_place = in_place,
                             .bucket_ranks = bucket_ranks});
      }
    }
  });
}

TEST_CASE("the average of integers is exact where their sum would overflow") {
  RunRanks(GENERATE(from_range(EveryPlace(3))), [](Rank& self) {
    const auto expect = [&]<typename T>(fusecomm_dtype dtype, T most, T least) {
      const auto own = static_cast<T>(self.rank);
      const std::vector<T> in = {most, least, static_cast<T>(most - own),
                                 static_cast<T>(least + own * own)};
      const auto data = BufferOf(self, in);
      const fusecomm_call_options options{.struct_size = sizeof(options),
                                          .memory = self.world.memory};
      EXPECT_OK(fusecomm_all_reduce(self.comm(), data.get(), data.get(), in.size(), dtype,
                                    FUSECOMM_AVG, &options, nullptr));
      const auto toward_zero = static_cast<T>(least + (least < 0 ? 2 : 1));
      EXPECT(Fetch<T>(self, data.get(), in.size()) ==
             std::vector<T>{most, least, static_cast<T>(most - 1), toward_zero});
    };
    expect(FUSECOMM_UINT8, uint8_t{255}, uint8_t{0});
    expect(FUSECOMM_INT8, int8_t{INT8_MAX}, int8_t{INT8_MIN});
    expect(FUSECOMM_INT32, INT32_MAX, INT32_MIN);
    expect(FUSECOMM_INT64, INT64_MAX, INT64_MIN);
  });
}

// Whole numbers, so that the order of combining them changes nothing.
template <typename T>
void ExpectReduced(Rank& self, fusecomm_dtype dtype, fusecomm_op op, auto value_of, auto combine) {
  for (const size_t count : {size_t{3}, size_t{70'001}}) {
    std::vector<T> in;
    std::vector<T> expected;
    for (size_t i = 0; i < count * self.size; ++i) {
      in.push_back(value_of(i, self.rank));
      expected.push_back(value_of(i, 0));
      for (int rank = 1; rank < self.size; ++rank)
        expected[i] = static_cast<T>(combine(expected[i], value_of(i, rank)));
      if constexpr (!std::is_integral_v<T>)
        expected[i] /= op == FUSECOMM_AVG ? static_cast<T>(self.size) : T(1);
    }
    std::vector<T> part(count);
    EXPECT_OK(fusecomm_reduce_scatter(self.comm(), in.data(), part.data(), count, dtype, op,
                                      nullptr, nullptr));
    EXPECT(std::equal(part.begin(), part.end(), expected.begin() + count * self.rank));
    EXPECT_OK(fusecomm_all_reduce(self.comm(), in.data(), in.data(), in.size(), dtype, op, nullptr,
                                  nullptr));
    EXPECT(std::ranges::equal(in, expected));
  }
}

TEST_CASE("the host reduces unsigned integers, bools and complex numbers") {
  RunRanks(GENERATE(from_range(EveryBackend(3))), [](Rank& self) {
    const auto larger = [](auto a, auto b) { return std::max(a, b); };
    const auto smaller = [](auto a, auto b) { return std::min(a, b); };
    const auto unsigned_type = [&]<typename T>(fusecomm_dtype dtype, T /*zero*/) {
      const auto value = [](size_t i, int rank) {
        return static_cast<T>((i + 1) * (rank + 3) * 0x9e3779b97f4a7c15);
      };
      ExpectReduced<T>(self, dtype, FUSECOMM_SUM, value, std::plus<uint64_t>());
      ExpectReduced<T>(self, dtype, FUSECOMM_PROD, value, std::multiplies<uint64_t>());
      ExpectReduced<T>(self, dtype, FUSECOMM_MAX, value, larger);
      ExpectReduced<T>(self, dtype, FUSECOMM_MIN, value, smaller);
      ExpectReduced<T>(self, dtype, FUSECOMM_BXOR, value, std::bit_xor());
    };
    unsigned_type(FUSECOMM_UINT16, uint16_t{});
    unsigned_type(FUSECOMM_UINT32, uint32_t{});
    unsigned_type(FUSECOMM_UINT64, uint64_t{});
    const auto bit = [](size_t i, int rank) { return static_cast<uint8_t>(i >> rank & 1); };
    ExpectReduced<uint8_t>(self, FUSECOMM_BOOL, FUSECOMM_SUM, bit, std::logical_or());
    ExpectReduced<uint8_t>(self, FUSECOMM_BOOL, FUSECOMM_MIN, bit, std::logical_and());
    const auto complex_type = [&]<typename T>(fusecomm_dtype dtype, T /*zero*/) {
      const auto value = [](size_t i, int rank) {
        return T(3 * (i % 7 + rank), -3 * static_cast<int>(i % 5 * rank));
      };
      ExpectReduced<T>(self, dtype, FUSECOMM_SUM, value, std::plus());
      ExpectReduced<T>(self, dtype, FUSECOMM_AVG, value, std::plus());
      ExpectReduced<T>(self, dtype, FUSECOMM_PROD, value, std::multiplies());
    };
    complex_type(FUSECOMM_COMPLEX64, std::complex<float>());
    complex_type(FUSECOMM_COMPLEX128, std::complex<double>());
    EXPECT_ERROR(fusecomm_all_reduce(self.comm(), nullptr, nullptr, 0, FUSECOMM_COMPLEX64,
                                     FUSECOMM_MAX, nullptr, nullptr),
                 FUSECOMM_INVALID_ARGUMENT, "no max of complex64");
  });
}

}  // namespace
}  // namespace fusecomm::test
