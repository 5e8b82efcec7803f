// NVIDIA's driver, opened at run time so that the library also loads where there is none.
#pragma once

#include <cuda.h>

namespace wavefit::cuda {

// cuda.h renames some of these to versioned symbols, and the list follows it.
// clang-format off
#define WF_DRIVER_FUNCTIONS(X) \
  X(cuInit) X(cuDriverGetVersion) X(cuGetErrorName) X(cuGetErrorString) \
  X(cuDeviceGetCount) X(cuDeviceGet) X(cuDeviceGetName) X(cuDeviceGetAttribute) \
  X(cuDevicePrimaryCtxRetain) X(cuCtxGetDevice) X(cuCtxPushCurrent) X(cuCtxPopCurrent) \
  X(cuLibraryLoadData) X(cuLibraryGetKernel) X(cuKernelGetFunction) X(cuKernelSetAttribute) \
  X(cuLaunchKernelEx) X(cuTensorMapEncodeTiled) X(cuThreadExchangeStreamCaptureMode) \
  X(cuStreamIsCapturing) X(cuMemcpyDtoHAsync) X(cuStreamSynchronize)
// clang-format on

struct Driver {
#define WF_MEMBER(name) decltype(&::name) name;  // NOLINT(bugprone-macro-parentheses)
  WF_DRIVER_FUNCTIONS(WF_MEMBER)
#undef WF_MEMBER
  int device_count;
  int version;  // of the newest CUDA that it supports, counted like CUDA_VERSION
};

// Refuses, and says why, if there is no driver or no device.
const Driver& driver();

// `action` completes "CUDA could not ...".
void check(CUresult result, const char* action, const char* subject = "");

}  // namespace wavefit::cuda
