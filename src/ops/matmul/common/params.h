// What the host passes to the kernels of the GEMM family.
#pragma once

#include "core/matrix.h"
#include "ops/common/tiles.h"
#include "ops/matmul/common/matmul.h"
#include "ops/matmul/common/schedule.h"

namespace wavefit {

struct GemmParams {
  Matmul matmul;  // with a list, only its count of batches and what all entries share
  GemmSchedule schedule;
  float* partials;     // [splits, split_tiles, a tile laid out like the output]
  const Matmul* list;  // on the device, with one batch in each entry; or null
  Weight4bit weight;   // mma_a, for the kernels that decode it
  Codebook codebook;
  Encoding a_encoding;  // for the scaled kernels
  Encoding b_encoding;
  bool integer_partials;  // the partials are int32, and still to be scaled
};

// Copies rows of 8-bit or 16-bit elements to where each is contiguous and starts on 16 bytes.
struct RepackParams {
  MatrixStack from;
  MatrixStack to;
  int rows;
  int length;
  int64_t vectors;  // in all of `to`
  int element_bytes;
};

// Bytes that reach the device as a kernel's argument, which a captured graph keeps a copy of.
struct UploadParams {
  // A launch takes 4 KB of arguments, of which AMD's runtime needs 256 bytes.
  static constexpr int kMaxWords = 478;

  uint64_t* to;
  int64_t count;
  uint64_t words[kMaxWords];
};

// In both stacks, a row is contiguous.
template <class Weight>
struct DecodePanelParams {
  Weight weight;
  int64_t first;     // see QuantizedWeight::stack
  MatrixStack from;  // only its strides
  MatrixStack to;
  int rows;
  int length;
  FloatType type;
};

}  // namespace wavefit
