#include "api/scaled_operands.h"

#include <utility>

#include "api/boundary.h"
#include "api/matmul_checks.h"
#include "formats/preshuffle.h"

namespace wavefit {
namespace {

// In the order of ElementType.
constexpr int32_t kDtypes[] = {WAVEFIT_BF16,     WAVEFIT_FP16,     WAVEFIT_E4M3FN, WAVEFIT_E5M2,
                               WAVEFIT_E4M3FNUZ, WAVEFIT_E5M2FNUZ, WAVEFIT_INT8};

void require_pair(ElementType a, ElementType weight) {
  if (a == weight || (is_ocp_fp8(a) && is_ocp_fp8(weight)) || (is_fnuz(a) && is_fnuz(weight)))
    return;
  const bool both_fp8 = (is_fnuz(a) || is_ocp_fp8(a)) && (is_fnuz(weight) || is_ocp_fp8(weight));
  fail(WAVEFIT_INVALID_TYPE, "a is ", name_of(a), " and the weight is ", name_of(weight),
       both_fp8 ? ", but OCP and fnuz formats cannot be mixed; to_fnuz converts e4m3fn exactly"
                : ", but they must be of one type, or both FP8");
}

// An operand's shape, with other sizes for its last two axes.
class ScaleShape {
 public:
  ScaleShape(Shape operand, int64_t rows, int64_t blocks) : rank_(operand.sizes.size()) {
    std::ranges::copy(operand.sizes, sizes_.begin());
    sizes_[rank_ - 1] = blocks;
    if (rank_ > 1) sizes_[rank_ - 2] = rows;
  }

  [[nodiscard]] Shape shape() const { return {{sizes_.data(), rank_}}; }

