#include "integrations/jax/symbols.h"

#include <cxxabi.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <memory>
#include <span>
#include <stdexcept>
#include <system_error>

namespace fusecomm::jax {
namespace {

uintptr_t LoadAddressOf(const char* path) {
  void* const library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
  link_map* map = nullptr;
  if (library == nullptr || dlinfo(library, RTLD_DI_LINKMAP, static_cast<void*>(&map)) != 0)
    throw std::runtime_error(std::string(path) + " is not loaded");
  return map->l_addr;
}

std::shared_ptr<char> MapFile(const char* path) {
  const int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) throw std::system_error(errno, std::generic_category(), path);
  const size_t bytes = lseek(file, 0, SEEK_END);
  void* const data = mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE, file, 0);
  close(file);
  if (data == MAP_FAILED) throw std::system_error(errno, std::generic_category(), path);
  return {static_cast<char*>(data), [bytes](char* start) { munmap(start, bytes); }};
}

std::string Demangled(const char* name) {
  const std::unique_ptr<char, void (*)(void*)> readable(
      abi::__cxa_demangle(name, nullptr, nullptr, nullptr), std::free);
  return readable != nullptr ? readable.get() : name;
}

}  // namespace

Symbols::Symbols(const char* path, const std::vector<std::string>& mangled_prefixes) {
  const uintptr_t base = LoadAddressOf(path);
  const std::shared_ptr<char> mapping = MapFile(path);
  const char* const file = mapping.get();
  const auto& header = *reinterpret_cast<const Elf64_Ehdr*>(file);
  const std::span sections(reinterpret_cast<const Elf64_Shdr*>(file + header.e_shoff),
                           header.e_shnum);
  const auto table = std::ranges::find(sections, Elf64_Word{SHT_SYMTAB}, &Elf64_Shdr::sh_type);
  if (table == sections.end())
    throw std::runtime_error(std::string(path) + " has been stripped of its symbol table");

  const char* const names = file + sections[table->sh_link].sh_offset;
  for (const Elf64_Sym& symbol :
       std::span(reinterpret_cast<const Elf64_Sym*>(file + table->sh_offset),
                 table->sh_size / sizeof(Elf64_Sym))) {
    const char* const name = names + symbol.st_name;
    const auto begins_name = [name](const std::string& prefix) {
      return std::strncmp(name, prefix.c_str(), prefix.size()) == 0;
    };
    if (symbol.st_shndx == SHN_UNDEF || std::ranges::none_of(mangled_prefixes, begins_name))
      continue;
    symbols_.emplace_back(Demangled(name),
                          Symbol{std::bit_cast<void*>(base + symbol.st_value), symbol.st_size});
  }
}

const Symbol* Symbols::Search(const std::string& pattern) const {
  for (const auto& [name, symbol] : symbols_) {
    if (fnmatch(pattern.c_str(), name.c_str(), FNM_EXTMATCH) == 0) return &symbol;
  }
  return nullptr;
}

Symbol Symbols::Find(const std::string& pattern) const {
  const Symbol* const symbol = Search(pattern);
  if (symbol == nullptr) throw std::runtime_error("it has no symbol like " + pattern);
  return *symbol;
}

}  // namespace fusecomm::jax
