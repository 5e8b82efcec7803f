#include "backends/sim/simulator.h"

#include <cstring>

#include "backends/sim/workgroup.h"
#include "core/error.h"

namespace wavefit::sim {
namespace {

class Simulator final : public Gpu {
 public:
  Simulator(const Arch& arch, Report& report)
      : arch_(arch), name_(concat("simulated ", arch.name)), report_(report) {}

  [[nodiscard]] const std::string& name() const override { return name_; }
  [[nodiscard]] const Arch& arch() const override { return arch_; }
  void load_kernels() override {}

  bool read_back(void* to, const void* from, size_t bytes, void* /*stream*/) override {
    std::memcpy(to, from, bytes);
    return true;
  }

 private:
  void launch_bytes(const Launch& launch, const void* params, size_t /*bytes*/,
                    const Submission& submission) override {
    const char* kernel = launch.kernel;
    if (launch.shared_bytes > arch_.shared_bytes || launch.threads.count() > 1024 ||
        launch.grid.y > kMaxGridY ||
        launch.grid.count() > arch_.max_workgroups(static_cast<int>(launch.threads.count()))) {
      fail(WAVEFIT_DEVICE_ERROR, name_, " cannot launch ", kernel, " with ", launch.grid.count(),
           " workgroups of ", launch.threads.count(), " threads and ", launch.shared_bytes,
           " shared bytes");
    }
    report_.kernels.push_back(kernel);
    const KernelRun run = {kernel, launch.grid, launch.threads, launch.shared_bytes, params};
    Workgroup(arch_, run, submission, report_).run_all();
  }

  Arch arch_;
  std::string name_;
  Report& report_;
};

}  // namespace

std::unique_ptr<Gpu> make_simulator(const Arch& arch, Report& report) {
  if (!arch.is_gpu() || arch.has_pdl) {
    refuse("target is '", arch.name, "', but the simulator has only AMD's and sm_80 to sm_89");
  }
  return std::make_unique<Simulator>(arch, report);
}

}  // namespace wavefit::sim
