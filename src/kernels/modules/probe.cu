#include "kernels/instances.h"
#include "kernels/probe/read.h"

namespace wavefit {
WF_PROBE_KERNELS(WF_DEFINE_KERNEL)
}  // namespace wavefit
