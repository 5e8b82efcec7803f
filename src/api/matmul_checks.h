// The checks that the dense, grouped and list GEMMs share.
#pragma once

#include "api/tensors.h"
#include "ops/matmul/common/problem.h"

namespace wavefit {

// The sizes of one call, in the caller's terms.
struct MatmulSizes {
  int64_t m;
  int64_t n;
  int64_t k;
  int64_t batches = 1;
  Ragged ragged = Ragged::kNone;
};

void check_gemm4_sizes(int64_t m, int64_t n, int64_t k);
void check_group_count(int64_t groups);
void check_matmul_sizes(const MatmulSizes& sizes);

// The outputs of one batch, or of all groups along M or N, as they count towards the limit.
int64_t padded_outputs(const MatmulSizes& sizes);

// The last axis of `a` must match the rows of `b`, or its one axis.
void require_k(Shape a, Shape b, const char* b_name);

// A GEMM of these sizes, which must be within the limits, with no operands yet.
Matmul sized_matmul(const MatmulSizes& sizes, FloatType type);

// Refuses all but bf16 and fp16.
FloatType operand_type(int32_t dtype, const char* name);

// Takes 8-bit types too, for which it gives bf16.
FloatType widened_type(int32_t dtype, const char* name);

// The stride along an axis counted from the end, where -1 is the last. It is 0 if the tensor lacks
// that axis, or has one element along it, or none at all.
int64_t stride_from_end(const CheckedTensor& tensor, int axis);

// A tensor of two or three axes.
MatrixStack as_stack(const CheckedTensor& tensor);

// Joins all axes but the last into rows.
MatrixStack as_rows(const CheckedTensor& tensor);

// A GEMM of a[..., K] by a 4-bit weight of this shape, with only A filled in.
Matmul linear_matmul(const CheckedTensor& a, Shape stored, bool transpose);

// The rows of `out`, which must be like `a` but for a last size of `n`.
MatrixStack linear_result(const CheckedTensor& a, int64_t n, const CheckedTensor& out);

// One of [N], before any swap of the operands.
void set_bias(Matmul& matmul, const CheckedTensor& bias);

// Refuses a bias that does not broadcast to `shape`.
void require_broadcast(const CheckedTensor& bias, Shape shape);

template <class Options>
GemmOptions gemm_options(const Options& given) {
  GemmOptions options = {given.batch_invariant != 0, given.always_check != 0};
  if constexpr (requires { given.fast_accum; }) options.fast_accum = given.fast_accum != 0;
  return options;
}

template <class Options>
Epilogue epilogue_of(const Options& options) {
  Epilogue epilogue = {};
  if constexpr (requires { options.accumulate; }) epilogue.accumulate = options.accumulate != 0;
  return epilogue;
}

// What wavefit_plan_create is asked for "gemm", "gemm4", "grouped" or "scaled".
MatmulProblem described_problem(const wavefit_problem& problem);

}  // namespace wavefit
