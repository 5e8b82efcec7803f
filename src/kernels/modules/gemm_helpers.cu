#include "kernels/gemm/decode_panel.h"
#include "kernels/gemm/fp32_gemm.h"
#include "kernels/gemm/join.h"
#include "kernels/gemm/repack.h"
#include "kernels/gemm/upload.h"
#include "kernels/gemm/weight_formats.h"
#include "kernels/instances.h"

namespace wavefit {
WF_GEMM_HELPER_KERNELS(WF_DEFINE_KERNEL)
}  // namespace wavefit
