#include "tools/ranks/exercises.h"

#include <array>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"

namespace fusecomm::tools {
namespace {

using Setting = ExerciseSetting;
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

Exercise InParts(const Setting& s, const Counts& parts) {
  const size_t total = Before(parts, s.size);
  return {.count = total / s.size, .total_count = total, .bus_factor = (s.size - 1.0) / s.size};
}

Exercise Whole(size_t count) {
  return {.count = count,
          .total_count = count,
          .in_count = count,
          .out_count = count,
          .in_place = {{0, 0}}};
}

Exercise AllReduce(const Setting& s, size_t count) {
  Exercise exercise = Whole(count);
  exercise.bus_factor = 2 * (s.size - 1.0) / s.size;
  exercise.reduces = true;
  exercise.expected = {{0, count, std::nullopt, 0}};
  exercise.call = [=](const void* in, void* out, fusecomm_request** request) {
    return fusecomm_all_reduce(s.comm, in, out, count, s.dtype, s.op, s.options, request);
  };
  return exercise;
}

Exercise Reduce(const Setting& s, size_t count) {
  Exercise exercise = Whole(count);
  exercise.reduces = exercise.has_root = true;
  if (s.rank == s.root) exercise.expected = {{0, count, std::nullopt, 0}};
  exercise.call = [=](const void* in, void* out, fusecomm_request** request) {
    return fusecomm_reduce(s.comm, in, out, count, s.dtype, s.op, s.root, s.options, request);
  };
  return exercise;
}

Exercise Broadcast(const Setting& s, size_t count) {
  Exercise exercise = Whole(count);
  exercise.has_root = true;
  exercise.expected = {{0, count, s.root, 0}};
  exercise.call = [=](const void* in, void* out, fusecomm_request** request) {
    return fusecomm_broadcast(s.comm, in, out, count, s.dtype, s.root, s.options, request);
  };
  return exercise;
}

Exercise Scattering(const Setting& s, const Counts& parts, std::optional<int> source) {
  Exercise exercise = InParts(s, parts);
  exercise.in_count = exercise.total_count;
  exercise.out_count = parts[s.rank];
  exercise.in_place = {0, Before(parts, s.rank)};
  exercise.expected = {{0, parts[s.rank], source, Before(parts, s.rank)}};
  return exercise;
}

template <bool kEven>
Exercise ReduceScatter(const Setting& s, size_t count) {
  const Counts parts = Parts(s, count, kEven);
  Exercise exercise = Scattering(s, parts, std::nullopt);
  exercise.reduces = true;
  exercise.call = [=](const void* in, void* out, fusecomm_request** request) {
    return kEven ? fusecomm_reduce_scatter(s.comm, in, out, parts[0], s.dtype, s.op, s.options,
                                           request)
                 : fusecomm_reduce_scatterv(s.comm, in, out, parts.data(), s.dtype, s.op, s.options,
                                            request);
  };
  return exercise;
}

Exercise Scatter(const Setting& s, size_t count) {
  Exercise exercise = Scattering(s, Parts(s, count, true), s.root);
  exercise.has_root = true;
  exercise.call = [=](const void* in, void* out, fusecomm_request** request) {
    return fusecomm_scatter(s.comm, in, out, count / s.size, s.dtype, s.root, s.options, request);
  };
  return exercise;
}

Exercise Gathering(const Setting& s, const Counts& parts, bool receives) {
  Exercise exercise = InParts(s, parts);
  exercise.in_count = parts[s.rank];
  exercise.out_count = exercise.total_count;
  exercise.in_place = {Before(parts, s.rank), 0};
  for (int rank = 0; rank < s.size && receives; ++rank)
    exercise.expected.push_back({Before(parts, rank), parts[rank], rank, 0});
  return exercise;
}

template <bool kEven>
Exercise AllGather(const Setting& s, size_t count) {
  const Counts parts = Parts(s, count, kEven);
  Exercise exercise = Gathering(s, parts, true);
  exercise.call = [=](const void* in, void* out, fusecomm_request** request) {
    return kEven ? fusecomm_all_gather(s.comm, in, out, parts[0], s.dtype, s.options, request)
                 : fusecomm_all_gatherv(s.comm, in, out, parts.data(), s.dtype, s.options, request);
  };
  return exercise;
}

Exercise Gather(const Setting& s, size_t count) {
  Exercise exercise = Gathering(s, Parts(s, count, true), s.rank == s.root);
  exercise.has_root = true;
  exercise.call = [=](const void* in, void* out, fusecomm_request** request) {
    return fusecomm_gather(s.comm, in, out, count / s.size, s.dtype, s.root, s.options, request);
  };
  return exercise;
}

template <bool kEven>
Exercise AllToAll(const Setting& s, size_t count) {
  const Counts parts = Parts(s, count, kEven, s.rank);  // Rank i sends to rank j as much as j to i.
  Exercise exercise = InParts(s, Parts(s, count, kEven));
  exercise.in_count = exercise.out_count = Before(parts, s.size);
  for (int rank = 0; rank < s.size; ++rank) {
    exercise.expected.push_back(
        {Before(parts, rank), parts[rank], rank, Before(Parts(s, count, kEven, rank), s.rank)});
  }
  exercise.call = [=](const void* in, void* out, fusecomm_request** request) {
    return kEven ? fusecomm_alltoall(s.comm, in, out, parts[0], s.dtype, s.options, request)
                 : fusecomm_alltoallv(s.comm, in, parts.data(), out, parts.data(), s.dtype,
                                      s.options, request);
  };
  return exercise;
}

// Each rank sends to the next, around a ring.
Exercise SendRecv(const Setting& s, size_t count) {
  const int previous = (s.rank + s.size - 1) % s.size;
  Exercise exercise = Whole(count);
  exercise.in_place.reset();
  exercise.expected = {{0, count, previous, 0}};
  exercise.call = [=](const void* in, void* out, fusecomm_request** request) {
    const std::array<fusecomm_message, 2> both = {
        {{1, (s.rank + 1) % s.size, 0, const_cast<void*>(in), count, s.dtype},
         {0, previous, 0, out, count, s.dtype}}};
    return fusecomm_send_recv(s.comm, both.data(), both.size(), s.options, request);
  };
  return exercise;
}

Exercise Barrier(const Setting& s, size_t /*count*/) {
  return {.call = [=](const void*, void*, fusecomm_request** request) {
    return fusecomm_barrier(s.comm, s.options, request);
  }};
}

constexpr auto kExercises = std::to_array<std::pair<std::string_view, ExerciseMaker>>({
    {"all_reduce", AllReduce},
    {"reduce_scatter", ReduceScatter<true>},
    {"reduce_scatterv", ReduceScatter<false>},
    {"all_gather", AllGather<true>},
    {"all_gatherv", AllGather<false>},
    {"broadcast", Broadcast},
    {"reduce", Reduce},
    {"gather", Gather},
    {"scatter", Scatter},
    {"alltoall", AllToAll<true>},
    {"alltoallv", AllToAll<false>},
    {"sendrecv", SendRecv},
    {"barrier", Barrier},
});

}  // namespace

ExerciseMaker FindExercise(std::string_view name) {
  const auto plain = [](std::string_view text) {
    return absl::StrReplaceAll(absl::AsciiStrToLower(text), {{"_perf", ""}, {"-", ""}, {"_", ""}});
  };
  for (const auto& [known, maker] : kExercises) {
    if (plain(known) == plain(name)) return maker;
  }
  return nullptr;
}

std::string ExerciseNames() {
  return absl::StrJoin(kExercises, ", ",
                       [](std::string* out, const auto& entry) { out->append(entry.first); });
}

}  // namespace fusecomm::tools
