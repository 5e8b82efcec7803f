#include "kernels/gemm/portable/kernel.h"
#include "kernels/instances.h"

namespace wavefit {
WF_PORTABLE_WIDE_KERNELS(WF_DEFINE_KERNEL)
}  // namespace wavefit
