// torch.ops.wavefit_native: what a model's layers call, from tensors to the C interface with no
// Python between.
//
// The stable ABI cannot raise a TypeError or pass on an OutOfMemoryError. So an operator never
// raises. It returns None, and the Python binding then makes the same call: it copies an operand
// that needs it, or raises the error.
#include <algorithm>
#include <array>

#include "boxing.h"

namespace wavefit::torch {
namespace {

// The Python binding holds a larger result to the library's limits before it allocates it.
constexpr int64_t kMaxElements = int64_t{1} << 28;

// Of the shape of `a`, but with `n` along the last axis.
Tensor result_for(const Tensor& a, int64_t n, int64_t dtype) {
  if (a->rank == 0 || n < 0 || !std::in_range<int32_t>(dtype)) return {};
  auto sizes = std::to_array(a->sizes);
  const auto shape = std::span(sizes).first(a->rank);
  shape.back() = n;
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (size > kMaxElements / count) return {};
    count *= std::max<int64_t>(size, 1);
  }
  return Tensor::empty(shape, static_cast<int32_t>(dtype), a->device);
}

// Writes `out` on the current stream. The allocator reuses the workspace only in that stream's
// order.
template <auto Query, auto Run, class Options, class... Inputs>
Tensor run(Tensor out, Options options, const Inputs*... inputs) {
  options.struct_size = sizeof(options);
  size_t bytes = 0;
  if (!out || !find_current_stream(out->device, &options.stream) ||
      Query(inputs..., out.view(), &options, &bytes) != WAVEFIT_OK)
    return {};
  Tensor workspace;
  if (bytes > 0) {
    workspace = Tensor::empty(std::array{static_cast<int64_t>(bytes)}, WAVEFIT_BITS8, out->device);
    options.workspace = {workspace->data, bytes};
  }
  if (Run(inputs..., out.view(), &options) != WAVEFIT_OK) return {};
  return out;
}

Tensor gemm(const Tensor& a, const Tensor& b, const OptionalTensor& bias, int64_t out_dtype,
            bool batch_invariant) {
  if (b->rank < 2 || b->rank > std::max(a->rank, 2)) return {};
  wavefit_gemm_options options = {};
  options.batch_invariant = batch_invariant;
  return run<wavefit_gemm_workspace, wavefit_gemm>(result_for(a, b->sizes[b->rank - 1], out_dtype),
                                                   options, a.view(), b.view(), bias.view());
}

// `weight` has only what its layout adds.
Tensor quantized(const Tensor& a, wavefit_weight_4bit weight, const Tensor& packed,
                 const OptionalTensor& bias, std::array<int64_t, 2> sizes, int64_t code,
                 int64_t block_size, bool transpose, bool batch_invariant) {
  // The kernel, and so the last bits, would otherwise depend on the view's strides and alignment.
  if (!a.is_contiguous() || reinterpret_cast<uintptr_t>(a->data) % 16 != 0) return {};
  if (!std::in_range<int32_t>(code) || !std::in_range<int32_t>(block_size)) return {};
  weight.struct_size = sizeof(weight);
  weight.code = static_cast<int32_t>(code);
  weight.block_size = static_cast<int32_t>(block_size);
  weight.rank = 2;
  weight.device = a->device;
  std::ranges::copy(sizes, weight.sizes);
  weight.packed = packed.buffer(a->device);
  wavefit_gemm_4bit_options options = {};
  options.untransposed = !transpose;
  options.batch_invariant = batch_invariant;
  return run<wavefit_gemm_4bit_workspace, wavefit_gemm_4bit>(
      result_for(a, sizes[transpose ? 0 : 1], a->dtype), options, a.view(), &weight, bias.view());
}

Tensor gemm_4bit(const Tensor& a, const Tensor& packed, const Tensor& absmax,
                 const OptionalTensor& nested_absmax, const OptionalTensor& nested_code,
                 const OptionalTensor& nested_offset, const OptionalTensor& bias, int64_t rows,
                 int64_t columns, int64_t code, int64_t block_size, bool transpose,
                 bool batch_invariant) {
  const bool nested = absmax->dtype == WAVEFIT_BITS8;
  if (code > WAVEFIT_FP4 || (!nested && absmax->dtype != WAVEFIT_FP32)) return {};
  for (const Tensor* array : {&nested_absmax, &nested_code, &nested_offset}) {
    if (nested ? (*array)->dtype != WAVEFIT_FP32 : array->view() != nullptr) return {};
  }
  wavefit_weight_4bit weight = {};
  weight.nested = nested;
  weight.absmax = absmax.buffer(a->device);
  weight.nested_absmax = nested_absmax.buffer(a->device);
  weight.nested_code = nested_code.buffer(a->device);
  weight.nested_offset = nested_offset.buffer(a->device);
  return quantized(a, weight, packed, bias, {rows, columns}, code, block_size, transpose,
                   batch_invariant);
}

Tensor gemm_packed(const Tensor& a, const Tensor& packed, const OptionalTensor& bias, int64_t rows,
                   int64_t columns, int64_t group_size, int64_t code, int64_t scale_dtype,
                   bool has_zeros, bool has_order, bool transpose, bool batch_invariant) {
  if (packed->dtype != WAVEFIT_BITS8 || !std::in_range<int32_t>(scale_dtype)) return {};
  wavefit_weight_4bit weight = {};
  weight.scale_dtype = static_cast<int32_t>(scale_dtype);
  weight.has_zeros = has_zeros;
  weight.has_order = has_order;
  return quantized(a, weight, packed, bias, {rows, columns}, code, group_size, transpose,
                   batch_invariant);
}

wavefit_scaled_weight preshuffled(const Tensor& data, wavefit_device device, int64_t n, int64_t k,
                                  int64_t dtype) {
  const wavefit_buffer memory = data.buffer(device);
  const wavefit_tensor tensor = {memory.data, static_cast<int32_t>(dtype), 2, data->device, {n, k},
                                 {}};
  return {sizeof(wavefit_scaled_weight), tensor, memory.bytes, WAVEFIT_PRESHUFFLED_V1, 0};
}

// `data` is the weight itself if `dtype` is 0, and else the preshuffled bytes of [n, k].
template <auto Query, auto Run>
Tensor scaled(const Tensor& a, const Tensor& data, const OptionalTensor& scale_a,
              const OptionalTensor& scale_b, const OptionalTensor& bias, int64_t n, int64_t k,
              int64_t dtype, int64_t out_dtype, bool fast_accum, bool batch_invariant) {
  if (!a.is_contiguous() || !std::in_range<int32_t>(dtype)) return {};
  wavefit_scaled_weight weight = {sizeof(weight), *data.view(), 0, WAVEFIT_PLAIN, 0};
  if (dtype != 0) {
    if (data->dtype != WAVEFIT_BITS8) return {};
    weight = preshuffled(data, a->device, n, k, dtype);
  }
  wavefit_scaled_gemm_options options = {};
  options.fast_accum = fast_accum;
  options.batch_invariant = batch_invariant;
  return run<Query, Run>(result_for(a, weight.tensor.sizes[0], out_dtype), options, a.view(),
                         &weight, scale_a.view(), scale_b.view(), bias.view());
}

// The [n, k] matrix that `data` holds preshuffled.
Tensor unshuffle(const Tensor& data, int64_t n, int64_t k, int64_t dtype) {
  if (data->dtype != WAVEFIT_BITS8 || !std::in_range<int32_t>(dtype) || n < 1 || k < 1 ||
      n > kMaxElements / k)
    return {};
  const wavefit_scaled_weight weight = preshuffled(data, data->device, n, k, dtype);
  Tensor out = Tensor::empty(std::array{n, k}, weight.tensor.dtype, data->device);
  wavefit_convert_options options = {};
  options.struct_size = sizeof(options);
  if (!out || !find_current_stream(out->device, &options.stream) ||
      wavefit_unshuffle(&weight, out.view(), &options) != WAVEFIT_OK)
    return {};
  return out;
}

// Types and codes are the values of wavefit.h, since a string or a list takes long to box.
#define WF_SCALED                                                                          \
  "(Tensor a, Tensor data, Tensor? scale_a, Tensor? scale_b, Tensor? bias, int n, int k, " \
  "int dtype, int out_dtype, bool fast_accum, bool batch_invariant) -> Tensor?"

constexpr struct {
  const char* name;
  const char* schema;
  void (*kernel)(StableIValue*, uint64_t, uint64_t);
} kOperators[] = {
    {"gemm",
     "gemm(Tensor a, Tensor b, Tensor? bias, int out_dtype, bool batch_invariant) -> Tensor?",
     boxed<gemm>},
    {"gemm_4bit",
     "gemm_4bit(Tensor a, Tensor packed, Tensor absmax, Tensor? nested_absmax, "
     "Tensor? nested_code, Tensor? nested_offset, Tensor? bias, int rows, int columns, int code, "
     "int block_size, bool transpose, bool batch_invariant) -> Tensor?",
     boxed<gemm_4bit>},
    {"gemm_packed",
     "gemm_packed(Tensor a, Tensor packed, Tensor? bias, int rows, int columns, int group_size, "
     "int code, int scale_dtype, bool has_zeros, bool has_order, bool transpose, "
     "bool batch_invariant) -> Tensor?",
     boxed<gemm_packed>},
    {"scaled_gemm", "scaled_gemm" WF_SCALED,
     boxed<scaled<wavefit_scaled_gemm_workspace, wavefit_scaled_gemm>>},
    {"gemm_8bit", "gemm_8bit" WF_SCALED,
     boxed<scaled<wavefit_gemm_8bit_workspace, wavefit_gemm_8bit>>},
    {"unshuffle", "unshuffle(Tensor data, int n, int k, int dtype) -> Tensor?", boxed<unshuffle>}};

const char* register_operators() {
  if (const char* missing = find_shim()) return missing;
  // The operators last as long as these, and so as the process.
  static TorchLibraryHandle schemas = nullptr;
  static TorchLibraryHandle kernels = nullptr;
  constexpr const char* kNamespace = "wavefit_native";
  if (shim.aoti_torch_library_init_def(kNamespace, __FILE__, __LINE__, &schemas) ||
      shim.aoti_torch_library_init_impl(kNamespace, "CompositeExplicitAutograd", __FILE__, __LINE__,
                                        &kernels))
    return kNamespace;
  for (const auto& [name, schema, kernel] : kOperators) {
    if (shim.aoti_torch_library_def(schemas, schema) ||
        shim.torch_library_impl(kernels, name, kernel, kAbiVersion))
      return name;
  }
  return nullptr;
}

}  // namespace
}  // namespace wavefit::torch

// Gives null, or the name of what PyTorch lacks or refused.
extern "C" WAVEFIT_API const char* wavefit_torch_register() {
  static const char* const failure = wavefit::torch::register_operators();
  return failure;
}
