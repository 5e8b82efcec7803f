// Preshuffling, its inverse, and the conversion from e4m3fn to e4m3fnuz.
#include "api/boundary.h"
#include "api/matmul_checks.h"
#include "api/scaled_operands.h"
#include "backends/devices.h"
#include "ops/convert/launch.h"

namespace wavefit {
namespace {

void shuffle(const wavefit_tensor* plain_view, const wavefit_scaled_weight* weight_view,
             bool inverse, void* stream) {
  const char* name = inverse ? "out" : "w";
  const wavefit_device device = required(plain_view, name).device;
  const CheckedTensor plain = check_tensor(plain_view, name, device, name);
  const CheckedWeight weight = check_weight(weight_view, device, name);
  if (!weight.preshuffled) refuse("the weight's layout is plain, but must be a preshuffled one");
  require_shape(plain, weight.shape());
  require_dtype(plain, weight.view.dtype, " like the weight");
  if (inverse) require_contiguous(plain);
  const std::span read(inverse ? &weight.footprint : &plain.footprint, 1);
  const std::span written(inverse ? &plain.footprint : &weight.footprint, 1);
  require_all_apart(written, read);

  Gpu* gpu = find_gpu(device);
  if (plain.count == 0) return;
  const ShuffleOperands operands = {.plain = as_stack(plain),
                                    .shuffled = static_cast<uint8_t*>(weight.view.data),
                                    .batches = weight.batches(),
                                    .rows = weight.n(),
                                    .k = weight.k(),
                                    .element_bytes = plain.element_bytes,
                                    .inverse = inverse};
  wavefit::shuffle(gpu, operands, {stream, read, written});
}

// An output of the shape of its input, which it may replace.
void require_twin(const CheckedTensor& in, const CheckedTensor& out) {
  require_contiguous(in);
  require_shape(out, in.shape);
  require_contiguous(out);
  if (out.view.data != in.view.data) require_apart(out.footprint, {&in.footprint, 1});
}

void convert_to_fnuz(const wavefit_tensor* w_view, const wavefit_tensor* scales_view,
                     const wavefit_tensor* out_view, const wavefit_tensor* out_scales_view,
                     void* stream) {
  const wavefit_device device = required(w_view, "w").device;
  const CheckedTensor w = check_tensor(w_view, "w", device, "w");
  const CheckedTensor scales = check_tensor(scales_view, "scales", device, "w");
  const CheckedTensor out = check_tensor(out_view, "out", device, "w");
  const CheckedTensor out_scales = check_tensor(out_scales_view, "out_scales", device, "w");
  require_dtype(w, WAVEFIT_E4M3FN, "");
  require_dtype(out, WAVEFIT_E4M3FNUZ, "");
  require_dtype(scales, WAVEFIT_FP32, "");
  require_dtype(out_scales, WAVEFIT_FP32, "");
  require_twin(w, out);
  require_twin(scales, out_scales);
  const Footprint read[] = {w.footprint, scales.footprint};
  const Footprint written[] = {out.footprint, out_scales.footprint};
  require_all_apart(written, {});
  require_apart(out.footprint, {&scales.footprint, 1});
  require_apart(out_scales.footprint, {&w.footprint, 1});

  const FnuzOperands operands = {.bytes = static_cast<const uint8_t*>(w.view.data),
                                 .new_bytes = static_cast<uint8_t*>(out.view.data),
                                 .count = w.count,
                                 .scales = static_cast<const float*>(scales.view.data),
                                 .new_scales = static_cast<float*>(out_scales.view.data),
                                 .scale_count = scales.count};
  wavefit::convert_to_fnuz(find_gpu(device), operands, {stream, read, written});
}

}  // namespace
}  // namespace wavefit

using namespace wavefit;

wavefit_status wavefit_preshuffled_bytes(const wavefit_tensor* w, size_t* bytes) {
  return guarded([&] { required(bytes, "bytes") = preshuffled_bytes(required(w, "w")); });
}

wavefit_status wavefit_preshuffle(const wavefit_tensor* w, const wavefit_scaled_weight* weight,
                                  const wavefit_convert_options* options) {
  return guarded([&] { shuffle(w, weight, false, read_options(options).stream); });
}

wavefit_status wavefit_unshuffle(const wavefit_scaled_weight* weight, const wavefit_tensor* out,
                                 const wavefit_convert_options* options) {
  return guarded([&] { shuffle(out, weight, true, read_options(options).stream); });
}

wavefit_status wavefit_to_fnuz(const wavefit_tensor* w, const wavefit_tensor* scales,
                               const wavefit_tensor* out, const wavefit_tensor* out_scales,
                               const wavefit_convert_options* options) {
  return guarded(
      [&] { convert_to_fnuz(w, scales, out, out_scales, read_options(options).stream); });
}

wavefit_status wavefit_fp8_dtype(const char* arch, int32_t* dtype) {
  return guarded([&] {
    const Arch& target = arch == nullptr ? default_arch() : find_arch(arch, "arch");
    required(dtype, "dtype") = target.target.has_fnuz ? WAVEFIT_E4M3FNUZ : WAVEFIT_E4M3FN;
  });
}
