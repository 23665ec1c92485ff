#include "tools/input/safetensors.h"

#include <nlohmann/json.hpp>

#include "tools/input/values.h"

namespace fusecomm::tools {
namespace {

using Json = nlohmann::json;

// The library has no dtype for some of the format's. Those never reach a plan as they are.
absl::StatusOr<std::pair<DType, Role>> KindOf(const std::string& dtype) {
  if (dtype == "F8_E8M0") return std::pair(DType::kUint8, Role::kNotFloat);
  if (dtype == "F4" || dtype.starts_with("F6_") || dtype.starts_with("F8_"))
    return std::pair(DType::kFloat8E4M3, Role::kNarrowFloat);
  FUSECOMM_ASSIGN_OR_RETURN(const DType known, ParseDType(dtype));
  const bool has_gradient =
      IsFloat(known) || known == DType::kComplex64 || known == DType::kComplex128;
  return std::pair(known, has_gradient ? Role::kParameter : Role::kNotFloat);
}

absl::Status AddTensor(const std::string& name, const Json& entry, StoredTensors& stored) {
  const auto dtype = entry.find("dtype");
  const auto shape = entry.find("shape");
  if (dtype == entry.end() || !dtype->is_string() || shape == entry.end() || !shape->is_array() ||
      !std::all_of(shape->begin(), shape->end(),
                   [](const Json& each) { return each.is_number_unsigned(); })) {
    return Invalid("it needs a dtype and a shape of whole numbers");
  }
  FUSECOMM_ASSIGN_OR_RETURN(const size_t count, ParseShape(shape->dump()));
  FUSECOMM_ASSIGN_OR_RETURN(const auto kind, KindOf(dtype->get_ref<const std::string&>()));
  stored.tensors.push_back({name, count, kind.first});
  stored.roles.push_back(IsKnownBuffer(name, *shape) ? Role::kBuffer : kind.second);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<StoredTensors> ParseSafetensorsHeader(std::string_view json) {
  StoredTensors stored;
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
      status = WithContext(absl::StrCat("tensor '", name, "'"), AddTensor(name, parsed, stored));
    }
    return false;
  };
  if (!Json::parse(json, take_entry, /*allow_exceptions=*/false).is_object()) {
    return Invalid("its safetensors header is not a JSON object");
  }
  FUSECOMM_RETURN_IF_ERROR(status);
  if (stored.tensors.empty()) return Invalid("its safetensors header lists no tensors");
  return stored;
}

}  // namespace fusecomm::tools
