// A stand-in for the HIP runtime. It runs nothing, and prints what it is asked to load and launch.
// HIP_STAND_IN_TARGETS lists its devices. The offsets are those of hipDeviceProp_tR0600.
#include <elf.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

namespace {

constexpr int kNotFound = 500;
constexpr int kLaunchFailure = 719;

thread_local int current_device = 0;

std::vector<std::string> targets() {
  const char* list = std::getenv("HIP_STAND_IN_TARGETS");
  std::istringstream words(list == nullptr ? "" : list);
  std::vector<std::string> names;
  for (std::string name; words >> name;) names.push_back(name);
  return names;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int hipGetDeviceCount(int* count) {
  *count = static_cast<int>(targets().size());
  return *count == 0 ? 100 : 0;
}

int hipRuntimeGetVersion(int* version) {
  const char* given = std::getenv("HIP_STAND_IN_VERSION");
  *version = given == nullptr ? 70125424 : std::stoi(given);
  return 0;
}

const char* hipGetErrorName(int status) {
  return status == kLaunchFailure ? "hipErrorLaunchFailure" : "hipErrorNotFound";
}

int hipGetDevicePropertiesR0600(char* properties, int device) {
  const size_t shared_bytes = 65536;
  const int compute_units = 40 + device;
  std::memset(properties, 0, 1472);
  std::snprintf(properties, 256, "Stand-in %d", device);
  std::memcpy(properties + 296, &shared_bytes, sizeof(shared_bytes));
  std::memcpy(properties + 388, &compute_units, sizeof(compute_units));
  std::snprintf(properties + 1160, 256, "%s", targets()[device].c_str());
  return 0;
}

// HIP_STAND_IN_59 is the value of attribute 59, and so on.
int hipDeviceGetAttribute(int* value, int attribute, int /*device*/) {
  const char* given = std::getenv(("HIP_STAND_IN_" + std::to_string(attribute)).c_str());
  if (given == nullptr) return kNotFound;
  *value = std::stoi(given);
  return 0;
}

int hipGetDevice(int* device) {
  *device = current_device;
  return 0;
}

int hipSetDevice(int device) {
  current_device = device;
  return 0;
}

int hipThreadExchangeStreamCaptureMode(int* /*mode*/) { return 0; }

// Stream 14 is being captured.
int hipStreamIsCapturing(uintptr_t stream, int* capture) {
  *capture = stream == 14 ? 1 : 0;
  return 0;
}

int hipMemcpyDtoHAsync(void* to, const void* from, size_t bytes, uintptr_t stream) {
  std::printf("copy device=%d bytes=%zu stream=%zu\n", current_device, bytes, stream);
  std::memcpy(to, from, bytes);
  return 0;
}

int hipStreamSynchronize(uintptr_t stream) {
  std::printf("wait device=%d stream=%zu\n", current_device, stream);
  return 0;
}

int hipModuleLoadData(const Elf64_Ehdr** module, const Elf64_Ehdr* image) {
  *module = image;
  std::printf("load device=%d machine=%d chip=%#x\n", current_device, image->e_machine,
              image->e_flags & 0xFFU);
  return 0;
}

int hipModuleGetFunction(const char** function, const Elf64_Ehdr* module, const char* name) {
  const std::string_view image(reinterpret_cast<const char*>(module), module->e_shoff);
  *function = name;
  return image.find(std::string(name) + ".kd") == std::string_view::npos ? kNotFound : 0;
}

// Stream 13 fails.
int hipModuleLaunchKernel(const char* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                          unsigned threads_x, unsigned threads_y, unsigned threads_z,
                          unsigned shared_bytes, uintptr_t stream, uintptr_t** arguments,
                          void** /*extra*/) {
  if (stream == 13) return kLaunchFailure;
  std::printf("launch %s device=%d grid=%u,%u,%u threads=%u,%u,%u shared=%u stream=%zu first=%zu\n",
              function, current_device, grid_x, grid_y, grid_z, threads_x, threads_y, threads_z,
              shared_bytes, stream, *arguments[0]);
  return 0;
}
}
#pragma GCC visibility pop
