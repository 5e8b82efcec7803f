#include "kernels/gemm4/simt.h"
#include "kernels/instances.h"

namespace wavefit {
WF_GEMM4_SIMT_TALL_KERNELS(WF_DEFINE_KERNEL)
}  // namespace wavefit
