#include "fusion/plan/batch_arithmetic.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_join.h"

namespace fusecomm {
namespace {

absl::StatusOr<int64_t> Multiply(std::string_view what, int64_t a, int64_t b) {
  // Half the range, so that the next multiple up, which an error may suggest, fits too.
  constexpr int64_t kLargest = int64_t{1} << 62;
  int64_t product = 0;
  if (!__builtin_mul_overflow(a, b, &product) && product < kLargest) return product;
  return Invalid(what, " is ", a, " x ", b, ", over the limit of 2^62");
}

std::string NearestMultiples(int64_t value, int64_t step) {
  const int64_t below = value / step * step;
  return below == 0 ? absl::StrCat(step)
                    : absl::StrCat(below, " or ", static_cast<uint64_t>(below) + step);
}

std::string NearestDivisors(int64_t value, int64_t wanted) {
  constexpr int64_t kFurthest = 10'000'000;
  int64_t below = std::min(wanted, value);
  while (value % below != 0 && wanted - below < kFurthest) --below;
  if (value % below != 0) below = 1;
  int64_t above = wanted;
  while (above < value && value % above != 0 && above - wanted < kFurthest) ++above;
  return above <= value && value % above == 0 ? absl::StrCat(below, " or ", above)
                                              : absl::StrCat(below);
}

class Solver {
 public:
  explicit Solver(const BatchQuestion& question) : given_(question) {}

  absl::StatusOr<BatchAnswer> Solve() && {
    FUSECOMM_RETURN_IF_ERROR(CheckSigns());
    FUSECOMM_RETURN_IF_ERROR(FindDataParallelSize());
    FUSECOMM_RETURN_IF_ERROR(FindGivenGlobalBatch());
    FUSECOMM_RETURN_IF_ERROR(FindThird());
    if (given_.sequence_length > 0) {
      FUSECOMM_ASSIGN_OR_RETURN(answer_.global_batch_tokens,
                                Product("tokens a step", "global batch x sequence length",
                                        answer_.global_batch, given_.sequence_length));
    }
    FUSECOMM_RETURN_IF_ERROR(FindEpoch());
    FUSECOMM_RETURN_IF_ERROR(FindTotal());
    return std::move(answer_);
  }

 private:
  absl::StatusOr<int64_t> Product(std::string_view what, std::string_view formula, int64_t a,
                                  int64_t b) {
    FUSECOMM_ASSIGN_OR_RETURN(const int64_t product, Multiply(what, a, b));
    answer_.working.push_back(
        absl::StrCat(what, " = ", formula, " = ", a, " x ", b, " = ", product));
    return product;
  }

  // A remainder is always stated.
  int64_t Quotient(std::string_view what, std::string_view formula, int64_t a, int64_t b,
                   std::string_view unit) {
    answer_.working.push_back(
        absl::StrCat(what, " = ", formula, " = ", a, " / ", b, " = ", a / b,
                     a % b == 0 ? "" : absl::StrCat(", with ", a % b, " ", unit, " left over")));
    return a / b;
  }

  absl::Status CheckSigns() const {
    const auto values = std::to_array<std::pair<const char*, int64_t>>(
        {{"dp", given_.dp},
         {"the world size", given_.world_size},
         {"tp", given_.tp},
         {"pp", given_.pp},
         {"the global batch", given_.global_batch},
         {"the global batch in tokens", given_.global_batch_tokens},
         {"the micro-batch", given_.micro_batch},
         {"accumulation", given_.accumulation},
         {"the sequence length", given_.sequence_length},
         {"the data set", given_.dataset_samples},
         {"the data set in tokens", given_.dataset_tokens},
         {"epochs", given_.epochs},
         {"the token budget", given_.token_budget}});
    for (const auto& [name, value] : values) {
      if (value < 0) return Invalid(name, " is ", value, "; it must be positive");
    }
    const bool in_tokens =
        given_.global_batch_tokens > 0 || given_.dataset_tokens > 0 || given_.token_budget > 0;
    if (in_tokens && given_.sequence_length == 0)
      return Invalid("a number of tokens needs the sequence length");
    return absl::OkStatus();
  }

