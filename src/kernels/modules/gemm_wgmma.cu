#include "kernels/gemm/hopper/boxed_left.h"
#include "kernels/gemm/hopper/main_loop.h"
#include "kernels/instances.h"

namespace wavefit {
WF_HOPPER_GEMM_KERNELS(WF_DEFINE_KERNEL)
}  // namespace wavefit
