#include "tools/input/safetensors.h"

#include <nlohmann/json.hpp>

#include "tools/input/values.h"

namespace fusecomm::tools {
namespace {

using Json = nlohmann::json;

absl::StatusOr<Tensor> TensorOf(const std::string& name, const Json& entry) {
  const auto dtype = entry.find("dtype");
  const auto shape = entry.find("shape");
  if (dtype == entry.end() || !dtype->is_string() || shape == entry.end() || !shape->is_array() ||
      !std::all_of(shape->begin(), shape->end(),
                   [](const Json& each) { return each.is_number_unsigned(); })) {
    return Invalid("it needs a dtype and a shape of whole numbers");
  }
  Tensor tensor{.name = name};
  FUSECOMM_ASSIGN_OR_RETURN(tensor.count, ParseShape(shape->dump()));
  FUSECOMM_ASSIGN_OR_RETURN(tensor.dtype, ParseDType(dtype->get_ref<const std::string&>()));
  return tensor;
}

}  // namespace

absl::StatusOr<std::vector<Tensor>> ParseSafetensorsHeader(std::string_view json) {
  std::vector<Tensor> tensors;
  absl::Status status;
  std::string name;
  // Entries are taken as they are parsed, since a parsed object loses their order and any repeats.
  const auto take_entry = [&](int depth, Json::parse_event_t event, Json& parsed) {
    using Event = Json::parse_event_t;
    if (depth != 1 || event == Event::object_start || event == Event::array_start) return true;
    if (event == Event::key) {
      name = parsed.get<std::string>();
      return true;
    }
    if (name != "__metadata__" && status.ok()) {
      absl::StatusOr<Tensor> tensor = TensorOf(name, parsed);
      status = WithContext(absl::StrCat("tensor '", name, "'"), tensor.status());
      if (tensor.ok()) tensors.push_back(*std::move(tensor));
    }
    return false;
  };
  if (!Json::parse(json, take_entry, /*allow_exceptions=*/false).is_object()) {
    return Invalid("its safetensors header is not a JSON object");
  }
  FUSECOMM_RETURN_IF_ERROR(status);
  if (tensors.empty()) return Invalid("its safetensors header lists no tensors");
  return tensors;
}

}  // namespace fusecomm::tools