  absl::Status FindDataParallelSize() {
    answer_.dp = given_.dp;
    if (given_.world_size == 0) {
      return given_.dp > 0 ? absl::OkStatus()
                           : Invalid("give dp, or the world size with tp and pp");
    }
    const int64_t tp = std::max<int64_t>(given_.tp, 1);
    const int64_t pp = std::max<int64_t>(given_.pp, 1);
    FUSECOMM_ASSIGN_OR_RETURN(const int64_t model, Multiply("tp x pp", tp, pp));
    if (given_.world_size % model != 0) {
      return Invalid("tp ", tp, " x pp ", pp, " = ", model, " does not divide the world size ",
                     given_.world_size, "; a world size of ",
                     NearestMultiples(given_.world_size, model), " works");
    }
    answer_.dp = Quotient("dp", "world size / (tp x pp)", given_.world_size, model, "ranks");
    if (given_.dp == 0 || given_.dp == answer_.dp) return absl::OkStatus();
    return Invalid("dp is given as ", given_.dp, ", but ", answer_.working.back());
  }

  absl::Status FindGivenGlobalBatch() {
    answer_.global_batch = given_.global_batch;
    const int64_t tokens = given_.global_batch_tokens;
    if (tokens == 0) return absl::OkStatus();
    if (tokens % given_.sequence_length != 0) {
      // Suggest only what also passes the next check.
      const int64_t factor = std::max({given_.micro_batch, given_.accumulation, int64_t{1}});
      FUSECOMM_ASSIGN_OR_RETURN(const int64_t samples,
                                Multiply("the smallest global batch", factor, answer_.dp));
      FUSECOMM_ASSIGN_OR_RETURN(const int64_t step,
                                Multiply("that in tokens", samples, given_.sequence_length));
      return Invalid("the sequence length ", given_.sequence_length,
                     " does not divide the global batch of ", tokens, " tokens; ",
                     NearestMultiples(tokens, step), " tokens work");
    }
    answer_.global_batch = Quotient("global batch", "tokens / sequence length", tokens,
                                    given_.sequence_length, "tokens");
    if (given_.global_batch == 0 || given_.global_batch == answer_.global_batch)
      return absl::OkStatus();
    return Invalid("the global batch is given as ", given_.global_batch, ", but ",
                   answer_.working.back());
  }

  absl::Status FindThird() {
    const int64_t global = answer_.global_batch;
    answer_.micro_batch = given_.micro_batch;
    answer_.accumulation = given_.accumulation;
    if (std::ranges::count(std::array{global, given_.micro_batch, given_.accumulation}, 0) > 1) {
      return Invalid("give at least two of the global batch, the micro-batch and accumulation");
    }
    if (given_.micro_batch == 0)
      return Divide("micro-batch", answer_.micro_batch, "accumulation", given_.accumulation);
    if (given_.accumulation == 0)
      return Divide("accumulation", answer_.accumulation, "micro-batch", given_.micro_batch);

    FUSECOMM_ASSIGN_OR_RETURN(const int64_t rank_batch,
                              Multiply("a rank's batch", given_.micro_batch, given_.accumulation));
    FUSECOMM_ASSIGN_OR_RETURN(answer_.global_batch,
                              Multiply("the global batch", rank_batch, answer_.dp));
    const std::string product =
        absl::StrCat("micro-batch ", given_.micro_batch, " x accumulation ", given_.accumulation,
                     " x dp ", answer_.dp, " = ", answer_.global_batch);
    answer_.working.push_back(absl::StrCat("global batch = ", product));
    if (global == 0 || global == answer_.global_batch) return absl::OkStatus();
    std::vector<std::string> fixes = {absl::StrCat("global batch ", answer_.global_batch)};
    for (const auto& [name, other] : {std::pair("accumulation ", given_.micro_batch),
                                      std::pair("micro-batch ", given_.accumulation)}) {
      if (global % (other * answer_.dp) == 0)
        fixes.push_back(absl::StrCat(name, global / (other * answer_.dp)));
    }
    return Invalid("the global batch is ", global, ", but ", product, "; use ",
                   absl::StrJoin(fixes, ", or "));
  }

