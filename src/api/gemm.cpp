// The dense GEMM: broadcasts its batches, and joins their axes where the strides allow.
#include <array>

#include "api/boundary.h"
#include "api/matmul_call.h"
#include "api/matmul_checks.h"
#include "api/workspace_query.h"

namespace wavefit {
namespace {

// An axis of the result other than its columns, and each operand's stride along it.
struct Axis {
  int64_t size = 1;
  int64_t a = 0;
  int64_t b = 0;
  int64_t bias = 0;
  int64_t out = 0;

  // Takes in the next axis outwards, if one set of strides reaches both.
  bool absorb(const Axis& outer) {
    if (size == 1) {
      *this = outer;
      return true;
    }
    if (outer.a != a * size || outer.b != b * size || outer.bias != bias * size ||
        outer.out != out * size)
      return false;
    size *= outer.size;
    return true;
  }
};

int64_t size_from_end(const CheckedTensor& tensor, int axis) {
  const std::span<const int64_t> sizes = tensor.shape.sizes;
  return std::ssize(sizes) < -axis ? 1 : sizes.end()[axis];
}

// One call, checked and planned.
class GemmCall : public MatmulCall {
 public:
  GemmCall(const wavefit_tensor* a_view, const wavefit_tensor* b_view,
           const wavefit_tensor* bias_view, const wavefit_tensor* out_view,
           const wavefit_gemm_options& options)
      : MatmulCall(options), options_(options) {
    const wavefit_device device = required(a_view, "a").device;
    const CheckedTensor a = check_tensor(a_view, "a", device, "a");
    const CheckedTensor b = check_tensor(b_view, "b", device, "a");
    const FloatType type = operand_type(a.view.dtype, "a");
    require_dtype(b, a.view.dtype, " like a");
    std::array<int64_t, WAVEFIT_MAX_RANK> sizes{};
    const Shape shape = result_shape(a, b, sizes);
    const CheckedTensor out = check_tensor(out_view, "out", device, "a");
    require_shape(out, shape);
    require_distinct_elements(out);
    const CheckedTensor bias = bias_view == nullptr ? CheckedTensor{kAbsent, {}, 0, 0, {"bias"}}
                                                    : check_tensor(bias_view, "bias", device, "a");
    require_broadcast(bias, shape);

    take_axes(a, b, bias, out, type);
    matmul_.out_type = out.float_type();
    if (bias_view != nullptr) matmul_.bias_type = bias.float_type();
    matmul_.epilogue = epilogue_of(options_);
    inputs_ = {a.footprint, b.footprint, bias.footprint};
    out_ = out.footprint;

    MatmulProblem problem = operands_.problem(MatmulOp::kGemm, gemm_options(options_));
    for (const Axis& axis : loops()) {
      problem.mma_a.aligned &= axis.a % 8 == 0;
      problem.mma_b.aligned &= axis.b % 8 == 0;
    }
    plan(device, problem);
  }

  void run_batches() const {
    int64_t count = 1;
    for (const Axis& axis : loops()) count *= axis.size;
    run_each(count, [&](int64_t index) { return MatmulOperands{matmul_at(index), {}}; });
  }

 private:
  static constexpr wavefit_tensor kAbsent = {};

  // A vector stands for one row of `a` or one column of `b`, and the result lacks that axis.
  Shape result_shape(const CheckedTensor& a, const CheckedTensor& b,
                     std::array<int64_t, WAVEFIT_MAX_RANK>& sizes) {
    for (const CheckedTensor* operand : {&a, &b}) {
      if (operand->view.rank == 0)
        refuse(operand->footprint.name, " has shape [], but must have at least one axis");
    }
    has_rows_ = a.view.rank > 1;
    has_columns_ = b.view.rank > 1;
    sizes_ = {size_from_end(a, -2), has_columns_ ? size_from_end(b, -1) : 1, size_from_end(a, -1)};
    require_k(a.shape, b.shape, "b");
    size_t rank = 0;
    for (int axis = -max(a.view.rank, b.view.rank); axis < -2; ++axis) {
      const int64_t of_a = size_from_end(a, axis);
      const int64_t of_b = size_from_end(b, axis);
      if (of_a != of_b && of_a != 1 && of_b != 1) {
        refuse("b has shape ", b.shape, ", but its leading axes must broadcast with those of a, ",
               "which has shape ", a.shape);
      }
      sizes[rank++] = of_a == 1 ? of_b : of_a;
    }
    return finish_shape(sizes, rank);
  }

