
#include "api/boundary.h"
#include "api/explain.h"
#include "api/weight4.h"
#include "api/workspace_query.h"
#include "backends/devices.h"
#include "ops/pack/launch.h"
#include "ops/quantize/launch.h"

namespace wavefit {
namespace {

// A weight and the dense tensor on the other side of quantising or dequantising, both checked.
struct Codec4Call {
  CheckedWeight4 weight;
  CheckedTensor dense;
  FloatType type{};
  Gpu* gpu = nullptr;

  Codec4Call(const wavefit_weight_4bit* quantized, const wavefit_tensor* tensor, const char* name)
      : weight(check_weight4(quantized)),
        dense(check_tensor(tensor, name, weight.view.device, "the weight")) {
    require_shape(dense, weight.shape());
    type = dense.float_type();
    require_contiguous(dense);
    gpu = find_gpu(weight.view.device);
  }

  [[nodiscard]] const Arch& arch() const { return arch_of(gpu); }
  [[nodiscard]] Codec4Operands operands() const {
    return {dense.view.data, type, weight.operand.bnb};
  }
  [[nodiscard]] Codec4Problem problem() const {
    if (weight.operand.packed)
      refuse("weight.code is ", weight.view.code, ", but only NF4 and FP4 can be quantised to");
    return {dense.count, weight.view.block_size, type, weight.operand.bnb.nested()};
  }
};

void quantize(const Codec4Call& call, const wavefit_quantize_4bit_options& options) {
  const Plan plan = plan_quantize4(call.problem(), call.arch());
  const CheckedWorkspace workspace = check_workspace(options.workspace, plan.workspace_bytes());
  std::array<Footprint, 6> written = {workspace.footprint};
  std::ranges::copy(call.weight.footprints, written.begin() + 1);
  require_all_apart(written, {&call.dense.footprint, 1});
  if (logging_plans()) {
    log_plan("quantize4", call.dense.shape, call.dense.view.dtype, call.arch(),
             explain_quantize4(call.problem(), call.arch()));
  }
  quantize4(call.gpu, plan, call.operands(), workspace.data,
            {options.stream, {&call.dense.footprint, 1}, written});
}

void dequantize(const Codec4Call& call, const wavefit_dequantize_4bit_options& options) {
  require_apart(call.dense.footprint, call.weight.footprints);
  const Submission submission = {
      options.stream, call.weight.footprints, {&call.dense.footprint, 1}};
  if (const std::optional<PackedWeight>& packed = call.weight.operand.packed)
    return dequantize_packed(call.gpu, {*packed, call.dense.view.data, call.type}, submission);
  if (logging_plans()) {
    log_plan("dequantize4", call.dense.shape, call.dense.view.dtype, call.arch(),
             explain_dequantize4(call.problem(), call.arch()));
  }
  dequantize4(call.gpu, plan_dequantize4(call.problem(), call.arch()), call.operands(), submission);
}

}  // namespace
}  // namespace wavefit

using namespace wavefit;

wavefit_status wavefit_quantize_4bit_workspace(const wavefit_tensor* w,
                                               const wavefit_weight_4bit* weight,
                                               const wavefit_quantize_4bit_options* options,
                                               size_t* bytes) {
  return guarded([&] {
    read_options(options);
    Placeholders shaped;
    const Codec4Call call(shaped(weight), shaped(w), "w");
    required(bytes, "bytes") = plan_quantize4(call.problem(), call.arch()).workspace_bytes();
  });
}

wavefit_status wavefit_quantize_4bit(const wavefit_tensor* w, const wavefit_weight_4bit* weight,
                                     const wavefit_quantize_4bit_options* options) {
  return guarded([&] { quantize({weight, w, "w"}, read_options(options)); });
}

wavefit_status wavefit_dequantize_4bit(const wavefit_weight_4bit* weight, const wavefit_tensor* out,
                                       const wavefit_dequantize_4bit_options* options) {
  return guarded([&] { dequantize({weight, out, "out"}, read_options(options)); });
}
