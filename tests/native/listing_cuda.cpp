// A stand-in for NVIDIA's driver that only lists one card. CUDA_STAND_IN holds its compute
// capability, or 0 for no card, and what to add to the toolkit's version to get the driver's.
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <string_view>

#include "backends/cuda/driver.h"

namespace {

CUresult answer(std::string_view function, int* result, int attribute) {
  const char* text = std::getenv("CUDA_STAND_IN");
  int capability = 0;
  int newer = 0;
  std::istringstream(text == nullptr ? "" : text) >> capability >> newer;
  if (function == "cuInit") std::puts("cuInit");
  if (function == "cuDriverGetVersion") *result = CUDA_VERSION + newer;
  if (function == "cuDeviceGetCount") *result = capability == 0 ? 0 : 1;
  if (function == "cuDeviceGetAttribute") {
    *result = 100;
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *result = capability / 10;
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) *result = capability % 10;
  }
  return CUDA_SUCCESS;
}

}  // namespace

#define WF_QUOTED(name) #name
#define WF_STAND_IN(name)                                                                  \
  [[gnu::visibility("default")]] CUresult stand_in_##name(int*, int) asm(WF_QUOTED(name)); \
  CUresult stand_in_##name(int* result, int attribute) { return answer(#name, result, attribute); }
WF_DRIVER_FUNCTIONS(WF_STAND_IN)  // NOLINT(misc-use-internal-linkage): dlsym finds them
