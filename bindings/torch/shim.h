// The part of PyTorch's stable C ABI that the operators use, as of 2.10. It is declared here and
// found at run time, so that the build needs no PyTorch and one library serves every release.
// tests/test_native.py holds these declarations against PyTorch's headers.
#pragma once

#include <cstddef>
#include <cstdint>

struct AtenTensorOpaque;
class TorchLibraryOpaque;
using AtenTensorHandle = AtenTensorOpaque*;
using TorchLibraryHandle = TorchLibraryOpaque*;
using AOTITorchError = int32_t;  // 0 is success
using StableIValue = uint64_t;

extern "C" {
int32_t aoti_torch_device_type_cpu();
int32_t aoti_torch_device_type_cuda();
int32_t aoti_torch_dtype_bfloat16();
int32_t aoti_torch_dtype_float16();
int32_t aoti_torch_dtype_float32();
int32_t aoti_torch_dtype_float8_e4m3fn();
int32_t aoti_torch_dtype_float8_e5m2();
int32_t aoti_torch_dtype_float8_e4m3fnuz();
int32_t aoti_torch_dtype_float8_e5m2fnuz();
int32_t aoti_torch_dtype_int8();
int32_t aoti_torch_dtype_uint8();
size_t aoti_torch_dtype_element_size(int32_t dtype);

AOTITorchError aoti_torch_get_data_ptr(AtenTensorHandle tensor, void** data);
AOTITorchError aoti_torch_get_dim(AtenTensorHandle tensor, int64_t* rank);
AOTITorchError aoti_torch_get_numel(AtenTensorHandle tensor, int64_t* count);
AOTITorchError aoti_torch_get_sizes(AtenTensorHandle tensor, int64_t** sizes);
AOTITorchError aoti_torch_get_strides(AtenTensorHandle tensor, int64_t** strides);
AOTITorchError aoti_torch_get_dtype(AtenTensorHandle tensor, int32_t* dtype);
AOTITorchError aoti_torch_get_device_type(AtenTensorHandle tensor, int32_t* type);
AOTITorchError aoti_torch_get_device_index(AtenTensorHandle tensor, int32_t* index);
AOTITorchError aoti_torch_is_contiguous(AtenTensorHandle tensor, bool* is_contiguous);
AOTITorchError aoti_torch_delete_tensor_object(AtenTensorHandle tensor);
AOTITorchError aoti_torch_empty_strided(int64_t rank, const int64_t* sizes, const int64_t* strides,
                                        int32_t dtype, int32_t device_type, int32_t device_index,
                                        AtenTensorHandle* tensor);

AOTITorchError aoti_torch_library_init_def(const char* name_space, const char* file, uint32_t line,
                                           TorchLibraryHandle* library);
AOTITorchError aoti_torch_library_init_impl(const char* name_space, const char* dispatch_key,
                                            const char* file, uint32_t line,
                                            TorchLibraryHandle* library);
AOTITorchError aoti_torch_library_def(TorchLibraryHandle library, const char* schema);
AOTITorchError torch_library_impl(TorchLibraryHandle library, const char* name,
                                  void (*kernel)(StableIValue*, uint64_t, uint64_t),
                                  uint64_t abi_version);

// In PyTorch's library for GPUs. The one for ROCm keeps the name.
AOTITorchError aoti_torch_get_current_cuda_stream(int32_t device_index, void** stream);
}

// clang-format off
#define WF_TORCH_FUNCTIONS(X)                                                                    \
  X(aoti_torch_device_type_cpu) X(aoti_torch_device_type_cuda) X(aoti_torch_dtype_bfloat16)      \
  X(aoti_torch_dtype_float16) X(aoti_torch_dtype_float32) X(aoti_torch_dtype_float8_e4m3fn)      \
  X(aoti_torch_dtype_float8_e5m2) X(aoti_torch_dtype_float8_e4m3fnuz)                            \
  X(aoti_torch_dtype_float8_e5m2fnuz) X(aoti_torch_dtype_int8) X(aoti_torch_dtype_uint8)         \
  X(aoti_torch_dtype_element_size) X(aoti_torch_get_data_ptr) X(aoti_torch_get_dim)              \
  X(aoti_torch_get_numel) X(aoti_torch_get_sizes) X(aoti_torch_get_strides)                      \
  X(aoti_torch_get_dtype) X(aoti_torch_get_device_type) X(aoti_torch_get_device_index)           \
  X(aoti_torch_is_contiguous) X(aoti_torch_delete_tensor_object) X(aoti_torch_empty_strided)     \
  X(aoti_torch_library_init_def) X(aoti_torch_library_init_impl) X(aoti_torch_library_def)       \
  X(torch_library_impl)
// clang-format on

namespace wavefit::torch {

// Tells PyTorch how the kernels expect their arguments to be boxed.
inline constexpr uint64_t kAbiVersion = uint64_t{2} << 56 | uint64_t{10} << 48;

struct Shim {
#define WF_POINTER(name) decltype(&::name) name;  // NOLINT(bugprone-macro-parentheses)
  WF_TORCH_FUNCTIONS(WF_POINTER)
  WF_POINTER(aoti_torch_get_current_cuda_stream)  // null in a PyTorch with no GPUs
#undef WF_POINTER
  bool is_rocm;
};

extern Shim shim;

// Fills `shim` from the PyTorch that is loaded. Gives null, or what it could not find.
const char* find_shim();

}  // namespace wavefit::torch
