#include "benchmarks/case.h"

#include <numeric>
#include <sstream>
#include <stdexcept>

namespace benchmarks {
namespace {

constexpr int kRankStep = 1024;

// A rank's input is this plus kRankStep times its number, so that sums are exact.
int PatternAt(size_t index) {
  const auto low = static_cast<unsigned>(index);
  return static_cast<int>((low + (low >> 10) + (low >> 20)) % kRankStep);
}

// Whether out[i] is `ranks` times the pattern at `start` + i, plus `rank_sum` steps.
bool Holds(const float* out, size_t count, size_t start, int ranks, int rank_sum) {
  int wrong = 0;
  for (size_t i = 0; i < count; ++i)
    wrong |= out[i] != static_cast<float>(ranks * PatternAt(start + i) + rank_sum * kRankStep);
  return wrong == 0;
}

bool IsRight(const Case& timed, const float* out, int rank, int ranks) {
  const size_t count = timed.bytes() / sizeof(float);
  const size_t part = count / ranks;
  const auto is_sum = [&](size_t length, size_t start) {
    return Holds(out, length, start, ranks, ranks * (ranks - 1) / 2);
  };
  const auto has_all_parts = [&](size_t start) {
    for (int source = 0; source < ranks; ++source) {
      if (!Holds(out + source * part, part, start, 1, source)) return false;
    }
    return true;
  };
  const std::string& name = timed.name;
  if (name == "all_reduce" || name == "queue") return is_sum(count, 0);
  if (name == "reduce") return rank != 0 || is_sum(count, 0);
  if (name.starts_with("reduce_scatter")) return is_sum(part, rank * part);
  if (name.starts_with("all_gather")) return has_all_parts(0);
  if (name.starts_with("gather")) return rank != 0 || has_all_parts(0);
  if (name.starts_with("alltoall")) return has_all_parts(rank * part);
  if (name.starts_with("scatter")) return Holds(out, part, rank * part, 1, 0);
  if (name == "broadcast") return Holds(out, count, 0, 1, 0);
  if (name == "send") return rank != 1 || Holds(out, count, 0, 1, 0);
  if (name == "sendrecv") return Holds(out, count, 0, 1, (rank + ranks - 1) % ranks);
  return true;  // A barrier has no result, and int8 no exact one.
}

}  // namespace

Case Case::Parse(const std::string& text) {
  Case parsed;
  std::string sizes;
  std::istringstream fields(text);
  for (std::string* field : {&parsed.name, &parsed.dtype, &parsed.memory, &sizes})
    std::getline(fields, *field, ':');
  std::istringstream list(sizes);
  for (std::string size; std::getline(list, size, ',');) parsed.sizes.push_back(std::stoull(size));
  if (parsed.sizes.empty()) throw std::invalid_argument("the case " + text + " has no size");

  std::string offset;
  if (std::getline(fields, offset, ':')) parsed.in_offset = std::stoull(offset);
  const bool has_output = static_cast<bool>(std::getline(fields, offset, ':'));
  parsed.out_offset = has_output ? std::stoull(offset) : parsed.in_offset;
  parsed.in_place =
      parsed.name == "all_reduce"
          ? !has_output
          : parsed.name == "broadcast" || parsed.name == "queue" || parsed.name == "int8_sync";
  return parsed;
}

size_t Case::bytes() const { return std::reduce(sizes.begin(), sizes.end()); }

size_t Case::input_bytes(int rank, int ranks) const {
  if (rank != 0 && (name == "broadcast" || name == "send" || name.starts_with("scatter"))) return 0;
  const bool gathers = name.starts_with("gather") || name.starts_with("all_gather");
  return gathers ? bytes() / ranks : bytes();
}

void WriteTestInput(std::span<float> in, int rank) {
  for (size_t i = 0; i < in.size(); ++i)
    in[i] = static_cast<float>(PatternAt(i) + rank * kRankStep);
}

void CheckOutput(const Case& timed, const float* out, int rank, int ranks) {
  if (timed.dtype != "float32" || IsRight(timed, out, rank, ranks)) return;
  throw std::runtime_error(timed.name + " of " + std::to_string(timed.bytes()) +
                           " bytes gave rank " + std::to_string(rank) + " a wrong result");
}

}  // namespace benchmarks
