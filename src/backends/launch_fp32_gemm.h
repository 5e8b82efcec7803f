#pragma once

#include "backends/gpu.h"
#include "kernels/gemm/params.h"
#include "plan/gemm_fp32.h"

namespace wavefit {

// The launches of an Fp32Plan, which lie on both sides of a main loop's.
class Fp32Launches {
 public:
  Fp32Launches(Gpu& gpu, const Fp32Plan& plan, const Product& product, const Weight4bit& weight,
               void* workspace, const Submission& submission);

  void launch_before() const;
  void launch_after() const;

 private:
  Gpu& gpu_;
  const Fp32Plan& plan_;
  const Submission& submission_;
  Fp32GemmParams params_;
};

}  // namespace wavefit
