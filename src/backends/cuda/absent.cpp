#include "backends/cuda/cuda.h"
#include "core/error.h"

namespace wavefit::cuda {
namespace {

[[noreturn]] void not_built() {
  fail(WAVEFIT_UNAVAILABLE, "wavefit was built without nvcc, so it has no CUDA back end");
}

}  // namespace

int device_count() { not_built(); }

Gpu& device(int /*index*/) { not_built(); }

}  // namespace wavefit::cuda
