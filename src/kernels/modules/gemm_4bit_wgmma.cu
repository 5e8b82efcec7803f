#include "kernels/gemm/hopper/four_bit_left.h"
#include "kernels/gemm/hopper/main_loop.h"
#include "kernels/instances.h"

namespace wavefit {
WF_HOPPER_4BIT_KERNELS(WF_DEFINE_KERNEL)
}  // namespace wavefit
