#include "kernels/gemm/hopper/main_loop.h"
#include "kernels/instances.h"

namespace wavefit {
WF_HOPPER_8BIT_KERNELS(WF_DEFINE_KERNEL)
}  // namespace wavefit
