// The grouped GEMM, of 16-bit operands or with 4-bit, 8-bit or preshuffled experts.
#include "api/boundary.h"
#include "api/matmul_call.h"
#include "api/matmul_checks.h"
#include "api/quantized_input.h"
#include "api/scaled_operands.h"
#include "api/weight4.h"
#include "api/workspace_query.h"

namespace wavefit {
namespace {

void require_matrices(Shape shape, const char* name) {
  if (shape.sizes.size() != 2 && shape.sizes.size() != 3)
    refuse(name, " has shape ", shape, ", but must have two or three axes");
}

// The arguments that all entry points have.
struct GroupedArguments {
  const wavefit_tensor* a;
  const wavefit_tensor* offs;
  const wavefit_tensor* bias;
  const wavefit_tensor* out;
};

// One call, checked and planned.
class GroupedCall : public MatmulCall {
 public:
  GroupedCall(const GroupedArguments& arguments, const wavefit_tensor* b_view,
              const wavefit_grouped_gemm_options& options)
      : MatmulCall(options), options_(options), device_(required(arguments.a, "a").device) {
    const CheckedTensor a = checked(arguments.a, "a");
    const CheckedTensor b = checked(b_view, "b");
    const FloatType type = operand_type(a.view.dtype, "a");
    require_dtype(b, a.view.dtype, " like a");
    require_matrices(b.shape, "b");
    take_operands(arguments, a, type, b.shape);
    matmul_.mma_b = as_stack(b).transposed();
    inputs_[3] = b.footprint;
    plan(device_, operands_.problem(MatmulOp::kGrouped, gemm_options(options_)));
  }

  GroupedCall(const GroupedArguments& arguments, const wavefit_weight_4bit* weight_view,
              const wavefit_grouped_gemm_options& options)
      : MatmulCall(options), options_(options), device_owner_("the weight") {
    const CheckedWeight4 weight = check_weight4(weight_view);
    device_ = weight.view.device;
    if (weight.view.rank != 3)
      refuse("weight has shape ", weight.shape(), ", but must have three axes");
    const bool transpose = options_.untransposed == 0;
    const int64_t* stored = weight.view.sizes;
    const int64_t as_b[] = {stored[0], stored[transpose ? 2 : 1], stored[transpose ? 1 : 2]};
    b_name_ = transpose ? "the transposed weight" : "the weight";
    const CheckedTensor a = checked(arguments.a, "a");
    take_operands(arguments, a, a.float_type(), {as_b});
    operands_.take_weight(weight.operand, transpose);
    std::ranges::copy(weight.footprints, inputs_.begin() + 3);
    plan(device_, operands_.problem(MatmulOp::kGrouped, gemm_options(options_)));
  }

  GroupedCall(const GroupedArguments& arguments, const wavefit_scaled_weight* weight_view,
              const wavefit_tensor* scale_a, const wavefit_tensor* scale_b,
              const wavefit_scaled_gemm_options& given)
      : MatmulCall(given),
        device_(required(arguments.a, "a").device),
        b_name_("the transposed weight") {
    options_.accumulate = given.accumulate;
    const CheckedTensor a = checked(arguments.a, "a");
    const CheckedWeight weight = check_weight(weight_view, device_, "a");
    if (weight.view.rank != 3)
      refuse("the weight has shape ", weight.shape(), ", but must have three axes");
    const int64_t as_b[] = {weight.batches(), weight.k(), weight.n()};
    take_operands(arguments, a, widened_type(a.view.dtype, "a"), {as_b});
    inputs_[3] = weight.footprint;
    std::ranges::copy(take_scaled_operands(matmul_, a, weight, scale_a, scale_b),
                      inputs_.begin() + 4);
    plan(device_, operands_.problem(MatmulOp::kGrouped, gemm_options(given)));
  }

 private:
  [[nodiscard]] CheckedTensor checked(const wavefit_tensor* tensor, const char* name) const {
    return check_tensor(tensor, name, device_, device_owner_);
  }

