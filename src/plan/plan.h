// What every planner returns.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "kernels/instances.h"
#include "plan/arch.h"

namespace wavefit {

struct Extent {
  int x = 1;
  int y = 1;
  int z = 1;

  [[nodiscard]] int64_t count() const { return int64_t{x} * y * z; }
};

inline constexpr int kMaxGridY = 65535;

struct Launch {
  Kernel kernel{};
  Extent grid;
  Extent threads;
  int shared_bytes = 0;
  int cluster = 1;  // neighbours along x that start together and can reach each other's memory
};

// Any address will do for a workspace, because its size includes room to align it to this.
inline constexpr int kWorkspaceAlignment = 16;

struct TuningRow;

// Which row it is, where that came from, and what it did.
std::string tuning_reason(const TuningRow& row);

// Plain data, so that making one allocates nothing. A plan for the CPU has no launches.
struct Plan {
  std::array<Launch, 2> launches;
  int launch_count = 0;
  int64_t workspace_bytes = 0;
  const TuningRow* tuned_by = nullptr;  // which lasts as long as the process

  void add(const Launch& launch) { launches.at(launch_count++) = launch; }
  void reserve_workspace(int64_t bytes) { workspace_bytes = bytes + kWorkspaceAlignment; }
};

// A plan in words. Only made when someone asks.
struct Explanation {
  Plan plan;
  std::string kernel;
  std::vector<wavefit_parameter> parameters;
  std::vector<std::string> reasons;
};

// Starts an explanation with what is true of every operation.
inline Explanation outline(const Plan& plan, const Arch& arch, const char* op) {
  if (plan.tuned_by != nullptr)
    return {plan, name_of(plan.launches[0].kernel), {}, {tuning_reason(*plan.tuned_by)}};
  if (plan.launch_count > 0) return {plan, name_of(plan.launches[0].kernel), {}, {}};
  if (arch.is_gpu()) return {plan, "none", {}, {"there is nothing to compute"}};
  return {plan, std::string(op) + "_cpu", {}, {"the CPU has one kernel for every shape"}};
}

}  // namespace wavefit
