// The epilogue of every small-M kernel.
#pragma once

#include "ops/common/device/elements.h"
#include "ops/matmul/gemm4/params.h"

namespace wavefit {

// Stores the first `count` of a column's tokens, from `token` on.
template <class T, int Count>
WF_DEVICE void finish_column(const Gemm4Operands& p, const float (&acc)[Count], float bias,
                             int64_t token, int column, int count = Count) {
  T* first = p.out.at<T>(token, column);
  float values[1][Count];
  WF_UNROLL
  for (int i = 0; i < Count; ++i) values[0][i] = acc[i];
  p.epilogue.apply(
      values,
      [&](auto& each) {
        WF_UNROLL
        for (float& value : each[0]) value += bias;
      },
      [&](auto& each) {
        WF_UNROLL
        for (int i = 0; i < Count; ++i)
          each[0][i] += isa::to_float(isa::load_if<T>(i < count, first + i * p.out.row_stride));
      });
  WF_UNROLL
  for (int i = 0; i < Count; ++i, first += p.out.row_stride)
    isa::store_if(i < count, first, round_to<T>(values[0][i]));
}

}  // namespace wavefit
