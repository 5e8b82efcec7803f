// RMSNorm and SwiGLU.
#include "api/boundary.h"
#include "api/eight_bit.h"
#include "backends/devices.h"
#include "ops/norm/launch.h"

namespace wavefit {
namespace {

struct RowArguments {
  const wavefit_tensor* x;
  const wavefit_tensor* factor;
  const wavefit_tensor* out;
  const wavefit_tensor* scales;
};

void run_row_op(RowOp op, const RowArguments& given, float eps,
                const wavefit_row_options& options) {
  const bool is_norm = op == RowOp::kRmsNorm;
  const char* name = is_norm ? "x" : "gate";
  const wavefit_device device = required(given.x, name).device;
  const CheckedTensor x = check_tensor(given.x, name, device, name);
  const CheckedTensor factor = check_tensor(given.factor, is_norm ? "weight" : "up", device, name);
  const CheckedTensor out = check_tensor(given.out, "out", device, name);
  if (x.view.rank == 0 || x.shape.sizes.back() > kMaxRowLength)
    refuse(name, " has shape ", x.shape, ", but needs a last axis of at most 2^30");
  require_eps(eps);
  const Shape leading = {x.shape.sizes.first(x.view.rank - 1)};
  require_shape(factor, is_norm ? Shape{x.shape.sizes.last(1)} : x.shape);
  require_shape(out, x.shape);
  require_distinct_elements(out);
  RowOperands operands = {.op = op,
                          .type = x.float_type(),
                          .x = as_matrix(x),
                          .factor = as_matrix(factor),
                          .out = as_matrix(out),
                          .scales = nullptr,
                          .format = {},
                          .eps = eps,
                          .rows = element_count(leading),
                          .columns = static_cast<int>(x.shape.sizes.back())};
  require_dtype(factor, x.view.dtype, is_norm ? " like x" : " like gate");
  if (is_norm) operands.factor.row_stride = 0;

  Footprint written[] = {out.footprint, {"scales"}};
  if (given.scales == nullptr) {
    require_dtype(out, x.view.dtype, ", since there are no scales");
  } else {
    operands.format = format_of(type8_of(out, true));
    const CheckedTensor scales = check_tensor(given.scales, "scales", device, name);
    auto sizes = std::to_array(x.view.sizes);
    sizes[x.view.rank - 1] = 1;
    require_shape(scales, {{sizes.data(), x.shape.sizes.size()}});
    require_dtype(scales, WAVEFIT_FP32, "");
    require_contiguous(scales);
    operands.scales = static_cast<float*>(scales.view.data);
    written[1] = scales.footprint;
  }
  const Footprint read[] = {x.footprint, factor.footprint};
  require_all_apart(written, read);
  run_rows(find_gpu(device), operands, options.prefetch, {options.stream, read, written});
}

}  // namespace
}  // namespace wavefit

using namespace wavefit;

wavefit_status wavefit_rms_norm(const wavefit_tensor* x, const wavefit_tensor* weight, float eps,
                                const wavefit_tensor* out, const wavefit_tensor* scales,
                                const wavefit_row_options* options) {
  return guarded(
      [&] { run_row_op(RowOp::kRmsNorm, {x, weight, out, scales}, eps, read_options(options)); });
}

wavefit_status wavefit_swiglu(const wavefit_tensor* gate, const wavefit_tensor* up,
                              const wavefit_tensor* out, const wavefit_tensor* scales,
                              const wavefit_row_options* options) {
  return guarded(
      [&] { run_row_op(RowOp::kSwiglu, {gate, up, out, scales}, 0.0F, read_options(options)); });
}
