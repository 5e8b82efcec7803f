#include "kernels/gemm4/phased_helpers.h"
#include "kernels/gemm4/wgmma.h"
#include "kernels/instances.h"

namespace wavefit {
WF_GEMM4_PHASED_KERNELS(WF_DEFINE_KERNEL)
}  // namespace wavefit