  // All but B, of which only the shape is needed.
  void take_operands(const GroupedArguments& arguments, const CheckedTensor& a, FloatType type,
                     Shape b) {
    require_matrices(a.shape, "a");
    const bool a_grouped = a.view.rank == 3;
    const bool b_grouped = b.sizes.size() == 3;
    sizes_ = {.m = a.shape.sizes.last(2)[0],
              .n = b.sizes.back(),
              .k = a.shape.sizes.back(),
              .batches = b_grouped ? b.sizes[0] : a.shape.sizes[0],
              .ragged = a_grouped ? (b_grouped ? Ragged::kNone : Ragged::kN)
                                  : (b_grouped ? Ragged::kM : Ragged::kK)};
    require_k(a.shape, b, b_name_);
    if (a_grouped && a.shape.sizes[0] != sizes_.batches) {
      refuse(b_name_, " has shape ", b, ", but must have ", a.shape.sizes[0],
             " groups, since a has shape ", a.shape);
    }
    const int32_t* ends = take_offsets(arguments.offs);
    check_group_count(sizes_.batches);
    check_matmul_sizes(sizes_);

    const CheckedTensor out = checked(arguments.out, "out");
    const int64_t shape[] = {sizes_.batches, sizes_.m, sizes_.n};
    require_shape(out, {std::span(shape).last(a_grouped == b_grouped ? 3 : 2)});
    require_distinct_elements(out);
    matmul_ = sized_matmul(sizes_, type);
    matmul_.mma_a = as_stack(a);
    matmul_.out = as_stack(out);
    matmul_.out_type = out.float_type();
    matmul_.ends = ends;
    matmul_.epilogue = epilogue_of(options_);
    if (arguments.bias != nullptr) take_group_bias(checked(arguments.bias, "bias"));
    if (sizes_.batches == 0 && out.count > 0 && !matmul_.epilogue.accumulate) become_zero_fill();
    inputs_[0] = a.footprint;
    out_ = out.footprint;
  }

  const int32_t* take_offsets(const wavefit_tensor* view) {
    if (sizes_.ragged == Ragged::kNone) {
      if (view != nullptr)
        refuse("offs is given, but operands that both have three axes take none");
      return nullptr;
    }
    if (view == nullptr) refuse("offs is missing, but an operand of two axes needs it");
    const CheckedTensor offs = checked(view, "offs");
    require_dtype(offs, WAVEFIT_INT32, "");
    if (sizes_.ragged == Ragged::kK) sizes_.batches = offs.count;
    require_shape(offs, {{&sizes_.batches, 1}});
    require_contiguous(offs);
    inputs_[1] = offs.footprint;
    return static_cast<const int32_t*>(offs.view.data);
  }

  void take_group_bias(const CheckedTensor& bias) {
    const bool by_rows = sizes_.ragged == Ragged::kN && bias.view.rank == 2;
    const int64_t shared[] = {sizes_.n};
    const int64_t each[] = {sizes_.batches, sizes_.ragged == Ragged::kN ? sizes_.m : sizes_.n};
    if (bias.shape != Shape{shared} && bias.shape != Shape{each}) {
      refuse("bias has shape ", bias.shape, ", but must have shape ", Shape{each}, " or ",
             Shape{shared});
    }
    const int64_t step = stride_from_end(bias, -1);
    matmul_.bias = {bias.view.data, stride_from_end(bias, -2), by_rows ? step : 0,
                    by_rows ? 0 : step};
    matmul_.bias_type = bias.float_type();
    inputs_[2] = bias.footprint;
  }

  // With no groups, all of the result lies past the last offset.
  void become_zero_fill() {
    matmul_.ragged = Ragged::kNone;
    matmul_.batches = 1;
    matmul_.k = 0;
    matmul_.bias = {};
  }

  wavefit_grouped_gemm_options options_{};
  wavefit_device device_{};
  const char* device_owner_ = "a";
  const char* b_name_ = "b";
  MatmulSizes sizes_{};
  ScaledMatmul& matmul_ = operands_.matmul;
};

auto grouped_gemm_8bit(const Gemm8Arguments& arguments,
                       const wavefit_scaled_gemm_options* options) {
  return Gemm8Call(arguments, read_options(options),
                   [](const Gemm8Arguments& given, const QuantizedInput& input) {
                     return GroupedCall({&input.a, given.offs, given.bias, given.out}, given.weight,
                                        &input.scales, given.scale_b, input.gemm_options);
                   });
}

}  // namespace
}  // namespace wavefit

using namespace wavefit;

