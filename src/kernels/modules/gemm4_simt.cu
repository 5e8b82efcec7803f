#include "kernels/gemm4/simt.h"
#include "kernels/gemm4/untransposed.h"
#include "kernels/instances.h"

namespace wavefit {
WF_GEMM4_SIMT_KERNELS(WF_DEFINE_KERNEL)
}  // namespace wavefit
