#include "kernels/gemm4/join_splits.h"
#include "kernels/gemm4/mma.h"
#include "kernels/instances.h"

namespace wavefit {
WF_GEMM4_MMA_KERNELS(WF_DEFINE_KERNEL)
}  // namespace wavefit
