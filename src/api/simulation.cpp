#include <utility>
#include <vector>

#include "api/boundary.h"
#include "backends/devices.h"
#include "backends/sim/simulator.h"

using namespace wavefit;

struct wavefit_simulation {
  sim::Report totals;
  std::unique_ptr<Gpu> gpu;
  std::vector<wavefit_parameter> instructions;
  wavefit_report view{};
};

namespace {

thread_local wavefit_simulation* selected = nullptr;

}  // namespace

wavefit_status wavefit_simulation_create(const char* target, wavefit_simulation** simulation) {
  return guarded([&] {
    wavefit_simulation*& result = required(simulation, "simulation");
    auto made = std::make_unique<wavefit_simulation>();
    made->gpu = sim::make_simulator(find_arch(&required(target, "target"), "target"), made->totals);
    result = made.release();
  });
}

wavefit_status wavefit_simulation_set_compute_units(wavefit_simulation* simulation,
                                                    int32_t compute_units) {
  return guarded([&] {
    constexpr int kMost = 4096;
    Arch arch = required(simulation, "simulation").gpu->arch();
    if (compute_units < 1 || compute_units > kMost)
      refuse("compute_units is ", compute_units, ", but must be from 1 to ", kMost);
    // Each unit keeps its share of the memory's rate.
    arch.bytes_per_us *= 1.0 * compute_units / arch.compute_units;
    arch.compute_units = compute_units;
    simulation->gpu = sim::make_simulator(arch, simulation->totals);
    if (simulation == selected) wavefit_simulation_select(simulation);
  });
}

wavefit_simulation* wavefit_simulation_select(wavefit_simulation* simulation) {
  stand_in_for_cpu(simulation == nullptr ? nullptr : simulation->gpu.get());
  return std::exchange(selected, simulation);
}

wavefit_status wavefit_simulation_report(wavefit_simulation* simulation,
                                         const wavefit_report** report) {
  return guarded([&] {
    const sim::Report& totals = required(simulation, "simulation").totals;
    simulation->instructions.clear();
    for (const auto& [name, count] : totals.instructions)
      simulation->instructions.push_back({name.c_str(), count});
    simulation->view = {.kernels = totals.kernels.data(),
                        .kernel_count = totals.kernels.size(),
                        .workgroups = totals.workgroups,
                        .idle_workgroups = totals.idle_workgroups,
                        .idle_lanes = totals.idle_lanes,
                        .bank_conflicts = totals.bank_conflicts,
                        .guarded_accesses = totals.guarded_accesses,
                        .instructions = simulation->instructions.data(),
                        .instruction_count = simulation->instructions.size()};
    required(report, "report") = &simulation->view;
  });
}

void wavefit_simulation_destroy(wavefit_simulation* simulation) {
  if (simulation == selected) wavefit_simulation_select(nullptr);
  delete simulation;
}
