#include "kernels/gemm4/wgmma.h"
#include "kernels/instances.h"

namespace wavefit {
WF_GEMM4_WGMMA_KERNELS(WF_DEFINE_KERNEL)
}  // namespace wavefit
