#include "tools/commands/flags.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "tools/input/values.h"

namespace fusecomm::tools {

Flag& Flags::Custom(std::string names, std::string value_name, std::string help, Flag::Setter set) {
  return flags_.emplace_back(
      Flag{std::move(names), std::move(value_name), std::move(help), std::move(set)});
}

Flag& Flags::Switch(std::string names, bool& value, std::string help) {
  return Custom(std::move(names), "", std::move(help), [&value](const std::string&) {
    value = true;
    return absl::OkStatus();
  });
}

Flag& Flags::Text(std::string names, std::string value_name, std::string& value, std::string help) {
  return Custom(std::move(names), std::move(value_name), std::move(help),
                [&value](const std::string& text) {
                  value = text;
                  return absl::OkStatus();
                });
}

Flag& Flags::Bytes(std::string names, size_t& value, std::string help) {
  return Custom(std::move(names), "SIZE", std::move(help), [&value](const std::string& text) {
    FUSECOMM_ASSIGN_OR_RETURN(value, ParseBytes(text));
    return absl::OkStatus();
  });
}

Flag& Flags::Integer(std::string names, int& value, int least, int most, std::string help) {
  return Custom(std::move(names), "N", std::move(help), [=, &value](const std::string& text) {
    if (absl::SimpleAtoi(text, &value) && value >= least && value <= most) return absl::OkStatus();
    return Invalid("'", text, "' is not a whole number from ", least, " to ", most);
  });
}

Flag& Flags::Count(std::string names, int64_t& value, std::string help) {
  return Custom(std::move(names), "N", std::move(help), [&value](const std::string& text) {
    FUSECOMM_ASSIGN_OR_RETURN(value, ParseCount(text));
    return value > 0 ? absl::OkStatus() : Invalid("it must be at least 1");
  });
}

Flag& Flags::Number(std::string names, double& value, std::string help) {
  return Custom(std::move(names), "X", std::move(help), [&value](const std::string& text) {
    if (absl::SimpleAtod(text, &value) && value >= 0 && value <= 1e9) return absl::OkStatus();
    return Invalid("'", text, "' is not a number from 0 to 1e9");
  });
}

Flag& Flags::Choice(std::string names, int& index, std::vector<std::string> words,
                    std::string help) {
  std::string value_name = absl::StrJoin(words, "|");
  return Custom(std::move(names), std::move(value_name), std::move(help),
                [&index, words = std::move(words)](const std::string& text) {
                  const auto found = std::ranges::find(words, absl::AsciiStrToLower(text));
                  if (found == words.end())
                    return Invalid("'", text, "' is not one of ", absl::StrJoin(words, ", "));
                  index = static_cast<int>(found - words.begin());
                  return absl::OkStatus();
                });
}

}  // namespace fusecomm::tools
