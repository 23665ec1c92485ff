// The symbols of a loaded library, including those that it does not export.
#pragma once

#include <string>
#include <utility>
#include <vector>

namespace fusecomm::jax {

struct Symbol {
  void* address;
  size_t bytes;
};

// Failures throw std::runtime_error.
class Symbols {
 public:
  // Reads the library's symbol table from its file, and keeps the names that begin with a prefix.
  Symbols(const char* path, const std::vector<std::string>& mangled_prefixes);

  // `pattern` is for fnmatch, with alternatives as in @(a|b). It must match a whole demangled name.
  bool Has(const std::string& pattern) const { return Search(pattern) != nullptr; }
  Symbol Find(const std::string& pattern) const;

 private:
  const Symbol* Search(const std::string& pattern) const;

  std::vector<std::pair<std::string, Symbol>> symbols_;
};

}  // namespace fusecomm::jax
