#include "backends/launch_fp32_gemm.h"

namespace wavefit {

Fp32Launches::Fp32Launches(Gpu& gpu, const Fp32Plan& plan, const Product& product,
                           const Weight4bit& weight, void* workspace, const Submission& submission)
    : gpu_(gpu),
      plan_(plan),
      submission_(submission),
      params_{.product = product,
              .weight = weight,
              .codebook = codebook(weight.code),
              .addend = product.out,
              .maxima = static_cast<uint32_t*>(workspace),
              .parts = plan.find_scales ? plan.find_scales->grid.x : 0} {
  if (plan.addend_bytes == 0) return;
  const int64_t batch_stride =
      product.ragged == Ragged::kNone ? int64_t{product.rows} * product.columns : 0;
  params_.addend = {static_cast<char*>(workspace) + plan.maxima_bytes, batch_stride, 1,
                    product.rows};
}

void Fp32Launches::launch_before() const {
  if (plan_.find_scales) gpu_.launch(*plan_.find_scales, params_, submission_);
  if (plan_.addend_bytes == 0) return;
  // With no K and no bias, the kernel only copies its addend.
  Fp32GemmParams copy = params_;
  std::swap(copy.addend, copy.product.out);
  copy.product.depth = 0;
  copy.product.bias = {};
  gpu_.launch(plan_.multiply, copy, submission_);
}

void Fp32Launches::launch_after() const { gpu_.launch(plan_.multiply, params_, submission_); }

}  // namespace wavefit
