// The grouped product, of 16-bit operands or with 4-bit, 8-bit or preshuffled experts.
#include <array>
#include <vector>

#include "api/boundary.h"
#include "api/explain.h"
#include "api/planned_product.h"
#include "api/products.h"
#include "api/scaled_operands.h"
#include "api/streamed_product.h"
#include "api/weight4.h"
#include "backends/devices.h"

namespace wavefit {
namespace {

void check_ends(std::span<const int32_t> ends, int length) {
  int32_t before = 0;
  for (size_t group = 0; group < ends.size(); before = ends[group++]) {
    if (ends[group] >= before && ends[group] <= length) continue;
    refuse("offs[", group, "] is ", ends[group], ", but must be from ", before,
           group == 0 ? "" : " (the offset before it)", " to ", length,
           " (the length of the ragged axis)");
  }
}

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
class GroupedCall {
 public:
  GroupedCall(const GroupedArguments& arguments, const wavefit_tensor* b_view,
              const wavefit_grouped_gemm_options* options)
      : options_(read_options(options)), device_(required(arguments.a, "a").device) {
    const CheckedTensor a = checked(arguments.a, "a");
    const CheckedTensor b = checked(b_view, "b");
    const FloatType type = operand_type(a.view.dtype, "a");
    require_dtype(b, a.view.dtype, " like a");
    require_matrices(b.shape, "b");
    take_product(arguments, a, type, b.shape);
    product_.right = as_stack(b).transposed();
    inputs_[3] = b.footprint;
    make_plan(wishes_of(options_), nullptr);
  }

  GroupedCall(const GroupedArguments& arguments, const wavefit_weight_4bit* weight_view,
              const wavefit_grouped_gemm_options* options)
      : options_(read_options(options)), device_owner_("the weight") {
    const CheckedWeight4 weight = check_weight4(weight_view);
    device_ = weight.view.device;
    if (weight.view.rank != 3)
      refuse("weight has shape ", weight.shape(), ", but must have three axes");
    const bool transpose = options_.untransposed == 0;
    const int64_t* stored = weight.view.sizes;
    const int64_t as_b[] = {stored[0], stored[transpose ? 2 : 1], stored[transpose ? 1 : 2]};
    b_name_ = transpose ? "the transposed weight" : "the weight";
    const CheckedTensor a = checked(arguments.a, "a");
    take_product(arguments, a, a.float_type(), {as_b});
    product_.right = weight_stack(product_.columns, product_.depth, transpose);
    product_ = product_.transposed();
    weight_ = weight.operand;
    std::ranges::copy(weight.footprints, inputs_.begin() + 3);
    // An empty weight has no bytes to decode, and is as good as an empty 16-bit operand.
    make_plan(wishes_of(options_), weight.operand.packed);
  }

  GroupedCall(const GroupedArguments& arguments, const wavefit_scaled_weight* weight_view,
              const wavefit_tensor* scale_a, const wavefit_tensor* scale_b,
              const wavefit_scaled_gemm_options* options)
      : device_(required(arguments.a, "a").device), b_name_("the transposed weight") {
    const wavefit_scaled_gemm_options given = read_options(options);
    options_.stream = given.stream;
    options_.workspace = given.workspace;
    options_.accumulate = given.accumulate;
    const CheckedTensor a = checked(arguments.a, "a");
    const CheckedWeight weight = check_weight(weight_view, device_, "a");
    if (weight.view.rank != 3)
      refuse("the weight has shape ", weight.shape(), ", but must have three axes");
    const int64_t as_b[] = {weight.batches(), weight.depth(), weight.lines()};
    take_product(arguments, a, widened_type(a.view.dtype, "a"), {as_b});
    inputs_[3] = weight.footprint;
    std::ranges::copy(take_scaled_operands(product_, a, weight, scale_a, scale_b),
                      inputs_.begin() + 4);
    make_plan(wishes_of(given), nullptr);
  }

  [[nodiscard]] size_t workspace_bytes() const { return plan().workspace_bytes; }

