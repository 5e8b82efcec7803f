#include "kernels/gemm/hopper/main_loop.h"
#include "kernels/gemm/hopper/shifted_left.h"
#include "kernels/instances.h"

namespace wavefit {
WF_HOPPER_SHIFTED_KERNELS(WF_DEFINE_KERNEL)
}  // namespace wavefit
