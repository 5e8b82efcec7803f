#include "api/quantized_input.h"

#include "api/boundary.h"
#include "api/scaled_operands.h"

namespace wavefit {
namespace {

// As an allocator's, so that the GEMM reads whole cache lines.
constexpr int kAlignment = 256;

// Stands in for a workspace that is too short, so that a call still makes its checks and its plan.
alignas(kAlignment) char no_workspace;

// Inputs want the precision of e4m3, whichever type of its family the weight has.
int32_t input_dtype(const CheckedWeight& weight) {
  if (is_ocp_fp8(weight.type)) return WAVEFIT_E4M3FN;
  if (is_fnuz(weight.type)) return WAVEFIT_E4M3FNUZ;
  if (weight.type == ElementType::kInt8) return WAVEFIT_INT8;
  fail(WAVEFIT_INVALID_TYPE, "the weight is ", name_of(weight.type),
       ", but must be an FP8 type or int8");
}

bool changes_along_k(const CheckedTensor& scale_b, const CheckedWeight& weight) {
  return scale_b.view.rank == weight.view.rank && scale_b.shape.sizes.back() > 1;
}

// Returns the count of its elements.
int64_t make_contiguous(wavefit_tensor& tensor) {
  int64_t count = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.strides[axis] = count;
    count *= max(tensor.sizes[axis], 1);
  }
  return element_count({{tensor.sizes, static_cast<size_t>(tensor.rank)}});
}

}  // namespace

QuantizedInput::QuantizedInput(const Gemm8Arguments& arguments,
                               const wavefit_scaled_gemm_options& options)
    : workspace(options.workspace), gemm_options(options) {
  const wavefit_device device = required(arguments.a, "a").device;
  const CheckedTensor given = check_tensor(arguments.a, "a", device, "a");
  if (given.view.rank == 0) refuse("a has shape [], but needs at least 1 axis");
  const CheckedWeight checked = check_weight(arguments.weight, device, "a");
  weight = checked.footprint;
  a = scales = given.view;
  a.dtype = input_dtype(checked);
  scales.dtype = WAVEFIT_FP32;

  if (arguments.scale_b == nullptr) refuse("scale_b is missing, but an 8-bit weight needs scales");
  const CheckedTensor scale_b = check_tensor(arguments.scale_b, "scale_b", device, "a");
  if (arguments.scale_a == nullptr && changes_along_k(scale_b, checked))
    scaling = WAVEFIT_PER_1X128;
  int64_t& across = scales.sizes[scales.rank - 1];
  across = scaling == WAVEFIT_PER_ROW ? 1 : ceil_div(across, kScaleBlock);

  const int64_t a_bytes = round_up(make_contiguous(a), kAlignment);
  bytes = kAlignment + a_bytes + 4 * make_contiguous(scales);
  a.data = scales.data = &no_workspace;
  if (workspace.data == nullptr || workspace.bytes < bytes) return;
  auto* start = static_cast<char*>(workspace.data);
  gemm_options.workspace = {start + bytes, workspace.bytes - bytes};
  const auto address = reinterpret_cast<uintptr_t>(start);
  a.data = start += round_up(address, kAlignment) - address;
  scales.data = start + a_bytes;
}

void QuantizedInput::check_memory(const Gemm8Arguments& arguments,
                                  std::span<const Footprint> inputs, size_t needed) const {
  const auto of = [&](const wavefit_tensor* tensor, const char* name) {
    return tensor == nullptr ? Footprint{name}
                             : check_tensor(tensor, name, a.device, "a").footprint;
  };
  const Footprint written[] = {of(arguments.out, "out"),
                               check_workspace(workspace, needed).footprint};
  const Footprint others[] = {weight, of(arguments.scale_b, "scale_b"), of(arguments.offs, "offs"),
                              of(arguments.bias, "bias")};
  require_all_apart(written, inputs);
  require_all_apart(written, others);
}

}  // namespace wavefit
