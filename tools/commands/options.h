// CLI11 options for the kinds of value that the commands take. Its own conversions would not do:
// they read 010 as 8, 32MB as 32,000,000 bytes, and no "300B" or "524,288" as a count.
#pragma once

#include <CLI/App.hpp>
#include <functional>
#include <string>
#include <vector>

#include "comm/os/status.h"

namespace fusecomm::tools {

// The references must outlive parsing. A value that is not given stays as it is.
CLI::Option* AddParsed(CLI::App& app, const std::string& names, const std::string& type_name,
                       const std::string& help,
                       std::function<absl::Status(const std::string&)> parse);
CLI::Option* AddBytes(CLI::App& app, const std::string& names, size_t& value,
                      const std::string& help);
CLI::Option* AddInteger(CLI::App& app, const std::string& names, int& value, int least, int most,
                        const std::string& help);
// Positive.
CLI::Option* AddCount(CLI::App& app, const std::string& names, int64_t& value,
                      const std::string& help);
// Not negative.
CLI::Option* AddNumber(CLI::App& app, const std::string& names, double& value,
                       const std::string& help);
// Sets `index` to the position of the word.
CLI::Option* AddChoice(CLI::App& app, const std::string& names, int& index,
                       std::vector<std::string> words, const std::string& help);

}  // namespace fusecomm::tools
