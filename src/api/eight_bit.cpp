#include "api/eight_bit.h"

#include "api/boundary.h"
#include "api/explain.h"
#include "api/workspace_query.h"
#include "backends/devices.h"
#include "ops/quantize/launch.h"
#include "ops/transpose/launch.h"

namespace wavefit {
namespace {

using Sizes = std::array<int64_t, WAVEFIT_MAX_RANK>;

Sizes sizes_of(const CheckedTensor& tensor) { return std::to_array(tensor.view.sizes); }

// A contiguous input, and a contiguous 8-bit output of its shape.
FloatMatrices rounded_matrices(const CheckedTensor& in, const CheckedTensor& out, size_t least_rank,
                               bool takes_int8) {
  FloatMatrices matrices = as_matrices(in.shape, in.float_type(), least_rank, in.footprint.name);
  matrices.bytes = in.bytes();
  matrices.target = type8_of(out, takes_int8);
  require_contiguous(in);
  require_shape(out, in.shape);
  require_contiguous(out);
  return matrices;
}

void require_one_float(const CheckedTensor& tensor) {
  require_dtype(tensor, WAVEFIT_FP32, "");
  if (tensor.count != 1)
    refuse(tensor.footprint.name, " has shape ", tensor.shape, ", but must have one element");
}

void cast_transpose(const wavefit_tensor* x_view, const wavefit_tensor* scale_view,
                    const wavefit_tensor* y_view, const wavefit_tensor* y_t_view,
                    const wavefit_tensor* amax_view, void* stream) {
  const wavefit_device device = required(x_view, "x").device;
  const bool host_scale =
      required(scale_view, "scale").device.type == WAVEFIT_CPU && device.type != WAVEFIT_CPU;
  const CheckedTensor x = check_tensor(x_view, "x", device, "x");
  const CheckedTensor scale =
      check_tensor(scale_view, "scale", host_scale ? scale_view->device : device, "x");
  const CheckedTensor y = check_tensor(y_view, "y", device, "x");
  const CheckedTensor y_t = check_tensor(y_t_view, "y_t", device, "x");
  const CheckedTensor amax = check_tensor(amax_view, "amax", device, "x");
  const FloatMatrices matrices = rounded_matrices(x, y, 2, false);
  Sizes swapped = sizes_of(x);
  std::swap(swapped[x.view.rank - 2], swapped[x.view.rank - 1]);
  require_shape(y_t, {{swapped.data(), x.shape.sizes.size()}});
  require_dtype(y_t, y.view.dtype, " like y");
  require_contiguous(y_t);
  require_one_float(scale);
  require_one_float(amax);
  const Footprint read[] = {x.footprint, scale.footprint};
  const Footprint written[] = {y.footprint, y_t.footprint, amax.footprint};
  require_all_apart(written, read);

  const auto* scale_address = static_cast<const float*>(scale.view.data);
  const CastTransposeOperands operands = {matrices,
                                          host_scale ? nullptr : scale_address,
                                          host_scale ? *scale_address : 0.0F,
                                          static_cast<uint8_t*>(y.view.data),
                                          static_cast<uint8_t*>(y_t.view.data),
                                          static_cast<float*>(amax.view.data)};
  const CastTransposeProblem problem = {matrices.count,
                                        matrices.rows,
                                        matrices.columns,
                                        matrices.type,
                                        min(alignment_of(x.view.data), alignment_of(y.view.data)),
                                        alignment_of(y_t.view.data),
                                        static_cast<int>(y.footprint.begin % kHaloBytes)};
  Gpu* gpu = find_gpu(device);
  if (logging_plans())
    log_plan("cast_transpose", x.shape, x.view.dtype, arch_of(gpu),
             explain_cast_transpose(problem, arch_of(gpu)));
  wavefit::cast_transpose(gpu, problem, operands, {stream, read, written});
}

}  // namespace

Quantize8Call::Quantize8Call(const wavefit_tensor* a, int32_t scaling, const wavefit_tensor* out,
                             const wavefit_tensor* scales,
                             const wavefit_quantize_8bit_options& options,
                             const wavefit_tensor* static_scales)
    : options_(options),
      a_(check_tensor(a, "a", required(a, "a").device, "a")),
      out_(check_tensor(out, "out", a->device, "a")),
      scales_(check_tensor(scales, "scales", a->device, "a")),
      scaling_(checked_scaling(scaling)),
      matrices_(rounded_matrices(a_, out_, least_rank(scaling_), true)),
      gpu_(find_gpu(a->device)),
      inputs_{a_.footprint} {
  if (static_scales != nullptr)
    take_static_scales(check_tensor(static_scales, "scale_a", a->device, "a"));
  plan_ = plan_quantize8(problem(), arch_of(gpu_));
  check_scales();
}

void Quantize8Call::run() const {
  const CheckedWorkspace workspace = check_workspace(options_.workspace, plan_.workspace_bytes());
  const Footprint written[] = {out_.footprint, scales_.footprint, workspace.footprint};
  require_all_apart(written, inputs_);
  if (logging_plans())
    log_plan("quantize8", a_.shape, a_.view.dtype, arch_of(gpu_),
             explain_quantize8(problem(), arch_of(gpu_)));
  const Quantize8Operands operands = {matrices_, scaling_, static_cast<uint8_t*>(out_.view.data),
                                      static_cast<float*>(scales_.view.data), static_scales_};
  quantize8(gpu_, plan_, operands, workspace.data, {options_.stream, inputs_, written});
}

Quantize8Problem Quantize8Call::problem() const {
  return {matrices_.count, matrices_.rows, matrices_.columns,
          matrices_.type,  scaling_,       static_scales_.data != nullptr};
}

void Quantize8Call::take_static_scales(const CheckedTensor& given) {
  const Shape rows = {a_.shape.sizes.first(a_.view.rank - 1)};
  if (given.count != 1 && given.shape != scales_.shape && given.shape != rows) {
    refuse("scale_a has shape ", given.shape, ", but for an a that is still to quantise it ",
           "must have one element, or shape ", scales_.shape);
  }
  require_dtype(given, WAVEFIT_FP32, "");
  require_contiguous(given);
  static_scales_ = {static_cast<const float*>(given.view.data), given.count != 1};
  inputs_[1] = given.footprint;
}

void Quantize8Call::check_scales() const {
  if (scaling_ == Scaling::kTensor) {
    require_one_float(scales_);
    return;
  }
  Sizes sizes = sizes_of(a_);
  sizes[a_.view.rank - 1] = plan_.grid.across;
  if (scaling_ == Scaling::kBlock128x128) sizes[a_.view.rank - 2] = plan_.grid.down;
  require_shape(scales_, {{sizes.data(), a_.shape.sizes.size()}});
  require_dtype(scales_, WAVEFIT_FP32, "");
  require_contiguous(scales_);
}

Type8 type8_of(const CheckedTensor& tensor, bool takes_int8) {
  switch (tensor.view.dtype) {
    case WAVEFIT_E4M3FN: return Type8::kE4m3fn;
    case WAVEFIT_E5M2: return Type8::kE5m2;
    case WAVEFIT_E4M3FNUZ: return Type8::kE4m3fnuz;
    case WAVEFIT_E5M2FNUZ: return Type8::kE5m2fnuz;
    default: break;
  }
  if (takes_int8 && tensor.view.dtype == WAVEFIT_INT8) return Type8::kInt8;
  fail(WAVEFIT_INVALID_TYPE, tensor.footprint.name, " is ", dtype_name(tensor.view.dtype),
       ", but must be an FP8 type", takes_int8 ? " or int8" : "");
}

FloatMatrices as_matrices(Shape shape, FloatType type, size_t least_rank, const char* name) {
  const size_t rank = shape.sizes.size();
  if (rank < least_rank)
    refuse(name, " has shape ", shape, ", but needs at least ", least_rank,
           least_rank == 1 ? " axis" : " axes");
  if (element_count(shape) > kMaxTransposeElements)
    refuse(name, " has shape ", shape, ", but the limit is 2^38 elements");
  return {.bytes = {},
          .count = element_count({shape.sizes.first(rank - min(rank, 2))}),
          .rows = rank >= 2 ? shape.sizes[rank - 2] : 1,
          .columns = rank >= 1 ? shape.sizes[rank - 1] : 1,
          .type = type,
          .target = {}};
}

Scaling checked_scaling(int32_t scaling) {
  switch (scaling) {
    case WAVEFIT_PER_TENSOR: return Scaling::kTensor;
    case WAVEFIT_PER_ROW: return Scaling::kRow;
    case WAVEFIT_PER_1X128: return Scaling::kBlock1x128;
    case WAVEFIT_PER_128X128: return Scaling::kBlock128x128;
    default: refuse("scaling is ", scaling, ", but must be a wavefit_scaling");
  }
}

size_t least_rank(Scaling scaling) {
  if (scaling == Scaling::kTensor) return 0;
  return scaling == Scaling::kBlock128x128 ? 2 : 1;
}

}  // namespace wavefit

using namespace wavefit;

wavefit_status wavefit_cast_transpose(const wavefit_tensor* x, const wavefit_tensor* scale,
                                      const wavefit_tensor* y, const wavefit_tensor* y_t,
                                      const wavefit_tensor* amax,
                                      const wavefit_cast_transpose_options* options) {
  return guarded([&] { cast_transpose(x, scale, y, y_t, amax, read_options(options).stream); });
}

wavefit_status wavefit_quantize_8bit_workspace(const wavefit_tensor* a, int32_t scaling,
                                               const wavefit_tensor* out,
                                               const wavefit_tensor* scales,
                                               const wavefit_quantize_8bit_options* options,
                                               size_t* bytes) {
  return query_workspace(bytes, [&](Placeholders& shaped) {
    return Quantize8Call(shaped(a), scaling, shaped(out), shaped(scales), read_options(options));
  });
}

wavefit_status wavefit_quantize_8bit(const wavefit_tensor* a, int32_t scaling,
                                     const wavefit_tensor* out, const wavefit_tensor* scales,
                                     const wavefit_quantize_8bit_options* options) {
  return guarded([&] { Quantize8Call(a, scaling, out, scales, read_options(options)).run(); });
}
