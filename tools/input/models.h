// The trainable tensors of well-known models, generated from their architectures.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "fusion/plan/plan.h"

namespace fusecomm::tools {

// "gpt2-124m, gpt2-345m, ..."
std::string ModelNames();

// In forward order, named as in transformers and torchvision, with tied weights once.
absl::StatusOr<std::vector<Tensor>> ModelTensors(std::string_view name);

}  // namespace fusecomm::tools
