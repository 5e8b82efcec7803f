// The HIP back end. A build without clang has absent.cpp in its place.
#pragma once

#include <span>
#include <string_view>

#include "backends/gpu.h"

namespace wavefit::hip {

// At least one; with none it refuses, and says why.
int device_count();

Gpu& device(int index);

// The ELF file that has `kernel`. It refuses if that was not built.
std::span<const unsigned char> code_object(std::string_view kernel, std::string_view target);

}  // namespace wavefit::hip
