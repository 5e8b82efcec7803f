#include "kernels/instances.h"
#include "kernels/transpose/cast.h"

namespace wavefit {
WF_CAST_KERNELS(WF_DEFINE_KERNEL)
}  // namespace wavefit