  void run() const {
    const CheckedWorkspace workspace = check_workspace(options_.workspace, plan());
    const Footprint written[] = {out_, workspace.footprint};
    require_all_apart(written, inputs_);
    check_offsets();
    const Submission submission = {options_.stream, inputs_, written};
    if (streamed_) return streamed_->run(workspace.data, submission);
    planned_.log("grouped");
    planned_.run(product_, &weight_, workspace.data, submission);
  }

 private:
  [[nodiscard]] const Plan& plan() const { return streamed_ ? streamed_->plan() : planned_.plan(); }

  [[nodiscard]] CheckedTensor checked(const wavefit_tensor* tensor, const char* name) const {
    return check_tensor(tensor, name, device_, device_owner_);
  }

  // All but the right operand, of which only the shape is needed.
  void take_product(const GroupedArguments& arguments, const CheckedTensor& a, FloatType type,
                    Shape b) {
    require_matrices(a.shape, "a");
    const bool a_grouped = a.view.rank == 3;
    const bool b_grouped = b.sizes.size() == 3;
    sizes_ = {.m = a.shape.sizes.last(2)[0],
              .n = b.sizes.back(),
              .k = a.shape.sizes.back(),
              .batches = b_grouped ? b.sizes[0] : a.shape.sizes[0],
              .ragged = a_grouped ? (b_grouped ? Ragged::kNone : Ragged::kColumns)
                                  : (b_grouped ? Ragged::kRows : Ragged::kDepth)};
    require_depth(a.shape, b, b_name_);
    if (a_grouped && a.shape.sizes[0] != sizes_.batches) {
      refuse(b_name_, " has shape ", b, ", but must have ", a.shape.sizes[0],
             " groups, since a has shape ", a.shape);
    }
    const int32_t* ends = take_offsets(arguments.offs);
    check_group_count(sizes_.batches);
    check_product_sizes(sizes_);

    const CheckedTensor out = checked(arguments.out, "out");
    const int64_t shape[] = {sizes_.batches, sizes_.m, sizes_.n};
    require_shape(out, {std::span(shape).last(a_grouped == b_grouped ? 3 : 2)});
    require_distinct_elements(out);
    product_ = sized_product(sizes_, type);
    product_.left = as_stack(a);
    product_.out = as_stack(out);
    product_.out_type = out.float_type();
    product_.ends = ends;
    product_.accumulate = options_.accumulate != 0;
    if (arguments.bias != nullptr) take_bias(checked(arguments.bias, "bias"));
    if (sizes_.batches == 0 && out.count > 0 && !product_.accumulate) become_zero_fill();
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
    if (sizes_.ragged == Ragged::kDepth) sizes_.batches = offs.count;
    require_shape(offs, {{&sizes_.batches, 1}});
    require_contiguous(offs);
    inputs_[1] = offs.footprint;
    return static_cast<const int32_t*>(offs.view.data);
  }

  void take_bias(const CheckedTensor& bias) {
    const bool by_rows = sizes_.ragged == Ragged::kColumns && bias.view.rank == 2;
    const int64_t shared[] = {sizes_.n};
    const int64_t each[] = {sizes_.batches,
                            sizes_.ragged == Ragged::kColumns ? sizes_.m : sizes_.n};
    if (bias.shape != Shape{shared} && bias.shape != Shape{each}) {
      refuse("bias has shape ", bias.shape, ", but must have shape ", Shape{each}, " or ",
             Shape{shared});
    }
    const int64_t step = stride_from_end(bias, -1);
    product_.bias = {bias.view.data, stride_from_end(bias, -2), by_rows ? step : 0,
                     by_rows ? 0 : step};
    product_.bias_type = bias.float_type();
    inputs_[2] = bias.footprint;
  }

  // With no groups, all of the result lies past the last offset.
  void become_zero_fill() {
    product_.ragged = Ragged::kNone;
    product_.batches = 1;
    product_.depth = 0;
    product_.bias = {};
  }

  void make_plan(GemmWishes wishes, const void* packed) {
    gpu_ = find_gpu(device_);
    const GemmProblem problem = problem_of(product_, wishes, packed);
    if (problem.four_bit) streamed_ = StreamedProduct::of_experts(gpu_, problem, product_, weight_);
    if (!streamed_) planned_ = {gpu_, problem, fp32_details(product_, weight_)};
  }

