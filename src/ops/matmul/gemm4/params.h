// What the host passes to the 4-bit GEMM kernels.
#pragma once

#include "arch/tensor_map.h"
#include "core/matrix.h"
#include "formats/bnb4.h"
#include "ops/matmul/common/epilogue.h"
#include "ops/matmul/gemm4/config.h"
#include "ops/matmul/gemm4/row_alignment.h"

namespace wavefit {

// out[m, n] = a[m, k] x W + bias, where the weight is stored [n, k] if `transpose`, else [k, n].
struct Gemm4Operands {
  Matrix a;
  Weight4bit weight;
  Bias bias;
  Matrix out;
  int64_t m;
  int n;
  int k;
  FloatType type;  // of a and out
  bool transpose;
  Epilogue epilogue;
};

struct Gemm4Params : Gemm4Operands {
  Codebook codebook;
  int classes;              // alignment classes: see row_alignment.h
  bool vector_activations;  // rows of `a` are contiguous and start on 16 bytes
};

// The weight's rows are those of each expert in turn, and `ends` divides the tokens among them.
struct Gemm4Experts {
  const int32_t* ends;  // null if there are no experts
  int count;
  int rows;
  int64_t bias_stride;
};

struct Gemm4TileParams : Gemm4Params {
  TileSchedule schedule;
  float* partials;  // [splits, m, n] or UnalignedPartials; null if no kernel reduces them
  Gemm4Experts experts;
};

struct Gemm4WgmmaParams : Gemm4TileParams {
  TensorMap weight_map;
  TensorMap activation_map;
};

// A row of a weight's map is one weight row from each alignment class.
struct Gemm4UnalignedParams : Gemm4WgmmaParams {
  TensorMap longer_classes_map;  // for classes with one more row; it ends with the weight
  int shift_step;                // of ShiftedTokens
};

// One of the weights of a merged launch. No tile has rows of two, except that with SwiGLU a tile
// has the same rows of gate and of up.
struct MergedWeight {
  Weight4bit weight;
  Bias bias;
  int n;
  int first_tile;    // among the launch's row tiles
  int first_column;  // of the result
};

template <class Base>
struct Merged : Base {
  MergedWeight weights[kMaxMerged];
  bool gated;    // the result is SwiGLU of the first two
  int up_table;  // where the second one's scale table lies in shared memory

  [[nodiscard]] WF_HOST_DEVICE int weight_of(int row_tile) const {
    return (row_tile >= weights[1].first_tile ? 1 : 0) +
           (row_tile >= weights[2].first_tile ? 1 : 0);
  }
};

struct Gemm4MergedWgmmaParams : Merged<Gemm4WgmmaParams> {
  TensorMap weight_maps[kMaxMerged];
};

template <class Params>
concept MergedParams = requires(Params p) { p.gated; };

struct ShiftTokensParams {
  Matrix a;
  int tokens;
  int k;
  ShiftedTokens shifted;
  void* copies;
};

}  // namespace wavefit
