// The compiled kernels. The build writes the table from the lists in src/ops/modules.cmake.
#pragma once

#include <span>
#include <string_view>

namespace wavefit {

struct KernelEntry {
  std::string_view name;
  std::string_view module;  // which is compiled, embedded and loaded as one
};

std::span<const KernelEntry> kernel_table();

// A kernel's place in the table, or -1 if there is none of that name.
int find_kernel(std::string_view name);

}  // namespace wavefit
