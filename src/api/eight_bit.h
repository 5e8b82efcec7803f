// The checks of the 8-bit operations that calls and wavefit_plan_create share.
#pragma once

#include "api/tensors.h"
#include "ops/common/float_matrices.h"

namespace wavefit {

// Takes the last two axes as a matrix, and the rest as a stack of them. It has no memory yet.
FloatMatrices as_matrices(Shape shape, FloatType type, size_t least_rank, const char* name);

Scaling checked_scaling(int32_t scaling);

// The rank that a scaling needs.
size_t least_rank(Scaling scaling);

Type8 type8_of(const CheckedTensor& tensor, bool takes_int8);

}  // namespace wavefit
