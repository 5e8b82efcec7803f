#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "api/boundary.h"
#include "backends/devices.h"
#include "backends/sim/simulator.h"

using namespace wavefit;

struct wavefit_simulation {
  sim::Report totals;
  std::shared_ptr<Gpu> gpu;
  std::vector<wavefit_parameter> instructions;
  wavefit_report view{};
};

namespace {

// Blocks may end in any order and on any thread, so a selection never owns its simulation, and a
// handle is looked up before it is trusted.
thread_local std::weak_ptr<wavefit_simulation> selected;

struct Simulations {
  std::mutex mutex;
  std::map<const wavefit_simulation*, std::shared_ptr<wavefit_simulation>> live;
};

Simulations& simulations() {
  static auto* const all = new Simulations;  // some end while the process exits
  return *all;
}

std::shared_ptr<wavefit_simulation> find_live(const wavefit_simulation* handle) {
  const std::scoped_lock lock(simulations().mutex);
  const auto found = simulations().live.find(handle);
  return found == simulations().live.end() ? nullptr : found->second;
}

}  // namespace

wavefit_status wavefit_simulation_create(const char* target, wavefit_simulation** simulation) {
  return guarded([&] {
    wavefit_simulation*& result = required(simulation, "simulation");
    auto made = std::make_shared<wavefit_simulation>();
    made->gpu = sim::make_simulator(find_arch(&required(target, "target"), "target"), made->totals);
    const std::scoped_lock lock(simulations().mutex);
    simulations().live.emplace(made.get(), made);
    result = made.get();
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
    if (simulation == selected.lock().get()) stand_in_for_cpu(simulation->gpu);
  });
}

wavefit_simulation* wavefit_simulation_select(wavefit_simulation* simulation) {
  const std::shared_ptr<wavefit_simulation> live = find_live(simulation);
  stand_in_for_cpu(live == nullptr ? nullptr : live->gpu);
  return std::exchange(selected, live).lock().get();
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
  const std::scoped_lock lock(simulations().mutex);
  simulations().live.erase(simulation);
}
