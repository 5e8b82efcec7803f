#include "kernels/instances.h"
#include "kernels/quantize/dequantize4.h"
#include "kernels/quantize/nest_scales.h"
#include "kernels/quantize/quantize4.h"
#include "kernels/quantize/quantize8.h"

namespace wavefit {
WF_QUANTIZE_KERNELS(WF_DEFINE_KERNEL)
}  // namespace wavefit
