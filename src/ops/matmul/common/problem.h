// What a planner needs to know of a GEMM: all but its addresses.
#pragma once

#include <optional>

#include "arch/arch.h"
#include "ops/matmul/common/matmul.h"
#include "tuning/table.h"

namespace wavefit {

// An operand's contiguous axis. An 8-bit one is never kMN, so that its copy is K-major.
enum class Major : uint8_t { kK, kMN, kNeither };

struct OperandForm {
  Major major = Major::kK;
  bool aligned = true;  // it starts on 16 bytes, and its other strides are multiples of that
  int batches = 1;      // 1 if all batches share it
  ElementType type = ElementType::kBf16;  // of a 4-bit weight, the one that it is decoded to
  bool preshuffled = false;               // and so aligned and K-major
  bool far_batches = false;  // it is not aligned, and its batches span 2^31 elements or nearly
  uint8_t row_shift = 0;     // of its scales
  bool one_k_scale = false;  // among block scales, its own are the same all along K

  [[nodiscard]] bool mn_major() const { return major == Major::kMN; }
  bool operator==(const OperandForm&) const = default;
};

// What the caller asks for, beyond the result.
struct GemmOptions {
  bool batch_invariant = false;  // no split-K, so the accumulation order is the same for any M
  bool always_check = false;     // bounds checks even where the shape needs none
  bool fast_accum = false;       // FP8 may accumulate in the matrix units' own precision

  bool operator==(const GemmOptions&) const = default;
};

// A list's entries, in brief. The problem's own sizes are then the largest along each axis, and its
// batches are the count of entries.
struct ListSizes {
  int m_divisor = 0;  // the greatest that all entries have
  int n_divisor = 0;
  int k_divisor = 0;
  int64_t m = 0;  // of all entries together
  int64_t n = 0;
  int64_t outputs = 0;

  bool operator==(const ListSizes&) const = default;
};

struct GemmProblem {
  int m = 0;
  int n = 0;
  int k = 0;
  int batches = 1;
  FloatType type = FloatType::kBf16;  // of 16-bit operands
  OperandForm mma_a;
  OperandForm mma_b;
  bool out_is_row_major = true;
  bool accumulate = false;
  Ragged ragged = Ragged::kNone;
  // Of mma_a, if that has 4 bits. It is aligned if it starts on 16 bytes and its stored rows are
  // whole chunks.
  std::optional<WeightFormat> format;
  std::optional<PackedFormat> packed;  // instead, if it is packed
  GemmOptions options;
  std::optional<ListSizes> list;
  ScaleKind scale_kind = ScaleKind::kNone;

  bool operator==(const GemmProblem&) const = default;

  [[nodiscard]] GemmProblem transposed() const;

  [[nodiscard]] bool is_4_bit() const { return format || packed; }  // or packed int8
  [[nodiscard]] bool is_8_bit() const { return scale_kind != ScaleKind::kNone; }
  [[nodiscard]] bool is_preshuffled() const { return mma_a.preshuffled || mma_b.preshuffled; }

  // Whether its tiles come from the group scheduler, which has no split-K.
  [[nodiscard]] bool is_grouped() const { return ragged != Ragged::kNone || list.has_value(); }

  // What the size along an axis is a multiple of in every batch, as far as the host knows.
  [[nodiscard]] int m_divisor() const;
  [[nodiscard]] int n_divisor() const;
  [[nodiscard]] int k_divisor() const;

  // An upper bound for any offsets. It includes the tiles past the last offset.
  [[nodiscard]] int64_t max_tiles(int tile_m, int tile_n) const;
};

// The entry point of the C interface that a problem came through.
enum class MatmulOp : uint8_t { kGemm, kGemm4, kGrouped, kScaled };

// Adds what the router and the other kernels need to what the main loops do.
struct MatmulProblem : GemmProblem {
  MatmulOp op = MatmulOp::kGemm;
  FloatType out_type = FloatType::kBf16;
  bool has_bias = false;  // only with act-order, since no other plan depends on it
  // The rest are only for a 4-bit weight.
  bool transpose = true;        // it is stored [N, K]
  bool aligned_weight = false;  // its packed bytes start on 16
  bool vector_activations =
      false;                // rows of `a` are contiguous, do not overlap and start on 16 bytes
  int extra_workgroup = 0;  // 1 or -1 overrides Arch::resonates

  bool operator==(const MatmulProblem&) const = default;
};

// `weight` is mma_a if that has 4 bits, and else null.
GemmProblem problem_of(const ScaledMatmul& matmul, GemmOptions options,
                       const QuantizedWeight* weight = nullptr);

// The leading dimension, in elements.
int64_t leading_stride(const MatrixStack& operand, Major major);

const char* tuning_op(const GemmProblem& problem);
TuningKey tuning_key(const GemmProblem& problem, const Arch& arch);

}  // namespace wavefit
