#include "tools/commands/options.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "tools/input/values.h"

namespace fusecomm::tools {

CLI::Option* AddParsed(CLI::App& app, const std::string& names, const std::string& type_name,
                       const std::string& help,
                       std::function<absl::Status(const std::string&)> parse) {
  const auto set = [names, parse = std::move(parse)](const CLI::results_t& texts) {
    const absl::Status status = parse(texts.front());
    if (!status.ok()) throw CLI::ValidationError(names, std::string(status.message()));
    return true;
  };
  return app.add_option(names, set, help)->type_name(type_name);
}

CLI::Option* AddBytes(CLI::App& app, const std::string& names, size_t& value,
                      const std::string& help) {
  return AddParsed(app, names, "SIZE", help, [&value](const std::string& text) {
    FUSECOMM_ASSIGN_OR_RETURN(value, ParseBytes(text));
    return absl::OkStatus();
  });
}

CLI::Option* AddInteger(CLI::App& app, const std::string& names, int& value, int least, int most,
                        const std::string& help) {
  return AddParsed(app, names, "N", help, [=, &value](const std::string& text) {
    if (absl::SimpleAtoi(text, &value) && value >= least && value <= most) return absl::OkStatus();
    return Invalid("'", text, "' is not a whole number from ", least, " to ", most);
  });
}

CLI::Option* AddCount(CLI::App& app, const std::string& names, int64_t& value,
                      const std::string& help) {
  return AddParsed(app, names, "N", help, [&value](const std::string& text) {
    FUSECOMM_ASSIGN_OR_RETURN(value, ParseCount(text));
    return value > 0 ? absl::OkStatus() : Invalid("it must be at least 1");
  });
}

CLI::Option* AddNumber(CLI::App& app, const std::string& names, double& value,
                       const std::string& help) {
  return AddParsed(app, names, "X", help, [&value](const std::string& text) {
    if (absl::SimpleAtod(text, &value) && value >= 0 && value <= 1e9) return absl::OkStatus();
    return Invalid("'", text, "' is not a number from 0 to 1e9");
  });
}

CLI::Option* AddChoice(CLI::App& app, const std::string& names, int& index,
                       std::vector<std::string> words, const std::string& help) {
  const std::string value_name = absl::StrJoin(words, "|");
  return AddParsed(app, names, value_name, help,
                   [&index, words = std::move(words)](const std::string& text) {
                     const auto found = std::ranges::find(words, absl::AsciiStrToLower(text));
                     if (found == words.end())
                       return Invalid("'", text, "' is not one of ", absl::StrJoin(words, ", "));
                     index = static_cast<int>(found - words.begin());
                     return absl::OkStatus();
                   });
}

}  // namespace fusecomm::tools
