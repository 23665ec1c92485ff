// Runs a test body in real processes, one for each rank.
#pragma once

#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <functional>
#include <initializer_list>
#include <string>
#include <vector>

#include <algorithm>
#include <optional>
#include "fusecomm.hpp"

// Catch2's own assertions do not work in a forked rank. These end the rank and fail the test.
// As in CHECK, a comparison shows both its values, so && and || need parentheses.
#define EXPECT(...)                                                                      \
  do {                                                                                   \
    CATCH_INTERNAL_START_WARNINGS_SUPPRESSION                                            \
    CATCH_INTERNAL_SUPPRESS_PARENTHESES_WARNINGS                                         \
    /* NOLINTNEXTLINE(bugprone-chained-comparison) */                                    \
    ::fusecomm::test::Expect(Catch::Decomposer() <= __VA_ARGS__, #__VA_ARGS__, __FILE__, \
                             __LINE__);                                                  \
    CATCH_INTERNAL_STOP_WARNINGS_SUPPRESSION                                             \
  } while (false)
#define EXPECT_OK(call) ::fusecomm::test::ExpectStatus(call, FUSECOMM_OK, {}, __FILE__, __LINE__)
// The message must contain every one of the remaining arguments.
#define EXPECT_ERROR(call, status, ...) \
  ::fusecomm::test::ExpectStatus(call, status, {__VA_ARGS__}, __FILE__, __LINE__)

namespace fusecomm::test {

void Expect(bool holds, const std::string& claim, const char* file, int line);
void Expect(const Catch::ITransientExpression& values, const char* claim, const char* file,
            int line);
template <typename Value>
void Expect(const Catch::ExprLhs<Value>& value, const char* claim, const char* file, int line) {
  Expect(value.makeUnaryExpr(), claim, file, line);
}
void ExpectStatus(fusecomm_status actual, fusecomm_status wanted,
                  std::initializer_list<std::string> words, const char* file, int line);

// Where ranks are. One letter for each names its host: "aab" puts ranks 0 and 1 on one host and
// rank 2 on another. Hosts talk over loopback.
struct World {
  World(const char* host_letters) : hosts(host_letters) {}  // NOLINT(google-explicit-constructor)
  World(std::string host_letters, std::vector<std::pair<std::string, std::string>> environment)
      : hosts(std::move(host_letters)), variables(std::move(environment)) {}

  int size() const { return static_cast<int>(hosts.size()); }
  World With(const std::string& name, const std::string& value) const;

  std::string hosts;
  std::vector<std::pair<std::string, std::string>> variables;
  fusecomm_memory memory = FUSECOMM_HOST;  // Where the test keeps its buffers.
  const char* why_skipped = nullptr;
  int patience_seconds = 200;
  int may_die = -1;  // This rank may end any way, and is killed if it outlasts the others.
};

// In the emulated machine of tests/rdma, where every job on several hosts must choose RDMA.
bool IsOverRdma();

// Shared memory alone, the transport between hosts alone, and the two together.
std::vector<World> EveryBackend(int ranks);

class Rank {
 public:
  Rank(const World& world, int rank, std::atomic<int>* signals)
      : world(world), rank(rank), size(world.size()), signals_(signals) {}

  // Created on first use, from the environment.
  fusecomm_comm* comm();
  fusecomm_comm* Release() { return comm_.release(); }
  fusecomm_status Destroy() { return fusecomm_comm_destroy(Release()); }

  // Counters outside the library, for ordering what ranks do.
  void Signal(int counter = 0) const { ++signals_[counter]; }
  void AwaitSignals(int count, int counter = 0) const;

  // Waits until every rank has come here as often.
  void Meet();

  const World& world;
  const int rank;
  const int size;

 private:
  std::atomic<int>* signals_;
  int meetings_ = 0;
  cpp::Comm comm_;
};

// Fails the current test unless every rank finishes `body` without a failed expectation.
void RunRanks(const World& world, const std::function<void(Rank&)>& body);

std::string BackendOf(fusecomm_comm* comm);

// All-reduces rank + 1, and expects the right sum.
void ExpectWorking(fusecomm_comm* comm);

void SleepMs(int milliseconds);

}  // namespace fusecomm::test