  Shape finish_shape(std::array<int64_t, WAVEFIT_MAX_RANK>& sizes, size_t rank) {
    sizes_.batches =
        element_count(checked_shape(sizes.data(), static_cast<int>(rank), "the batch"));
    check_matmul_sizes(sizes_);
    if (has_rows_) sizes[rank++] = sizes_.m;
    if (has_columns_) sizes[rank++] = sizes_.n;
    return {{sizes.data(), rank}};
  }

  // Batches that share `b` become more rows. Of the axes that are left, the kernels take the
  // longest, and the host loops over the others.
  void take_axes(const CheckedTensor& a, const CheckedTensor& b, const CheckedTensor& bias,
                 const CheckedTensor& out, FloatType type) {
    if (out.count == 0) {
      matmul_ = sized_matmul(sizes_, type);
      return;
    }
    int next = has_columns_ ? -2 : -1;  // the axis of `out`
    Axis rows;
    if (has_rows_) {
      rows = {sizes_.m, stride_from_end(a, -2), 0, stride_from_end(bias, next),
              stride_from_end(out, next)};
      --next;
    }
    for (int axis = -3; next >= -out.view.rank; --axis, --next) {
      const Axis batch = {size_from_end(out, next), stride_from_end(a, axis),
                          stride_from_end(b, axis), stride_from_end(bias, next),
                          stride_from_end(out, next)};
      if (batch.size == 1) continue;
      if (batch.b == 0 && rows.size * batch.size <= kMaxExtent && rows.absorb(batch)) continue;
      if (loop_count_ == 0 || !loops_[loop_count_ - 1].absorb(batch)) loops_[loop_count_++] = batch;
    }
    Axis batches;
    if (loop_count_ > 0) {
      Axis& longest =
          *std::ranges::max_element(loops_.begin(), loops_.begin() + loop_count_, {}, &Axis::size);
      batches = longest;
      longest = loops_[--loop_count_];
    }
    const auto column_stride = [&](const CheckedTensor& tensor) {
      return has_columns_ ? stride_from_end(tensor, -1) : 0;
    };
    matmul_ = sized_matmul({rows.size, sizes_.n, sizes_.k, batches.size}, type);
    matmul_.mma_a = {a.view.data, batches.a, rows.a, stride_from_end(a, -1)};
    matmul_.mma_b = {b.view.data, batches.b, column_stride(b),
                     stride_from_end(b, has_columns_ ? -2 : -1)};
    matmul_.bias = {bias.view.data, batches.bias, rows.bias, column_stride(bias)};
    matmul_.out = {out.view.data, batches.out, rows.out, column_stride(out)};
  }

  [[nodiscard]] std::span<const Axis> loops() const { return {loops_.data(), loop_count_}; }

  [[nodiscard]] Matmul matmul_at(int64_t index) const {
    Matmul matmul = matmul_;
    for (const Axis& axis : loops()) {
      const int64_t position = index % axis.size;
      index /= axis.size;
      matmul.mma_a.advance(position * axis.a, matmul.type);
      matmul.mma_b.advance(position * axis.b, matmul.type);
      matmul.bias.advance(position * axis.bias, matmul.bias_type);
      matmul.out.advance(position * axis.out, matmul.out_type);
    }
    return matmul;
  }

  wavefit_gemm_options options_;
  MatmulSizes sizes_{};
  bool has_rows_ = true;
  bool has_columns_ = true;
  ScaledMatmul& matmul_ = operands_.matmul;
  std::array<Axis, WAVEFIT_MAX_RANK> loops_;
  size_t loop_count_ = 0;
};

}  // namespace
}  // namespace wavefit

using namespace wavefit;

wavefit_status wavefit_gemm_workspace(const wavefit_tensor* a, const wavefit_tensor* b,
                                      const wavefit_tensor* bias, const wavefit_tensor* out,
                                      const wavefit_gemm_options* options, size_t* bytes) {
  return query_workspace(bytes, [&](Placeholders& shaped) {
    return GemmCall(shaped(a), shaped(b), shaped(bias), shaped(out), read_options(options));
  });
}

wavefit_status wavefit_gemm(const wavefit_tensor* a, const wavefit_tensor* b,
                            const wavefit_tensor* bias, const wavefit_tensor* out,
                            const wavefit_gemm_options* options) {
  return guarded([&] { GemmCall(a, b, bias, out, read_options(options)).run_batches(); });
}