  // A GPU's offsets are read only on request, since that waits for its stream.
  void check_offsets() const {
    if (product_.ragged == Ragged::kNone || product_.batches == 0) return;
    const auto groups = static_cast<size_t>(product_.batches);
    if (gpu_ == nullptr) {
      check_ends({product_.ends, groups}, product_.ragged_length());
    } else if (is_switched_on("WAVEFIT_CHECK")) {
      std::vector<int32_t> ends(groups);
      if (gpu_->read_back(ends.data(), product_.ends, 4 * groups, options_.stream))
        check_ends(ends, product_.ragged_length());
    }
  }

  wavefit_grouped_gemm_options options_{};
  wavefit_device device_{};
  const char* device_owner_ = "a";
  const char* b_name_ = "b";
  ProductSizes sizes_{};
  ScaledProduct product_;
  Weight4bit weight_{};
  std::array<Footprint, 8> inputs_{};  // a, the offsets, the bias, then b, or a weight's parts
  Footprint out_{};
  Gpu* gpu_ = nullptr;
  PlannedProduct planned_;
  std::optional<StreamedProduct> streamed_;  // in place of that
};

}  // namespace
}  // namespace wavefit

using namespace wavefit;

wavefit_status wavefit_grouped_gemm_workspace(const wavefit_tensor* a, const wavefit_tensor* b,
                                              const wavefit_tensor* offs,
                                              const wavefit_tensor* bias, const wavefit_tensor* out,
                                              const wavefit_grouped_gemm_options* options,
                                              size_t* bytes) {
  return guarded([&] {
    required(bytes, "bytes") = GroupedCall({a, offs, bias, out}, b, options).workspace_bytes();
  });
}

wavefit_status wavefit_grouped_gemm(const wavefit_tensor* a, const wavefit_tensor* b,
                                    const wavefit_tensor* offs, const wavefit_tensor* bias,
                                    const wavefit_tensor* out,
                                    const wavefit_grouped_gemm_options* options) {
  return guarded([&] { GroupedCall({a, offs, bias, out}, b, options).run(); });
}

wavefit_status wavefit_grouped_gemm_4bit_workspace(
    const wavefit_tensor* a, const wavefit_weight_4bit* weight, const wavefit_tensor* offs,
    const wavefit_tensor* bias, const wavefit_tensor* out,
    const wavefit_grouped_gemm_options* options, size_t* bytes) {
  return guarded([&] {
    required(bytes, "bytes") = GroupedCall({a, offs, bias, out}, weight, options).workspace_bytes();
  });
}

wavefit_status wavefit_grouped_gemm_4bit(const wavefit_tensor* a, const wavefit_weight_4bit* weight,
                                         const wavefit_tensor* offs, const wavefit_tensor* bias,
                                         const wavefit_tensor* out,
                                         const wavefit_grouped_gemm_options* options) {
  return guarded([&] { GroupedCall({a, offs, bias, out}, weight, options).run(); });
}

wavefit_status wavefit_grouped_scaled_gemm_workspace(
    const wavefit_tensor* a, const wavefit_scaled_weight* weight, const wavefit_tensor* scale_a,
    const wavefit_tensor* scale_b, const wavefit_tensor* offs, const wavefit_tensor* bias,
    const wavefit_tensor* out, const wavefit_scaled_gemm_options* options, size_t* bytes) {
  return guarded([&] {
    required(bytes, "bytes") =
        GroupedCall({a, offs, bias, out}, weight, scale_a, scale_b, options).workspace_bytes();
  });
}

wavefit_status wavefit_grouped_scaled_gemm(
    const wavefit_tensor* a, const wavefit_scaled_weight* weight, const wavefit_tensor* scale_a,
    const wavefit_tensor* scale_b, const wavefit_tensor* offs, const wavefit_tensor* bias,
    const wavefit_tensor* out, const wavefit_scaled_gemm_options* options) {
  return guarded(
      [&] { GroupedCall({a, offs, bias, out}, weight, scale_a, scale_b, options).run(); });
}
