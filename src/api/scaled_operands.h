// The checks of a scaled GEMM's weight, types and scales, which the dense and grouped forms
// share.
#pragma once

#include "api/tensors.h"
#include "ops/matmul/common/matmul.h"

namespace wavefit {

// Refuses all but the 16-bit and 8-bit number types.
ElementType checked_element_type(int32_t dtype, const char* name);
int32_t dtype_of(ElementType type);

struct CheckedWeight {
  wavefit_tensor view;  // [N, K] or [G, N, K]
  MatrixStack stack;
  ElementType type;
  bool preshuffled;
  Footprint footprint;

  [[nodiscard]] Shape shape() const { return {{view.sizes, static_cast<size_t>(view.rank)}}; }
  [[nodiscard]] int64_t batches() const { return view.rank == 3 ? view.sizes[0] : 1; }
  [[nodiscard]] int64_t n() const { return view.sizes[view.rank - 2]; }
  [[nodiscard]] int64_t k() const { return view.sizes[view.rank - 1]; }
};

// The strides of a preshuffled stack of such matrices.
MatrixStack preshuffled_stack(void* data, int64_t rows, int64_t k, ElementType type);

// Reads only the sizes and the type.
int64_t preshuffled_bytes(const wavefit_tensor& logical);

// The weight must be on `device`, which is that of the argument `device_owner`.
CheckedWeight check_weight(const wavefit_scaled_weight* weight, wavefit_device device,
                           const char* device_owner);

// Refuses int8 accumulators that might overflow, and makes a GEMM with K = 0 a plain one.
void check_k(ScaledMatmul& matmul);

// Gives `encoding` the scales of a stack of weights whose inputs will be rounded to suit them.
ScaleKind take_weight_scales(Encoding& encoding, const CheckedWeight& weight,
                             const CheckedTensor& scales);

// Gives `matmul`, which has its sizes and A, the weight and both encodings. Returns
// the footprints of the two scales.
std::array<Footprint, 2> take_scaled_operands(ScaledMatmul& matmul, const CheckedTensor& a,
                                              const CheckedWeight& weight,
                                              const wavefit_tensor* scale_a,
                                              const wavefit_tensor* scale_b);

}  // namespace wavefit
