#include "kernels/gemm/scaled/kernel.h"
#include "kernels/instances.h"

namespace wavefit {
WF_SCALED_RARE_KERNELS(WF_DEFINE_KERNEL)
}  // namespace wavefit
