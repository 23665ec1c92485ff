#include "tools/measure/collective_cases.h"

#include <array>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"

namespace fusecomm::tools {
namespace {

using Setting = CaseSetting;
using Counts = std::vector<size_t>;

size_t Before(const Counts& counts, int rank) {
  return std::reduce(counts.begin(), counts.begin() + rank);
}

// Uneven parts are a half, a whole and one and a half times the even one, in turn.
Counts Parts(const Setting& s, size_t count, bool even, int turn = 0) {
  Counts parts(s.size, count / s.size);
  for (int rank = 0; rank < s.size && !even; ++rank)
    parts[rank] = parts[rank] * (1 + (rank + turn) % 3) / 2;
  return parts;
}

CollectiveCase InParts(const Setting& s, const Counts& parts) {
  const size_t total = Before(parts, s.size);
  return {.count = total / s.size, .total_count = total, .bus_factor = (s.size - 1.0) / s.size};
}

CollectiveCase Whole(size_t count) {
  return {.count = count,
          .total_count = count,
          .in_count = count,
          .out_count = count,
          .in_place = {{0, 0}}};
}

CollectiveCase AllReduce(const Setting& s, size_t count) {
  CollectiveCase test_case = Whole(count);
  test_case.bus_factor = 2 * (s.size - 1.0) / s.size;
  test_case.reduces = true;
  test_case.expected = {{0, count, std::nullopt, 0}};
  test_case.call = [=](const void* in, void* out, fusecomm_request** request) {
    return fusecomm_all_reduce(s.comm, in, out, count, s.dtype, s.op, s.options, request);
  };
  return test_case;
}

CollectiveCase Reduce(const Setting& s, size_t count) {
  CollectiveCase test_case = Whole(count);
  test_case.reduces = test_case.has_root = true;
  if (s.rank == s.root) test_case.expected = {{0, count, std::nullopt, 0}};
  test_case.call = [=](const void* in, void* out, fusecomm_request** request) {
    return fusecomm_reduce(s.comm, in, out, count, s.dtype, s.op, s.root, s.options, request);
  };
  return test_case;
}

CollectiveCase Broadcast(const Setting& s, size_t count) {
  CollectiveCase test_case = Whole(count);
  test_case.has_root = true;
  test_case.expected = {{0, count, s.root, 0}};
  test_case.call = [=](const void* in, void* out, fusecomm_request** request) {
    return fusecomm_broadcast(s.comm, in, out, count, s.dtype, s.root, s.options, request);
  };
  return test_case;
}

CollectiveCase Scattering(const Setting& s, const Counts& parts, std::optional<int> source) {
  CollectiveCase test_case = InParts(s, parts);
  test_case.in_count = test_case.total_count;
  test_case.out_count = parts[s.rank];
  test_case.in_place = {0, Before(parts, s.rank)};
  test_case.expected = {{0, parts[s.rank], source, Before(parts, s.rank)}};
  return test_case;
}

template <bool kEven>
CollectiveCase ReduceScatter(const Setting& s, size_t count) {
  const Counts parts = Parts(s, count, kEven);
  CollectiveCase test_case = Scattering(s, parts, std::nullopt);
  test_case.reduces = true;
  test_case.call = [=](const void* in, void* out, fusecomm_request** request) {
    return kEven ? fusecomm_reduce_scatter(s.comm, in, out, parts[0], s.dtype, s.op, s.options,
                                           request)
                 : fusecomm_reduce_scatterv(s.comm, in, out, parts.data(), s.dtype, s.op, s.options,
                                            request);
  };
  return test_case;
}

template <bool kEven>
CollectiveCase Scatter(const Setting& s, size_t count) {
  const Counts parts = Parts(s, count, kEven);
  CollectiveCase test_case = Scattering(s, parts, s.root);
  test_case.has_root = true;
  test_case.call = [=](const void* in, void* out, fusecomm_request** request) {
    return kEven ? fusecomm_scatter(s.comm, in, out, parts[0], s.dtype, s.root, s.options, request)
                 : fusecomm_scatterv(s.comm, in, parts.data(), out, parts[s.rank], s.dtype, s.root,
                                     s.options, request);
  };
  return test_case;
}

CollectiveCase Gathering(const Setting& s, const Counts& parts, bool receives) {
  CollectiveCase test_case = InParts(s, parts);
  test_case.in_count = parts[s.rank];
  test_case.out_count = test_case.total_count;
  test_case.in_place = {Before(parts, s.rank), 0};
  for (int rank = 0; rank < s.size && receives; ++rank)
    test_case.expected.push_back({Before(parts, rank), parts[rank], rank, 0});
  return test_case;
}

template <bool kEven>
CollectiveCase AllGather(const Setting& s, size_t count) {
  const Counts parts = Parts(s, count, kEven);
  CollectiveCase test_case = Gathering(s, parts, true);
  test_case.call = [=](const void* in, void* out, fusecomm_request** request) {
    return kEven ? fusecomm_all_gather(s.comm, in, out, parts[0], s.dtype, s.options, request)
                 : fusecomm_all_gatherv(s.comm, in, out, parts.data(), s.dtype, s.options, request);
  };
  return test_case;
}

template <bool kEven>
CollectiveCase Gather(const Setting& s, size_t count) {
  const Counts parts = Parts(s, count, kEven);
  CollectiveCase test_case = Gathering(s, parts, s.rank == s.root);
  test_case.has_root = true;
  test_case.call = [=](const void* in, void* out, fusecomm_request** request) {
    return kEven ? fusecomm_gather(s.comm, in, out, parts[0], s.dtype, s.root, s.options, request)
                 : fusecomm_gatherv(s.comm, in, parts[s.rank], out, parts.data(), s.dtype, s.root,
                                    s.options, request);
  };
  return test_case;
}

template <bool kEven>
CollectiveCase AllToAll(const Setting& s, size_t count) {
  const Counts parts = Parts(s, count, kEven, s.rank);  // Rank i sends to rank j as much as j to i.
  CollectiveCase test_case = InParts(s, Parts(s, count, kEven));
  test_case.in_count = test_case.out_count = Before(parts, s.size);
  for (int rank = 0; rank < s.size; ++rank) {
    test_case.expected.push_back(
        {Before(parts, rank), parts[rank], rank, Before(Parts(s, count, kEven, rank), s.rank)});
  }
  test_case.call = [=](const void* in, void* out, fusecomm_request** request) {
    return kEven ? fusecomm_alltoall(s.comm, in, out, parts[0], s.dtype, s.options, request)
                 : fusecomm_alltoallv(s.comm, in, parts.data(), out, parts.data(), s.dtype,
                                      s.options, request);
  };
  return test_case;
}

// Each rank sends to the next, around a ring.
CollectiveCase SendRecv(const Setting& s, size_t count) {
  const int previous = (s.rank + s.size - 1) % s.size;
  CollectiveCase test_case = Whole(count);
  test_case.in_place.reset();
  test_case.expected = {{0, count, previous, 0}};
  test_case.call = [=](const void* in, void* out, fusecomm_request** request) {
    const std::array<fusecomm_message, 2> both = {
        {{1, (s.rank + 1) % s.size, 0, const_cast<void*>(in), count, s.dtype},
         {0, previous, 0, out, count, s.dtype}}};
    return fusecomm_send_recv(s.comm, both.data(), both.size(), s.options, request);
  };
  return test_case;
}

// Rank 0 sends `window` messages at once, and then rank 1 replies with `reply_count` elements.
CollectiveCase RoundTrip(const Setting& s, size_t count, int window, size_t reply_count) {
  const int peer = 1 - s.rank;
  CollectiveCase test_case = Whole(count);
  test_case.in_place.reset();
  test_case.is_round_trip = true;
  test_case.expected = {{0, s.rank == 0 ? reply_count : count, peer, 0}};
  test_case.call = [=, messages = std::vector<fusecomm_message>(window)](
                       const void* in, void* out, fusecomm_request** request) mutable {
    if (request != nullptr) *request = nullptr;
    const auto message = [&](int sender, size_t length) {
      const bool sends = s.rank == sender;
      return fusecomm_message{sends, peer, 0, sends ? const_cast<void*>(in) : out, length, s.dtype};
    };
    std::ranges::fill(messages, message(0, count));
    const fusecomm_message reply = message(1, reply_count);
    const fusecomm_status status =
        fusecomm_send_recv(s.comm, messages.data(), messages.size(), s.options, nullptr);
    return status != FUSECOMM_OK ? status
                                 : fusecomm_send_recv(s.comm, &reply, 1, s.options, nullptr);
  };
  return test_case;
}

CollectiveCase Latency(const Setting& s, size_t count) {
  CollectiveCase test_case = RoundTrip(s, count, 1, count);
  test_case.transfers = 2;
  return test_case;
}

CollectiveCase Bandwidth(const Setting& s, size_t count) {
  CollectiveCase test_case = RoundTrip(s, count, s.window, std::min<size_t>(count, 1));
  test_case.transfers = s.window;
  return test_case;
}

CollectiveCase Barrier(const Setting& s, size_t /*count*/) {
  return {.call = [=](const void*, void*, fusecomm_request** request) {
    return fusecomm_barrier(s.comm, s.options, request);
  }};
}

constexpr auto kExercises = std::to_array<std::pair<std::string_view, CaseMaker>>({
    {"all_reduce", AllReduce},
    {"reduce_scatter", ReduceScatter<true>},
    {"reduce_scatterv", ReduceScatter<false>},
    {"all_gather", AllGather<true>},
    {"all_gatherv", AllGather<false>},
    {"broadcast", Broadcast},
    {"reduce", Reduce},
    {"gather", Gather<true>},
    {"gatherv", Gather<false>},
    {"scatter", Scatter<true>},
    {"scatterv", Scatter<false>},
    {"alltoall", AllToAll<true>},
    {"alltoallv", AllToAll<false>},
    {"sendrecv", SendRecv},
    {"barrier", Barrier},
    {"latency", Latency},
    {"bandwidth", Bandwidth},
});

}  // namespace

std::string_view UsualName(std::string_view name) {
  const auto plain = [](std::string_view text) {
    return absl::StrReplaceAll(absl::AsciiStrToLower(text), {{"_perf", ""},
                                                             {"osu_", ""},
                                                             {"osu_bw", "bandwidth"},
                                                             {"bcast", "broadcast"},
                                                             {"-", ""},
                                                             {"_", ""}});
  };
  for (const auto& [known, maker] : kExercises) {
    if (plain(known) == plain(name)) return known;
  }
  return {};
}

CaseMaker FindCollectiveCase(std::string_view name) {
  const std::string_view usual = UsualName(name);
  for (const auto& [known, maker] : kExercises) {
    if (known == usual) return maker;
  }
  return nullptr;
}

std::string CollectiveNames() {
  return absl::StrJoin(kExercises, ", ",
                       [](std::string* out, const auto& entry) { out->append(entry.first); });
}

}  // namespace fusecomm::tools
