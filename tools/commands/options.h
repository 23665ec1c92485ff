// A subcommand's flags. Only main.cc sees the parser, which is slow to compile.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "comm/os/status.h"

namespace fusecomm::tools {

struct Flag {
  using Setter = std::function<absl::Status(const std::string& value)>;

  std::string names;       // "-b,--minbytes", or a bare word for a positional argument.
  std::string value_name;  // Empty for a switch.
  std::string help;
  Setter set;
  bool required = false;
  bool repeated = false;
};

// The references must outlive parsing. A value that is not given stays as it is.
class Flags {
 public:
  Flag& Custom(std::string names, std::string value_name, std::string help, Flag::Setter set);
  Flag& Switch(std::string names, bool& value, std::string help);
  Flag& Text(std::string names, std::string value_name, std::string& value, std::string help);
  Flag& Bytes(std::string names, size_t& value, std::string help);
  Flag& Integer(std::string names, int& value, int least, int most, std::string help);
  Flag& Count(std::string names, int64_t& value, std::string help);  // Positive.
  Flag& Number(std::string names, double& value, std::string help);  // Not negative.
  // Sets `index` to the position of the word.
  Flag& Choice(std::string names, int& index, std::vector<std::string> words, std::string help);

  const std::vector<Flag>& all() const { return flags_; }

 private:
  std::vector<Flag> flags_;
};

}  // namespace fusecomm::tools
