// AMD's HIP runtime, opened at run time, so that one build works with ROCm 6, ROCm 7 and the copy
// that PyTorch brings. The declarations match the headers of ROCm 6.1 and 7.1.
#pragma once

#include <cstddef>

namespace wavefit::hip {

using Status = int;  // 0 is success

inline constexpr int kRelaxedCapture = 2;

// Of hipDeviceAttribute_t. The second is new in ROCm 7.
// NOLINTNEXTLINE(performance-enum-size): the runtime takes an int
enum class Attribute : int { kMemoryBusWidth = 59, kNumberOfXccs = 10018 };

// The parts of hipDeviceProp_tR0600 that are used.
struct Properties {
  char name[256];
  char unused_ids[40];
  size_t shared_bytes;
  int registers;
  int wave_size;
  char unused_limits[76];
  int compute_units;
  char unused_features[768];
  char target[256];  // such as "gfx942:sramecc+:xnack-"
  char unused_rest[56];
};

static_assert(offsetof(Properties, shared_bytes) == 296 &&
              offsetof(Properties, compute_units) == 388 && offsetof(Properties, target) == 1160 &&
              sizeof(Properties) == 1472);

struct Runtime {
  Status (*hipGetDeviceCount)(int* count);
  const char* (*hipGetErrorName)(Status status);
  Status (*hipGetDevicePropertiesR0600)(Properties* properties, int device);
  Status (*hipDeviceGetAttribute)(int* value, Attribute attribute, int device);
  Status (*hipGetDevice)(int* device);
  Status (*hipSetDevice)(int device);
  Status (*hipThreadExchangeStreamCaptureMode)(int* mode);
  Status (*hipModuleLoadData)(void** module, const void* image);
  Status (*hipModuleGetFunction)(void** function, void* module, const char* name);
  Status (*hipModuleLaunchKernel)(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                  unsigned threads_x, unsigned threads_y, unsigned threads_z,
                                  unsigned shared_bytes, void* stream, void** arguments,
                                  void** extra);
  Status (*hipStreamIsCapturing)(void* stream, int* capture);  // 0 if it is not
  Status (*hipMemcpyDtoHAsync)(void* to, void* from, size_t bytes, void* stream);
  Status (*hipStreamSynchronize)(void* stream);
  Status (*hipRuntimeGetVersion)(int* version);
  int device_count;
  int version;  // major * 10^7 + minor * 10^5 + patch
};

// Refuses, and says why, if there is no runtime or no device.
const Runtime& runtime();

// `action` completes "HIP could not ...".
void check(Status status, const char* action, const char* subject = "");

}  // namespace wavefit::hip