wavefit_status wavefit_grouped_gemm_workspace(const wavefit_tensor* a, const wavefit_tensor* b,
                                              const wavefit_tensor* offs,
                                              const wavefit_tensor* bias, const wavefit_tensor* out,
                                              const wavefit_grouped_gemm_options* options,
                                              size_t* bytes) {
  return query_workspace(bytes, [&](Placeholders& shaped) {
    return GroupedCall({shaped(a), shaped(offs), shaped(bias), shaped(out)}, shaped(b),
                       read_options(options));
  });
}

wavefit_status wavefit_grouped_gemm(const wavefit_tensor* a, const wavefit_tensor* b,
                                    const wavefit_tensor* offs, const wavefit_tensor* bias,
                                    const wavefit_tensor* out,
                                    const wavefit_grouped_gemm_options* options) {
  return guarded([&] { GroupedCall({a, offs, bias, out}, b, read_options(options)).run(); });
}

wavefit_status wavefit_grouped_gemm_4bit_workspace(
    const wavefit_tensor* a, const wavefit_weight_4bit* weight, const wavefit_tensor* offs,
    const wavefit_tensor* bias, const wavefit_tensor* out,
    const wavefit_grouped_gemm_options* options, size_t* bytes) {
  return query_workspace(bytes, [&](Placeholders& shaped) {
    return GroupedCall({shaped(a), shaped(offs), shaped(bias), shaped(out)}, shaped(weight),
                       read_options(options));
  });
}

wavefit_status wavefit_grouped_gemm_4bit(const wavefit_tensor* a, const wavefit_weight_4bit* weight,
                                         const wavefit_tensor* offs, const wavefit_tensor* bias,
                                         const wavefit_tensor* out,
                                         const wavefit_grouped_gemm_options* options) {
  return guarded([&] { GroupedCall({a, offs, bias, out}, weight, read_options(options)).run(); });
}

wavefit_status wavefit_grouped_scaled_gemm_workspace(
    const wavefit_tensor* a, const wavefit_scaled_weight* weight, const wavefit_tensor* scale_a,
    const wavefit_tensor* scale_b, const wavefit_tensor* offs, const wavefit_tensor* bias,
    const wavefit_tensor* out, const wavefit_scaled_gemm_options* options, size_t* bytes) {
  return query_workspace(bytes, [&](Placeholders& shaped) {
    return GroupedCall({shaped(a), shaped(offs), shaped(bias), shaped(out)}, shaped(weight),
                       shaped(scale_a), shaped(scale_b), read_options(options));
  });
}

wavefit_status wavefit_grouped_scaled_gemm(
    const wavefit_tensor* a, const wavefit_scaled_weight* weight, const wavefit_tensor* scale_a,
    const wavefit_tensor* scale_b, const wavefit_tensor* offs, const wavefit_tensor* bias,
    const wavefit_tensor* out, const wavefit_scaled_gemm_options* options) {
  return guarded([&] {
    GroupedCall({a, offs, bias, out}, weight, scale_a, scale_b, read_options(options)).run();
  });
}

wavefit_status wavefit_grouped_gemm_8bit_workspace(
    const wavefit_tensor* a, const wavefit_scaled_weight* weight, const wavefit_tensor* scale_a,
    const wavefit_tensor* scale_b, const wavefit_tensor* offs, const wavefit_tensor* bias,
    const wavefit_tensor* out, const wavefit_scaled_gemm_options* options, size_t* bytes) {
  return query_workspace(bytes, [&](Placeholders& shaped) {
    return grouped_gemm_8bit({shaped(a), shaped(weight), shaped(scale_a), shaped(scale_b),
                              shaped(offs), shaped(bias), shaped(out)},
                             options);
  });
}

wavefit_status wavefit_grouped_gemm_8bit(const wavefit_tensor* a,
                                         const wavefit_scaled_weight* weight,
                                         const wavefit_tensor* scale_a,
                                         const wavefit_tensor* scale_b, const wavefit_tensor* offs,
                                         const wavefit_tensor* bias, const wavefit_tensor* out,
                                         const wavefit_scaled_gemm_options* options) {
  return guarded(
      [&] { grouped_gemm_8bit({a, weight, scale_a, scale_b, offs, bias, out}, options).run(); });
}
