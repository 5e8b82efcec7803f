#include "backends/hip/hip.h"
#include "core/error.h"

namespace wavefit::hip {
namespace {

[[noreturn]] void not_built() {
  fail(WAVEFIT_UNAVAILABLE, "wavefit was built without clang 22, so it has no HIP back end");
}

}  // namespace

int device_count() { not_built(); }

Gpu& device(int /*index*/) { not_built(); }

std::span<const unsigned char> code_object(std::string_view /*kernel*/,
                                           std::string_view /*target*/) {
  not_built();
}

}  // namespace wavefit::hip
