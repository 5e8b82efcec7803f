#include "ops/matmul/common/problem.h"

#include <numeric>
#include <utility>

#include "core/arithmetic.h"

namespace wavefit {
namespace {

// Main loops hold a stride's bytes in 32 bits, and TMA a batch stride's in 40.
constexpr int64_t kMaxLeadingStride = int64_t{1} << 30;
constexpr int64_t kMaxBatchStride = int64_t{1} << 39;

// A stride along an axis of one element never counts.
OperandForm layout_of(const MatrixStack& operand, int rows, int element_bytes,
                      const Matmul& matmul) {
  const int vector = 16 / element_bytes;
  if (matmul.k == 0) return {};
  const int k = matmul.k;
  const int batches = operand.batch_stride == 0 ? 1 : matmul.batches;
  const auto form = [&](Major major, int outer, int length, int64_t inner) {
    const int64_t stride = outer > 1 ? leading_stride(operand, major) : vector;
    const int64_t batch_stride = batches > 1 ? operand.batch_stride : 0;
    const bool usable = (inner == 1 || length == 1) && stride > 0 && stride < kMaxLeadingStride &&
                        batch_stride >= 0 && batch_stride < kMaxBatchStride;
    const bool aligned = is_aligned(operand.data, 16) && (stride | batch_stride) % vector == 0;
    const bool far = usable && !aligned &&
                     batch_stride > (INT32_MAX - 1024 - int64_t{length}) / max(batches - 1, 1);
    return OperandForm{.major = usable ? major : Major::kNeither,
                       .aligned = usable && aligned,
                       .batches = batches,
                       .far_batches = far};
  };
  const OperandForm k_major = form(Major::kK, rows, k, operand.column_stride);
  if (element_bytes == 1) return k_major;
  const OperandForm mn_major = form(Major::kMN, k, rows, operand.row_stride);
  if (k_major.aligned || mn_major.major == Major::kNeither) return k_major;
  return mn_major.aligned || k_major.major == Major::kNeither || rows > k ? mn_major : k_major;
}

OperandForm form_of(const MatrixStack& operand, const Encoding& encoding, int rows,
                    const ScaledMatmul& matmul) {
  OperandForm form = encoding.preshuffled
                         ? OperandForm{.batches = matmul.batches, .preshuffled = true}
                         : layout_of(operand, rows, size_of(encoding.type), matmul);
  form.type = encoding.type;
  form.row_shift = encoding.row_shift;
  form.one_k_scale = matmul.scale_kind == ScaleKind::kBlocks && encoding.scales.column_stride == 0;
  return form;
}

OperandForm weight_form(const Matmul& matmul, const QuantizedWeight& weight) {
  const Major major = matmul.mma_a.column_stride == 1 ? Major::kK : Major::kMN;
  if (weight.packed) return {major, true, matmul.batches, element_type(matmul.type)};
  const int64_t stored_row = leading_stride(matmul.mma_a, major);
  const int length = major == Major::kK ? matmul.k : matmul.m;
  return {major,
          is_aligned(weight.bnb.packed, kChunkBytes) &&
              (stored_row | length) % kChunkElements == 0 && stored_row < kMaxLeadingStride,
          matmul.batches, element_type(matmul.type)};
}

}  // namespace

GemmProblem GemmProblem::transposed() const {
  GemmProblem other = *this;
  std::swap(other.m, other.n);
  std::swap(other.mma_a, other.mma_b);
  other.out_is_row_major = !out_is_row_major;
  other.ragged = wavefit::transposed(ragged);
  if (other.list) {
    std::swap(other.list->m_divisor, other.list->n_divisor);
    std::swap(other.list->m, other.list->n);
  }
  return other;
}

int GemmProblem::m_divisor() const {
  if (ragged == Ragged::kM) return 1;
  return list ? list->m_divisor : m;
}

int GemmProblem::n_divisor() const { return transposed().m_divisor(); }

int GemmProblem::k_divisor() const {
  if (ragged == Ragged::kK) return 1;
  return list ? list->k_divisor : k;
}

int64_t GemmProblem::max_tiles(int tile_m, int tile_n) const {
  const int64_t tiles_m = ceil_div(m, tile_m);
  const int64_t tiles_n = ceil_div(n, tile_n);
  if (ragged == Ragged::kM) return min(tiles_m + batches, m) * tiles_n;
  if (ragged == Ragged::kN) return tiles_m * min(tiles_n + batches, n);
  if (!list) return tiles_m * tiles_n * batches;
  // The most that rounding up to whole tiles adds to an entry.
  const int64_t more_rows = tile_m - std::gcd(list->m_divisor, tile_m);
  const int64_t more_columns = tile_n - std::gcd(list->n_divisor, tile_n);
  const int64_t padded = list->outputs + more_rows * list->n + more_columns * list->m +
                         more_rows * more_columns * batches;
  return min(padded / (int64_t{tile_m} * tile_n), tiles_m * tiles_n * batches);
}

GemmProblem problem_of(const ScaledMatmul& matmul, GemmOptions options,
                       const QuantizedWeight* weight) {
  // An empty weight has no bytes to decode, and is as good as an empty 16-bit operand.
  const bool four_bit = weight != nullptr && !weight->is_empty();
  // Only FP8 with per-row scales gains from it, as those are applied after the main loop.
  // Its error grows with K, and would pass the manual's limit beyond this.
  constexpr int kMaxFastK = 28672;
  options.fast_accum &= matmul.scale_kind == ScaleKind::kPerRow &&
                        matmul.a_encoding.type != ElementType::kInt8 && matmul.k <= kMaxFastK;
  GemmProblem problem = {.m = matmul.m,
                         .n = matmul.n,
                         .k = matmul.k,
                         .batches = matmul.batches,
                         .type = matmul.type,
                         .mma_a = four_bit
                                      ? weight_form(matmul, *weight)
                                      : form_of(matmul.mma_a, matmul.a_encoding, matmul.m, matmul),
                         .mma_b = form_of(matmul.mma_b, matmul.b_encoding, matmul.n, matmul),
                         .out_is_row_major = matmul.out_is_row_major(),
                         .accumulate = matmul.epilogue.accumulate,
                         .ragged = matmul.ragged,
                         .format = {},
                         .packed = {},
                         .options = options,
                         .list = {},
                         .scale_kind = matmul.scale_kind};
  if (four_bit && weight->packed) problem.packed = weight->packed->format;
  if (four_bit && !weight->packed) problem.format = weight->bnb.format();
  const auto copy_if_mn_major = [](OperandForm& form) {
    if (!form.mn_major()) return;
    form.major = Major::kNeither;
    form.aligned = false;
  };
  // No grouped loop takes MN-major tokens with a preshuffled weight.
  if (problem.is_preshuffled() && problem.is_grouped()) {
    copy_if_mn_major(problem.mma_a);
    copy_if_mn_major(problem.mma_b);
  }
  // A single token is never MN-major, and would go to a loop that rounds the weight otherwise.
  if (four_bit && options.batch_invariant) copy_if_mn_major(problem.mma_b);
  return problem;
}

int64_t leading_stride(const MatrixStack& operand, Major major) {
  return major == Major::kMN ? operand.column_stride : operand.row_stride;
}

}  // namespace wavefit
