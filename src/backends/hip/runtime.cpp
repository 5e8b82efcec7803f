#include "backends/hip/runtime.h"

#include <dlfcn.h>
#include <link.h>

#include <cstdlib>
#include <string>
#include <string_view>

#include "backends/lazy.h"

namespace wavefit::hip {
namespace {

constexpr Status kNoDevice = 100;

// Streams and memory belong to one copy of the runtime, so one that is already loaded comes first.
void* open_library() {
  std::string loaded;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t /*size*/, void* found) {
        const std::string_view path = info->dlpi_name;
        if (!path.substr(path.rfind('/') + 1).starts_with("libamdhip64")) return 0;
        *static_cast<std::string*>(found) = path;
        return 1;
      },
      &loaded);
  if (!loaded.empty()) return dlopen(loaded.c_str(), RTLD_NOW | RTLD_NOLOAD);

  const char* rocm = std::getenv("ROCM_PATH");
  for (const std::string& folder : {rocm == nullptr ? "" : concat(rocm, "/lib/"), std::string(),
                                    std::string("/opt/rocm/lib/")}) {
    for (const char* name : {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"}) {
      if (void* library = dlopen((folder + name).c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
    }
  }
  return nullptr;
}

Runtime open_runtime() {
  void* library = open_library();
  if (library == nullptr)
    fail(WAVEFIT_UNAVAILABLE, "there is no HIP runtime: libamdhip64 of ROCm 6 or 7 was not found");
  const auto find = [library]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (function == nullptr)
      fail(WAVEFIT_UNAVAILABLE, "the HIP runtime is older than ROCm 6: it lacks ", name);
  };
  Runtime api{};
#define WF_FIND(name) find(api.name, #name)
  WF_FIND(hipGetDeviceCount);
  WF_FIND(hipGetErrorName);
  const Status status = api.hipGetDeviceCount(&api.device_count);
  if (status == kNoDevice || (status == 0 && api.device_count == 0)) {
    fail(WAVEFIT_UNAVAILABLE, "the HIP runtime found no AMD GPU");
  }
  if (status != 0)
    fail(WAVEFIT_UNAVAILABLE, "the HIP runtime did not start: ", api.hipGetErrorName(status));
  WF_FIND(hipGetDevicePropertiesR0600);
  WF_FIND(hipDeviceGetAttribute);
  WF_FIND(hipGetDevice);
  WF_FIND(hipSetDevice);
  WF_FIND(hipThreadExchangeStreamCaptureMode);
  WF_FIND(hipModuleLoadData);
  WF_FIND(hipModuleGetFunction);
  WF_FIND(hipModuleLaunchKernel);
  WF_FIND(hipStreamIsCapturing);
  WF_FIND(hipMemcpyDtoHAsync);
  WF_FIND(hipStreamSynchronize);
  WF_FIND(hipRuntimeGetVersion);
#undef WF_FIND
  api.hipRuntimeGetVersion(&api.version);
  return api;
}

}  // namespace

const Runtime& runtime() { return opened_driver<open_runtime>(); }

void check(Status status, const char* action, const char* subject) {
  if (status != 0)
    fail(WAVEFIT_DEVICE_ERROR, "HIP could not ", action, subject, ": ",
         runtime().hipGetErrorName(status));
}

}  // namespace wavefit::hip
