// The AMD code that the library holds. It is compressed, as it would be half of the library.
#pragma once

#include <span>
#include <string_view>

namespace wavefit::hip {

bool is_built(std::string_view target);
bool is_built(std::string_view module, std::string_view target);

// The ELF file of a module that was built. It lasts as long as the process.
std::span<const unsigned char> image_of(std::string_view module, std::string_view target);

}  // namespace wavefit::hip
