#include "backends/kernel_table.h"
#include <unordered_map>

namespace wavefit {

int find_kernel(std::string_view name) {
  // Never freed, as other threads may still be launching while the process exits.
  static const auto* const places = [] {
    auto* made = new std::unordered_map<std::string_view, int>;
    for (const KernelEntry& entry : kernel_table()) made->emplace(entry.name, made->size());
    return made;
  }();
  const auto found = places->find(name);
  return found == places->end() ? -1 : found->second;
}

}  // namespace wavefit
