#include <algorithm>
#include <array>
#include <string_view>

#include "backends/cuda/cuda.h"
#include "backends/cuda/driver.h"
#include "backends/embed.h"
#include "backends/lazy.h"

// The build writes this list, with a line WF_FATBIN(module, "feature", "path") for each.
#define WF_FATBIN(module, feature, path) WF_EMBED(cuda_##module, path)
#include "cuda_fatbins.inc"
#undef WF_FATBIN

namespace wavefit::cuda {
namespace {

constexpr int kBuilt[] = {WF_CUDA_ARCHS};

// Null if the module was not built, or the card lacks the feature that it needs.
const void* image_of(std::string_view module, const Arch& arch) {
  const auto has = [&](std::string_view feature) {
    return feature == "wgmma" ? arch.has_wgmma : feature != "fp8_mma" || arch.has_fp8_mma;
  };
#define WF_FATBIN(name, feature, path) \
  if (module == #name && has(feature)) return cuda_##name;
#include "cuda_fatbins.inc"
#undef WF_FATBIN
  return nullptr;
}

// Refuses a card that none of the embedded code would load on. Machine code serves its major
// version from its own minor one on, and sm_90's comes with PTX for all later cards.
void require_code(int capability, int driver_version) {
  const auto runs = [&](int built) { return built / 10 == capability / 10 && built <= capability; };
  if (std::ranges::any_of(kBuilt, runs)) return;
  if (capability < 90 || std::ranges::count(kBuilt, 90) == 0) {
    fail(WAVEFIT_UNAVAILABLE, "this GPU is sm_", capability,
         ", but wavefit was built without it; add ", capability, " to WAVEFIT_CUDA_ARCHS");
  }
  if (driver_version < CUDA_VERSION) {
    const auto release = [](int version) {
      return concat(version / 1000, ".", version / 10 % 100);
    };
    fail(WAVEFIT_UNAVAILABLE, "this GPU is sm_", capability,
         ", which runs PTX, so the driver must support CUDA ", release(CUDA_VERSION),
         " and not only ", release(driver_version), "; update it, or add ", capability,
         " to WAVEFIT_CUDA_ARCHS");
  }
}

class Device final : public Gpu {
 public:
  explicit Device(int index) {
    check(api_.cuDeviceGet(&device_, index), "open the device");
    std::array<char, 256> name{};
    check(api_.cuDeviceGetName(name.data(), name.size(), device_), "name the device");
    name_ = name.data();
    const int major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
    const int minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    const Arch& native = cuda_arch(major, minor);
    require_code(10 * major + minor, api_.version);
    arch_ = arch_for_device(native, attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
                            attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN));
    // Without code of its own an sm_89 runs sm_80's, which has no FP8. Later cards take sm_90's
    // PTX.
    const auto is_built = [](int capability) { return std::ranges::count(kBuilt, capability) > 0; };
    arch_.has_fp8_mma &=
        (native.has_fp8_mma && is_built(10 * major + minor)) || (major > 8 && is_built(90));
  }

  [[nodiscard]] const std::string& name() const override { return name_; }
  [[nodiscard]] const Arch& arch() const override { return arch_; }

  bool read_back(void* to, const void* from, size_t bytes, void* stream) override {
    const Current current(*this);
    auto* const queue = static_cast<CUstream>(stream);
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    check(api_.cuStreamIsCapturing(queue, &capture), "query the stream");
    if (capture != CU_STREAM_CAPTURE_STATUS_NONE) return false;
    check(api_.cuMemcpyDtoHAsync(to, reinterpret_cast<CUdeviceptr>(from), bytes, queue),
          "read device memory");
    check(api_.cuStreamSynchronize(queue), "wait for the stream");
    return true;
  }

  void load_kernels() override {
    const Current current(*this);
    for (const KernelEntry& entry : kernel_table()) {
      // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the names are literals
      if (image_of(entry.module, arch_) != nullptr) loaded(entry.name.data());
    }
  }

  TensorMap map_tensor(const TmaShape& tensor) override {
    const Current current(*this);
    const cuuint64_t sizes[] = {static_cast<cuuint64_t>(tensor.row_bytes / tensor.element_bytes),
                                static_cast<cuuint64_t>(tensor.rows),
                                static_cast<cuuint64_t>(tensor.batches)};
    const cuuint64_t strides[] = {static_cast<cuuint64_t>(tensor.stride_bytes),
                                  static_cast<cuuint64_t>(tensor.batch_stride_bytes)};
    const cuuint32_t box[] = {static_cast<cuuint32_t>(tensor.box_row_bytes / tensor.element_bytes),
                              static_cast<cuuint32_t>(tensor.box_rows),
                              static_cast<cuuint32_t>(tensor.box_batches)};
    const cuuint32_t steps[] = {1, 1, 1};
    const auto type =
        tensor.element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
    const auto swizzle = tensor.box_row_bytes > kBoxRowBytes || !tensor.swizzled
                             ? CU_TENSOR_MAP_SWIZZLE_NONE
                         : tensor.box_row_bytes == kBoxRowBytes     ? CU_TENSOR_MAP_SWIZZLE_128B
                         : 2 * tensor.box_row_bytes == kBoxRowBytes ? CU_TENSOR_MAP_SWIZZLE_64B
                                                                    : CU_TENSOR_MAP_SWIZZLE_32B;
    const auto fetch = tensor.reads_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                          : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
    CUtensorMap map;
    check(api_.cuTensorMapEncodeTiled(&map, type, 3, const_cast<void*>(tensor.data), sizes, strides,
                                      box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, fetch,
                                      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
          "describe a tensor to the copy engine");
    return __builtin_bit_cast(TensorMap, map);
  }

 private:
  // Makes this device current for a while. A context of the caller's on it stays in use.
  class Current {
   public:
    explicit Current(Device& device) : api_(device.api_) {
      CUdevice now = -1;
      pushed_ = api_.cuCtxGetDevice(&now) != CUDA_SUCCESS || now != device.device_;
      if (pushed_) check(api_.cuCtxPushCurrent(device.primary_context()), "select the device");
    }
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;
    ~Current() {
      CUcontext popped = nullptr;
      if (pushed_) api_.cuCtxPopCurrent(&popped);
    }

   private:
    const Driver& api_;
    bool pushed_;
  };

  [[nodiscard]] int attribute(CUdevice_attribute which) const {
    int value = 0;
    check(api_.cuDeviceGetAttribute(&value, which, device_), "query the device");
    return value;
  }

  CUcontext primary_context() {
    return primary_.get(0, [&] {
      CUcontext context = nullptr;
      check(api_.cuDevicePrimaryCtxRetain(&context, device_), "start the device");
      return context;
    });
  }

  CUkernel loaded(const char* kernel) {
    const auto load = [&](std::string_view module) {
      const RelaxedCapture relaxed(api_.cuThreadExchangeStreamCaptureMode,
                                   CU_STREAM_CAPTURE_MODE_RELAXED);
      CUlibrary made = nullptr;
      check(api_.cuLibraryLoadData(&made, image_of(module, arch_), nullptr, nullptr, 0, nullptr,
                                   nullptr, 0),
            "load ", kernel);
      return made;
    };
    return kernels_.get(kernel, load, [&](CUlibrary library) { return find(library, kernel); });
  }

  CUkernel find(CUlibrary library, const char* kernel) {
    const RelaxedCapture relaxed(api_.cuThreadExchangeStreamCaptureMode,
                                 CU_STREAM_CAPTURE_MODE_RELAXED);
    CUkernel handle = nullptr;
    CUfunction function = nullptr;
    check(api_.cuLibraryGetKernel(&handle, library, kernel), "find ", kernel);
    check(api_.cuKernelGetFunction(&function, handle), "load ", kernel);
    check(api_.cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                    arch_.shared_bytes, handle, device_),
          "reserve shared memory for ", kernel);
    return handle;
  }

  void launch_bytes(const Launch& launch, const void* params, size_t /*bytes*/,
                    const Submission& submission) override {
    const Current current(*this);
    std::array<CUlaunchAttribute, 2> attributes{};
    unsigned count = 0;
    if (arch_.has_pdl) {
      attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
      attributes[count++].value.programmaticStreamSerializationAllowed = 1;
    }
    if (launch.cluster * launch.cluster_y > 1) {
      attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
      attributes[count++].value.clusterDim = {static_cast<unsigned>(launch.cluster),
                                              static_cast<unsigned>(launch.cluster_y), 1};
    }
    CUlaunchConfig config{};
    config.gridDimX = launch.grid.x;
    config.gridDimY = launch.grid.y;
    config.gridDimZ = launch.grid.z;
    config.blockDimX = launch.threads.x;
    config.blockDimY = launch.threads.y;
    config.blockDimZ = launch.threads.z;
    config.sharedMemBytes = launch.shared_bytes;
    config.hStream = static_cast<CUstream>(submission.stream);
    config.attrs = attributes.data();
    config.numAttrs = count;
    void* arguments[] = {const_cast<void*>(params)};
    check(api_.cuLaunchKernelEx(&config, reinterpret_cast<CUfunction>(loaded(launch.kernel)),
                                arguments, nullptr),
          "launch ", launch.kernel);
  }

  const Driver& api_ = driver();
  CUdevice device_ = 0;
  std::string name_;
  Arch arch_;
  LazyTable<CUcontext> primary_{1};
  LazyKernels<CUlibrary, CUkernel> kernels_;
};

}  // namespace

int device_count() { return driver().device_count; }

Gpu& device(int index) { return open_once<Device>(index, device_count()); }

}  // namespace wavefit::cuda
