// Tells a checkpoint's parameters from what else it stores, and guesses their forward order.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "fusion/plan/plan.h"

namespace fusecomm::tools {

enum class Role {
  kListed,  // In a table, which is taken as it is.
  kParameter,
  kNarrowFloat,  // A parameter only if training widens it.
  kNotFloat,
  kBuffer,
};

struct StoredTensors {
  static StoredTensors Listed(std::vector<Tensor> tensors);

  std::vector<Tensor> tensors;
  std::vector<Role> roles;
};

// By its name and shape, which is all that a file tells.
bool IsKnownBuffer(std::string_view name, const std::vector<size_t>& shape);

struct Parameters {
  struct LeftOut {
    Tensor tensor;
    std::string_view reason;
  };

  std::vector<Tensor> tensors;
  std::vector<LeftOut> left_out;
  bool is_guessed = false;  // Some are from a checkpoint.
};

// With `dtype`, all floats get it.
Parameters SelectParameters(StoredTensors stored, std::optional<DType> dtype);

}  // namespace fusecomm::tools
