#include <string_view>

#include "backends/hip/code_objects.h"
#include "backends/hip/hip.h"
#include "backends/hip/runtime.h"
#include "backends/lazy.h"
#include "core/arithmetic.h"
#include "core/error.h"

namespace wavefit::hip {
namespace {

// A card's own code loads on any runtime. The generic code of its generation needs a newer one.
struct Card {
  std::string_view prefix;
  const char* arch;
  std::string_view code;
};

constexpr Card kCards[] = {
    {"gfx942", "gfx942", "gfx942"},         {"gfx950", "gfx950", "gfx950"},
    {"gfx1100", "gfx1100", "gfx1100"},      {"gfx1201", "gfx1201", "gfx1201"},
    {"gfx110", "gfx1100", "gfx11-generic"}, {"gfx115", "gfx1100", "gfx11-generic"},
    {"gfx120", "gfx1201", "gfx12-generic"},
};

// Refuses a card that none of the embedded code would load on.
const Card& find_card(std::string_view name, int runtime_version) {
  constexpr int kLoadsGenericCode = 6'04'00000;
  name = name.substr(0, name.find(':'));
  std::string obstacle = "wavefit needs gfx942, gfx950, RDNA3 or RDNA4";
  for (const Card& target : kCards) {
    if (!name.starts_with(target.prefix)) continue;
    if (!is_built(target.code)) {
      obstacle =
          concat("wavefit was built without it; add ", target.code, " to WAVEFIT_HIP_TARGETS");
    } else if (target.code.ends_with("generic") && runtime_version < kLoadsGenericCode) {
      obstacle = concat("its code, ", target.code, ", needs ROCm 6.4 and the runtime is ",
                        runtime_version / 10'000'000, ".", runtime_version / 100'000 % 100);
    } else {
      return target;
    }
  }
  fail(WAVEFIT_UNAVAILABLE, "this GPU is ", name, ", but ", obstacle);
}

// Makes a device current for a while.
class Current {
 public:
  explicit Current(int device) : device_(device) {
    check(api_.hipGetDevice(&before_), "find the current device");
    if (before_ != device) check(api_.hipSetDevice(device), "select the device");
  }
  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;
  ~Current() {
    if (before_ != device_) api_.hipSetDevice(before_);
  }

 private:
  const Runtime& api_ = runtime();
  int device_;
  int before_ = 0;
};

class Device final : public Gpu {
 public:
  explicit Device(int index) : index_(index) {
    Properties properties{};
    check(api_.hipGetDevicePropertiesR0600(&properties, index), "query the device");
    name_ = properties.name;
    const Card& target = find_card(properties.target, api_.version);
    code_ = target.code;
    const Arch& usual = find_arch(target.arch, "the device");
    arch_ =
        arch_for_device(usual, properties.compute_units, static_cast<int>(properties.shared_bytes));
    if (const int bits = attribute(Attribute::kMemoryBusWidth); bits > 0)
      arch_.bytes_per_us = usual.bytes_per_us * bits / usual.bus_bits;
    // ROCm 6 does not tell, but a smaller card or a partition mostly has whole chiplets fewer.
    const int told = api_.version >= 7'00'00000 ? attribute(Attribute::kNumberOfXccs) : 0;
    const int counted = ceil_div(usual.chiplets * properties.compute_units, usual.compute_units);
    arch_.chiplets = clamp(told > 0 ? told : counted, 1, usual.chiplets);
  }

  [[nodiscard]] const std::string& name() const override { return name_; }
  [[nodiscard]] const Arch& arch() const override { return arch_; }

  bool read_back(void* to, const void* from, size_t bytes, void* stream) override {
    const Current current(index_);
    int capture = 0;
    check(api_.hipStreamIsCapturing(stream, &capture), "query the stream");
    if (capture != 0) return false;
    check(api_.hipMemcpyDtoHAsync(to, const_cast<void*>(from), bytes, stream),
          "read device memory");
    check(api_.hipStreamSynchronize(stream), "wait for the stream");
    return true;
  }

  void load_kernels() override {
    const Current current(index_);
    for (const KernelEntry& entry : kernel_table()) {
      // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the names are literals
      if (is_built(entry.module, code_)) loaded(entry.name.data());
    }
  }

 private:
  // 0 if the runtime does not know.
  [[nodiscard]] int attribute(Attribute which) const {
    int value = 0;
    return api_.hipDeviceGetAttribute(&value, which, index_) == 0 ? value : 0;
  }

  void* loaded(const char* kernel) {
    const auto load = [&](std::string_view module) {
      const RelaxedCapture relaxed(api_.hipThreadExchangeStreamCaptureMode, kRelaxedCapture);
      void* handle = nullptr;
      check(api_.hipModuleLoadData(&handle, image_of(module, code_).data()), "load ",
            concat(kernel, " for ", code_).c_str());
      return handle;
    };
    return kernels_.get(kernel, load, [&](void* module) {
      const RelaxedCapture relaxed(api_.hipThreadExchangeStreamCaptureMode, kRelaxedCapture);
      void* function = nullptr;
      check(api_.hipModuleGetFunction(&function, module, kernel), "find ", kernel);
      return function;
    });
  }

  void launch_bytes(const Launch& launch, const void* params, size_t /*bytes*/,
                    const Submission& submission) override {
    const Current current(index_);
    void* arguments[] = {const_cast<void*>(params)};
    check(api_.hipModuleLaunchKernel(loaded(launch.kernel), launch.grid.x, launch.grid.y,
                                     launch.grid.z, launch.threads.x, launch.threads.y,
                                     launch.threads.z, launch.shared_bytes, submission.stream,
                                     arguments, nullptr),
          "launch ", launch.kernel);
  }

  const Runtime& api_ = runtime();
  int index_;
  std::string name_;
  std::string_view code_;
  Arch arch_;
  LazyKernels<void*, void*> kernels_;
};

}  // namespace

int device_count() { return runtime().device_count; }

Gpu& device(int index) { return open_once<Device>(index, device_count()); }

std::span<const unsigned char> code_object(std::string_view kernel, std::string_view target) {
  const int index = find_kernel(kernel);
  if (index < 0 || !is_built(kernel_table()[index].module, target))
    fail(WAVEFIT_UNAVAILABLE, "this build has no ", kernel, " for ", target);
  return image_of(kernel_table()[index].module, target);
}

}  // namespace wavefit::hip
