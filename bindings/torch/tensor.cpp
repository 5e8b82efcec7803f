#include "tensor.h"

#include <algorithm>
#include <array>

namespace wavefit::torch {
namespace {

// PyTorch's codes, in the order of wavefit_dtype.
const std::array<int32_t, WAVEFIT_BITS8>& torch_dtypes() {
  static const std::array<int32_t, WAVEFIT_BITS8> codes = {shim.aoti_torch_dtype_bfloat16(),
                                                           shim.aoti_torch_dtype_float16(),
                                                           shim.aoti_torch_dtype_float32(),
                                                           shim.aoti_torch_dtype_float8_e4m3fn(),
                                                           shim.aoti_torch_dtype_float8_e5m2(),
                                                           shim.aoti_torch_dtype_float8_e4m3fnuz(),
                                                           shim.aoti_torch_dtype_float8_e5m2fnuz(),
                                                           shim.aoti_torch_dtype_int8(),
                                                           shim.aoti_torch_dtype_uint8()};
  return codes;
}

int32_t dtype_of(int32_t torch_dtype) {
  const auto& codes = torch_dtypes();
  const auto* found = std::ranges::find(codes, torch_dtype);
  return found == codes.end() ? 0 : static_cast<int32_t>(found - codes.begin()) + 1;
}

// PyTorch for ROCm calls AMD's GPUs "cuda" too.
wavefit_device device_of(int32_t type, int32_t index) {
  if (type == shim.aoti_torch_device_type_cpu()) return {WAVEFIT_CPU, 0};
  if (type != shim.aoti_torch_device_type_cuda()) return {};
  return {shim.is_rocm ? WAVEFIT_HIP : WAVEFIT_CUDA, index};
}

}  // namespace

Tensor::Tensor(AtenTensorHandle handle) : handle_(handle) {
  int64_t rank = 0;
  int64_t* sizes = nullptr;
  int64_t* strides = nullptr;
  int32_t type = 0;
  int32_t index = 0;
  void* data = nullptr;
  if (handle == nullptr || shim.aoti_torch_get_dim(handle, &rank) || rank > WAVEFIT_MAX_RANK ||
      shim.aoti_torch_get_device_type(handle, &type) ||
      shim.aoti_torch_get_device_index(handle, &index) ||
      shim.aoti_torch_get_dtype(handle, &torch_dtype_) ||
      shim.aoti_torch_get_sizes(handle, &sizes) || shim.aoti_torch_get_strides(handle, &strides) ||
      shim.aoti_torch_get_data_ptr(handle, &data))
    return;
  view_.data = data;
  view_.dtype = dtype_of(torch_dtype_);
  view_.rank = static_cast<int32_t>(rank);
  view_.device = device_of(type, index);
  std::copy_n(sizes, rank, view_.sizes);
  std::copy_n(strides, rank, view_.strides);
}

Tensor Tensor::empty(std::span<const int64_t> sizes, int32_t dtype, wavefit_device device) {
  if (dtype < 1 || dtype > WAVEFIT_BITS8 || device.type == 0) return {};
  std::array<int64_t, WAVEFIT_MAX_RANK> strides{};
  int64_t count = 1;
  for (size_t axis = sizes.size(); axis-- > 0;) {
    strides[axis] = count;
    count *= std::max<int64_t>(sizes[axis], 1);
  }
  const bool on_cpu = device.type == WAVEFIT_CPU;
  AtenTensorHandle handle = nullptr;
  const AOTITorchError error = shim.aoti_torch_empty_strided(
      std::ssize(sizes), sizes.data(), strides.data(), torch_dtypes()[dtype - 1],
      on_cpu ? shim.aoti_torch_device_type_cpu() : shim.aoti_torch_device_type_cuda(),
      on_cpu ? -1 : device.index, &handle);
  return Tensor(error == 0 ? handle : nullptr);
}

bool Tensor::is_contiguous() const {
  bool answer = false;
  return view_.device.type != 0 && shim.aoti_torch_is_contiguous(handle_.get(), &answer) == 0 &&
         answer;
}

wavefit_buffer Tensor::buffer(wavefit_device device) const {
  int64_t count = 0;
  if (view_.device.type != device.type || view_.device.index != device.index || !is_contiguous() ||
      shim.aoti_torch_get_numel(handle_.get(), &count))
    return {};
  return {view_.data, count * shim.aoti_torch_dtype_element_size(torch_dtype_)};
}

bool find_current_stream(wavefit_device device, void** stream) {
  return device.type == WAVEFIT_CPU ||
         (shim.aoti_torch_get_current_cuda_stream != nullptr &&
          shim.aoti_torch_get_current_cuda_stream(device.index, stream) == 0);
}

}  // namespace wavefit::torch
