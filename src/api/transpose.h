// The checks of a permutation, which calls and wavefit_plan_create share.
#pragma once

#include "api/tensors.h"
#include "ops/transpose/permutation.h"

namespace wavefit {

// A transpose of a tensor with these sizes and strides. With 4 bits they count bytes.
struct TransposeRequest {
  Shape shape;
  const int64_t* strides;
  const int32_t* perm;  // null swaps the last two axes
  int element_bytes;
  int bits;  // 0 for the element's own
  int in_alignment;
  int out_alignment;
};

struct CheckedTranspose {
  Permutation permutation;
  std::array<int64_t, WAVEFIT_MAX_RANK> out_sizes;
};

CheckedTranspose check_transpose(const TransposeRequest& request);

}  // namespace wavefit
