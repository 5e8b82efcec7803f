#include "kernels/instances.h"
#include "kernels/transpose/gather.h"
#include "kernels/transpose/packed.h"

namespace wavefit {
WF_TRANSPOSE_KERNELS(WF_DEFINE_KERNEL)
}  // namespace wavefit
