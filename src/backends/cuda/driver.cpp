#include "backends/cuda/driver.h"

#include <dlfcn.h>

#include <string>

#include "backends/lazy.h"

namespace wavefit::cuda {
namespace {

std::string describe(const Driver& api, CUresult result) {
  const char* name = nullptr;
  const char* meaning = nullptr;
  api.cuGetErrorName(result, &name);
  api.cuGetErrorString(result, &meaning);
  if (name == nullptr || meaning == nullptr) return concat("error ", static_cast<int>(result));
  return concat(meaning, " (", name, ")");
}

Driver open_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fail(WAVEFIT_UNAVAILABLE, "there is no NVIDIA driver: ", dlerror());
  const auto find = [library](const char* name) {
    void* symbol = dlsym(library, name);
    if (symbol == nullptr)
      fail(WAVEFIT_UNAVAILABLE, "the NVIDIA driver is too old: it lacks ", name);
    return symbol;
  };
  Driver api{};
#define WF_QUOTED(name) #name
#define WF_FIND(name) api.name = reinterpret_cast<decltype(api.name)>(find(WF_QUOTED(name)));
  WF_DRIVER_FUNCTIONS(WF_FIND)
#undef WF_FIND
#undef WF_QUOTED

  CUresult result = api.cuInit(0);
  if (result == CUDA_SUCCESS) result = api.cuDeviceGetCount(&api.device_count);
  if (result == CUDA_SUCCESS && api.device_count == 0) result = CUDA_ERROR_NO_DEVICE;
  if (result != CUDA_SUCCESS) {
    fail(WAVEFIT_UNAVAILABLE, "the NVIDIA driver did not start: ", describe(api, result));
  }
  api.cuDriverGetVersion(&api.version);
  if (api.version / 1000 < CUDA_VERSION / 1000) {
    fail(WAVEFIT_UNAVAILABLE, "the NVIDIA driver supports CUDA ", api.version / 1000,
         ", but wavefit was built with CUDA ", CUDA_VERSION / 1000);
  }
  return api;
}

}  // namespace

const Driver& driver() { return opened_driver<open_driver>(); }

void check(CUresult result, const char* action, const char* subject) {
  if (result == CUDA_SUCCESS) return;
  fail(WAVEFIT_DEVICE_ERROR, "CUDA could not ", action, subject, ": ", describe(driver(), result));
}

}  // namespace wavefit::cuda
