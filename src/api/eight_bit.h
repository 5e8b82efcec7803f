// The parts of the 8-bit operations that other entry points share.
#pragma once

#include "api/tensors.h"
#include "ops/quantize/launch.h"

namespace wavefit {

// Takes the last two axes as a matrix, and the rest as a stack of them. It has no memory yet.
FloatMatrices as_matrices(Shape shape, FloatType type, size_t least_rank, const char* name);

Scaling checked_scaling(int32_t scaling);

// The rank that a scaling needs.
size_t least_rank(Scaling scaling);

Type8 type8_of(const CheckedTensor& tensor, bool takes_int8);

// One call, checked and planned. It refers to its arguments.
class Quantize8Call {
 public:
  // `static_scales` may be given with WAVEFIT_PER_ROW.
  Quantize8Call(const wavefit_tensor* a, int32_t scaling, const wavefit_tensor* out,
                const wavefit_tensor* scales, const wavefit_quantize_8bit_options& options,
                const wavefit_tensor* static_scales = nullptr);

  [[nodiscard]] size_t workspace_bytes() const { return plan_.workspace_bytes(); }
  [[nodiscard]] std::span<const Footprint> inputs() const { return inputs_; }
  void run() const;

 private:
  [[nodiscard]] Quantize8Problem problem() const;
  void take_static_scales(const CheckedTensor& given);
  void check_scales() const;

  wavefit_quantize_8bit_options options_;
  CheckedTensor a_;
  CheckedTensor out_;
  CheckedTensor scales_;
  Scaling scaling_;
  FloatMatrices matrices_;
  Gpu* gpu_;
  std::array<Footprint, 2> inputs_;
  StaticScales static_scales_{};
  Quantize8Plan plan_;
};

}  // namespace wavefit