 private:
  std::array<int64_t, WAVEFIT_MAX_RANK> sizes_{};
  size_t rank_;
};

struct Scales {
  MatrixStack stack;
  bool by_blocks;
  bool per_row;
};

// With `stacked`, the first of an operand's three axes is its groups. Otherwise all of its axes but
// the last are rows. A block has `block_rows` of those.
Scales scales_of(const CheckedTensor& scales, Shape operand, bool stacked, int block_rows) {
  require_dtype(scales, WAVEFIT_FP32, "");
  if (scales.count == 1) return {{scales.view.data, 0, 0, 0}, false, false};
  const size_t rank = operand.sizes.size();
  const int64_t rows = rank > 1 ? operand.sizes[rank - 2] : 1;
  const ScaleShape each_row(operand, rows, 1);
  const ScaleShape each_block(operand, ceil_div(rows, block_rows),
                              ceil_div(operand.sizes.back(), kScaleBlock));
  const ScaleShape each_group(operand, 1, 1);

  // An axis of one element at the end may be left out, and so may two after the groups.
  wavefit_tensor view = scales.view;
  const auto fits = [&](const ScaleShape& full, size_t optional_axes) {
    return scales.shape == full.shape() ||
           (optional_axes > 0 &&
            scales.shape == Shape{full.shape().sizes.first(rank - optional_axes)});
  };
  const bool by_groups = stacked && fits(each_group, 2);
  const bool per_row = !by_groups && fits(each_row, 1);
  if (!by_groups && !per_row && !fits(each_block, 0)) {
    refuse(scales.footprint.name, " has shape ", scales.shape, ", but for an operand of ", operand,
           " it must have one element, or shape ", each_row.shape(), " or ", each_block.shape());
  }
  std::fill(view.sizes + view.rank, view.sizes + rank, 1);
  view.rank = static_cast<int32_t>(rank);
  const CheckedTensor full = {view, {{view.sizes, rank}}, scales.count, 4, scales.footprint};
  MatrixStack stack = as_stack(full);
  if (!stacked && rank > 2) {
    const bool one_row = element_count({operand.sizes.first(rank - 1)}) == 1;
    stack = {view.data, 0, one_row ? 0 : as_matrix(full).row_stride, stack.column_stride};
  }
  return {stack, !by_groups && !per_row, per_row};
}

void check_int8_k(ElementType type, ScaleKind kind, int64_t k) {
  if (type == ElementType::kInt8 && kind == ScaleKind::kPerRow && k > kMaxInt8K) {
    refuse("K is ", k, ", but without block scales the limit for int8 is ", kMaxInt8K,
           ", so that no sum can overflow");
  }
}

}  // namespace

ElementType checked_element_type(int32_t dtype, const char* name) {
  const auto* found = std::ranges::find(kDtypes, dtype);
  if (found != std::end(kDtypes)) return static_cast<ElementType>(found - kDtypes);
  element_bytes(dtype, name);
  fail(WAVEFIT_INVALID_TYPE, name, " is ", dtype_name(dtype),
       ", but must be an FP8 type, int8, bf16 or fp16");
}

int32_t dtype_of(ElementType type) { return kDtypes[static_cast<int>(type)]; }

MatrixStack preshuffled_stack(void* data, int64_t rows, int64_t k, ElementType type) {
  const int64_t pitch = preshuffle::pitch(k, size_of(type)) / size_of(type);
  return {data, preshuffle::padded_rows(rows) * pitch, pitch, 1};
}

int64_t preshuffled_bytes(const wavefit_tensor& logical) {
  const Shape shape = checked_shape(logical.sizes, logical.rank, "the weight");
  if (logical.rank != 2 && logical.rank != 3)
    refuse("the weight has shape ", shape, ", but must be [N, K] or [G, N, K]");
  const ElementType type = checked_element_type(logical.dtype, "the weight");
  const std::span<const int64_t> matrix = shape.sizes.last(2);
  return (logical.rank == 3 ? logical.sizes[0] : 1) * size_of(type) *
         preshuffled_stack(nullptr, matrix[0], matrix[1], type).batch_stride;
}

CheckedWeight check_weight(const wavefit_scaled_weight* weight, wavefit_device device,
                           const char* device_owner) {
  wavefit_scaled_weight given = read_sized(weight, "weight");
  if (given.layout != WAVEFIT_PLAIN && given.layout != WAVEFIT_PRESHUFFLED_V1) {
    refuse("the weight's layout is ", given.layout, ", but wavefit ", wavefit_version(),
           " knows only 0 (plain) and 1 (preshuffled)");
  }
  const bool preshuffled = given.layout != WAVEFIT_PLAIN;
  const int64_t bytes = preshuffled_bytes(given.tensor);
  if (preshuffled) std::ranges::fill(given.tensor.strides, 0);
  const CheckedTensor tensor = check_tensor(&given.tensor, "the weight", device, device_owner);
  CheckedWeight checked = {given.tensor, as_stack(tensor),
                           checked_element_type(given.tensor.dtype, "the weight"), preshuffled,
                           tensor.footprint};
  if (!preshuffled || bytes == 0) return checked;

  void* data = given.tensor.data;
  if (std::cmp_less(given.bytes, bytes)) {
    refuse("the weight has ", given.bytes, " bytes, but a preshuffled one of shape ", tensor.shape,
           " needs ", bytes);
  }
  if (!is_aligned(data, preshuffle::kVectorBytes))
    refuse("the weight is at ", data, ", but a preshuffled one must be aligned to 16 bytes");
  checked.stack = preshuffled_stack(data, checked.n(), checked.k(), checked.type);
  checked.footprint = footprint(data, bytes, "the weight");
  return checked;
}

void check_k(ScaledMatmul& matmul) {
  check_int8_k(matmul.a_encoding.type, matmul.scale_kind, matmul.k);
  if (matmul.k == 0) matmul = static_cast<const Matmul&>(matmul);
}

ScaleKind take_weight_scales(Encoding& encoding, const CheckedWeight& weight,
                             const CheckedTensor& scales) {
  const Scales own = scales_of(scales, weight.shape(), true, kScaleBlock);
  const ScaleKind kind = own.by_blocks ? ScaleKind::kBlocks : ScaleKind::kPerRow;
  check_int8_k(weight.type, kind, weight.k());
  encoding.scales = own.stack;
  encoding.row_shift = own.by_blocks ? kScaleBlockShift : 0;
  return kind;
}

std::array<Footprint, 2> take_scaled_operands(ScaledMatmul& matmul, const CheckedTensor& a,
                                              const CheckedWeight& weight,
                                              const wavefit_tensor* scale_a,
                                              const wavefit_tensor* scale_b) {
  const ElementType type = checked_element_type(a.view.dtype, "a");
  require_pair(type, weight.type);
  matmul.mma_b = weight.stack;
  matmul.a_encoding = {{}, type, 0, false};
  matmul.b_encoding = {{}, weight.type, 0, weight.preshuffled};
  const bool scaled = size_of(type) == 1;
  for (const auto& [scale, name] : {std::pair(scale_a, "scale_a"), std::pair(scale_b, "scale_b")}) {
    if (scaled && scale == nullptr)
      refuse(name, " is missing, but ", name_of(type), " operands need scales");
    if (!scaled && scale != nullptr) refuse(name, " is given, but 16-bit operands take no scales");
  }
  if (!scaled) {
    check_k(matmul);
    return {};
  }

  const CheckedTensor of_a = check_tensor(scale_a, "scale_a", a.view.device, "a");
  const CheckedTensor of_b = check_tensor(scale_b, "scale_b", a.view.device, "a");
  const bool has_groups = weight.view.rank == 3;
  const Scales mma_a = scales_of(of_a, a.shape, has_groups && a.view.rank == 3, 1);
  const Scales mma_b = scales_of(of_b, weight.shape(), has_groups, kScaleBlock);
  if (mma_a.by_blocks && mma_b.per_row && matmul.k > 0) {
    refuse("scale_b has shape ", of_b.shape, ", but since scale_a has one for each 1x128 block, ",
           "it must have one for each 128x128 block, or one element");
  }
  const bool by_blocks = mma_a.by_blocks || mma_b.by_blocks;
  matmul.a_encoding.scales = mma_a.stack;
  matmul.b_encoding.scales = mma_b.stack;
  matmul.b_encoding.row_shift = by_blocks ? kScaleBlockShift : 0;
  matmul.scale_kind = by_blocks ? ScaleKind::kBlocks : ScaleKind::kPerRow;
  check_k(matmul);
  return {of_a.footprint, of_b.footprint};
}

}  // namespace wavefit
