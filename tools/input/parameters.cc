#include "tools/input/parameters.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"

namespace fusecomm::tools {
namespace {

bool IsOneOf(std::string_view word, std::string_view words) {
  const auto each = absl::StrSplit(words, ' ');
  return std::find(each.begin(), each.end(), word) != each.end();
}

// Where a module of that name comes among its siblings, in the usual architectures.
int StageOf(std::string_view name, bool has_number) {
  if (name == "wte") return -1;
  if (absl::StrContains(name, "embed") ||
      IsOneOf(name,
              "wpe shared stem cls_token conv1 bn1 feature_extractor feature_projection backbone"))
    return 0;
  if (absl::EndsWith(name, "head") || absl::StartsWith(name, "classifier") ||
      IsOneOf(name, "cls fc output score"))
    return 4;
  if (absl::StartsWith(name, "final") || IsOneOf(name, "ln_f norm norm_f pooler")) return 3;
  return name == "decoder" || (!has_number && IsOneOf(name, "layer_norm layernorm")) ? 2 : 1;
}

// Compares like the names in forward order. Numbers count by value, so layer 10 follows layer 9.
std::string SortKeyOf(std::string_view name) {
  std::string key;
  bool has_number = false;
  for (const std::string_view word : absl::StrSplit(name, '.')) {
    const bool is_weight = word == "weight";  // It precedes its bias.
    absl::StrAppend(
        &key, "\1",
        std::string(1, static_cast<char>('a' + (is_weight ? 0 : StageOf(word, has_number)))), word);
    has_number |= !word.empty() && absl::ascii_isdigit(word[0]);
  }
  return key;
}

void SortNaturally(std::span<Tensor> tensors) {
  std::vector<std::pair<std::string, Tensor>> keyed;
  for (Tensor& tensor : tensors) {
    std::string key = SortKeyOf(tensor.name);
    keyed.emplace_back(std::move(key), std::move(tensor));
  }
  std::ranges::stable_sort(keyed, [](const auto& a, const auto& b) {
    return strverscmp(a.first.c_str(), b.first.c_str()) < 0;
  });
  std::ranges::transform(keyed, tensors.begin(), [](auto& each) { return std::move(each.second); });
}

std::string_view WhyLeftOut(Role role, bool widens) {
  if (role == Role::kBuffer) return "buffers, by their names";
  if (role == Role::kNotFloat) return "integers, booleans or scales, which have no gradients";
  return role == Role::kNarrowFloat && !widens
             ? "floats of under 16 bits, which count if you give --dtype"
             : "";
}

}  // namespace

StoredTensors StoredTensors::Listed(std::vector<Tensor> tensors) {
  const size_t count = tensors.size();
  return {std::move(tensors), std::vector(count, Role::kListed)};
}

bool IsKnownBuffer(std::string_view name, const std::vector<size_t>& shape) {
  const std::string_view last = name.substr(name.rfind('.') + 1);
  // GPT-2 and its descendants call their causal mask "bias".
  if (last == "bias")
    return shape.size() == 4 && shape[0] == 1 && shape[1] == 1 && shape[2] == shape[3] &&
           shape[2] > 1;
  return IsOneOf(
      last,
      "running_mean running_var num_batches_tracked moving_mean moving_variance "
      "inv_freq original_inv_freq cos_cached sin_cached freqs_cis masked_bias causal_mask "
      "attn_mask position_ids token_type_ids relative_position_index relative_coords_table "
      "weight_u weight_scale weight_scale_inv input_scale absmax quant_map nested_absmax "
      "nested_quant_map");
}

Parameters SelectParameters(StoredTensors stored, std::optional<DType> dtype) {
  Parameters chosen;
  size_t sorted = 0;
  const auto sort_the_rest = [&] { SortNaturally(std::span(chosen.tensors).subspan(sorted)); };
  for (size_t i = 0; i < stored.tensors.size(); ++i) {
    Tensor& tensor = stored.tensors[i];
    const Role role = stored.roles[i];
    chosen.is_guessed |= role != Role::kListed;
    if (const std::string_view reason = WhyLeftOut(role, dtype.has_value()); !reason.empty()) {
      chosen.left_out.push_back({std::move(tensor), reason});
      continue;
    }
    const bool is_float8 = tensor.dtype == DType::kFloat8E4M3 || tensor.dtype == DType::kFloat8E5M2;
    if (dtype && (IsFloat(tensor.dtype) || is_float8)) tensor.dtype = *dtype;
    if (role == Role::kListed) sort_the_rest();
    chosen.tensors.push_back(std::move(tensor));
    if (role == Role::kListed) sorted = chosen.tensors.size();
  }
  sort_the_rest();
  return chosen;
}

}  // namespace fusecomm::tools