  absl::Status Divide(std::string_view wanted, int64_t& result, std::string_view known,
                      int64_t factor) {
    const int64_t global = answer_.global_batch;
    FUSECOMM_ASSIGN_OR_RETURN(const int64_t step,
                              Multiply(absl::StrCat(known, " x dp"), factor, answer_.dp));
    const std::string working = absl::StrCat(wanted, " = global batch ", global, " / (", known, " ",
                                             factor, " x dp ", answer_.dp, ")");
    if (global % step == 0) {
      result = global / step;
      answer_.working.push_back(absl::StrCat(working, " = ", result));
      return absl::OkStatus();
    }
    std::string fixes = absl::StrCat("global batch ", NearestMultiples(global, step));
    if (given_.global_batch_tokens > 0) {
      FUSECOMM_ASSIGN_OR_RETURN(
          const int64_t tokens,
          Multiply("the smallest global batch in tokens", step, given_.sequence_length));
      absl::StrAppend(&fixes, " (", NearestMultiples(given_.global_batch_tokens, tokens),
                      " tokens)");
    }
    if (global % answer_.dp == 0)
      absl::StrAppend(&fixes, ", or ", known, " ", NearestDivisors(global / answer_.dp, factor));
    return Invalid(working, " is not a whole number; use ", fixes);
  }

  absl::Status FindEpoch() {
    if (given_.dataset_samples > 0 && given_.dataset_tokens > 0) {
      return Invalid("give the data set's size in samples or in tokens, not both");
    }
    const int64_t samples = given_.dataset_tokens == 0
                                ? given_.dataset_samples
                                : Quotient("samples", "tokens / sequence length",
                                           given_.dataset_tokens, given_.sequence_length, "tokens");
    if (given_.dataset_samples == 0 && given_.dataset_tokens == 0) {
      return given_.epochs == 0 ? absl::OkStatus() : Invalid("epochs need the data set's size");
    }
    if (samples < answer_.global_batch) {
      return Invalid("the data set's ", samples, " samples are fewer than one global batch of ",
                     answer_.global_batch);
    }
    answer_.steps_per_epoch = Quotient("optimizer steps an epoch", "samples / global batch",
                                       samples, answer_.global_batch, "samples");
    answer_.samples_left_per_epoch = samples % answer_.global_batch;
    FUSECOMM_ASSIGN_OR_RETURN(answer_.iterations_per_epoch,
                              Product("micro-iterations an epoch", "steps x accumulation",
                                      answer_.steps_per_epoch, answer_.accumulation));
    return absl::OkStatus();
  }

  absl::Status FindTotal() {
    if (given_.token_budget > 0) {
      if (given_.epochs > 0) return Invalid("give epochs or a token budget, not both");
      if (given_.token_budget < answer_.global_batch_tokens) {
        return Invalid("the budget of ", given_.token_budget, " tokens is less than one step's ",
                       answer_.global_batch_tokens);
      }
      answer_.steps = Quotient("optimizer steps in all", "token budget / tokens a step",
                               given_.token_budget, answer_.global_batch_tokens, "tokens");
      answer_.tokens_left = given_.token_budget % answer_.global_batch_tokens;
    } else if (answer_.steps_per_epoch > 0) {
      FUSECOMM_ASSIGN_OR_RETURN(
          answer_.steps, Product("optimizer steps in all", "steps an epoch x epochs",
                                 answer_.steps_per_epoch, std::max<int64_t>(given_.epochs, 1)));
    } else {
      return absl::OkStatus();
    }
    FUSECOMM_ASSIGN_OR_RETURN(answer_.iterations,
                              Product("micro-iterations in all", "steps x accumulation",
                                      answer_.steps, answer_.accumulation));
    return absl::OkStatus();
  }

  const BatchQuestion& given_;
  BatchAnswer answer_;
};

}  // namespace

absl::StatusOr<BatchAnswer> SolveBatch(const BatchQuestion& question) {
  return Solver(question).Solve();
}

}  // namespace fusecomm
