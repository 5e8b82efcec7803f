#include "shim.h"

#include <dlfcn.h>

namespace wavefit::torch {
namespace {

// Python loads PyTorch's libraries with RTLD_LOCAL, so their functions are found only by a handle.
void* loaded(const char* library) { return dlopen(library, RTLD_LAZY | RTLD_NOLOAD); }

template <class Function>
bool find(Function*& function, void* library, const char* name) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  return function != nullptr;
}

}  // namespace

Shim shim;

const char* find_shim() {
  void* cpu = loaded("libtorch_cpu.so");
  if (cpu == nullptr) return "libtorch_cpu.so";
#define WF_FIND(name) \
  if (!find(shim.name, cpu, #name)) return #name;
  WF_TORCH_FUNCTIONS(WF_FIND)
#undef WF_FIND
  void* hip = loaded("libtorch_hip.so");
  shim.is_rocm = hip != nullptr;
  if (void* gpu = shim.is_rocm ? hip : loaded("libtorch_cuda.so"))
    find(shim.aoti_torch_get_current_cuda_stream, gpu, "aoti_torch_get_current_cuda_stream");
  return nullptr;
}

}  // namespace wavefit::torch
