// Estimates the Hopper kernel's time, so that the planner can compare its choices.
#pragma once

#include "ops/matmul/hopper/plan.h"
#include "tuning/cost_model.h"

namespace wavefit {

// Includes the copies and the split-K reduction. `problem` is after swap_ab.
double hopper_microseconds(const GemmProblem& problem, const HopperPlan& plan, const Arch& arch);

// No more than hopper_microseconds() for any plan with one tile, and far quicker to compute. The
// search skips the plans whose floor is already too slow.
struct TimeFloor {
  double any;
  double before_last_wave;
  double last_wave;  // which split-K divides
  double reduce_per_split;
  int width;
  bool may_cluster_reduce;

  [[nodiscard]] double reduction(int splits) const;

  // With at least so many splits, and with exactly so many.
  [[nodiscard]] double from(int splits) const { return any + reduction(splits); }
  [[nodiscard]] double at(int splits) const {
    return max(any, before_last_wave + last_wave / splits) + reduction(splits);
  }
};

// `schedule` has whole tiles, and `shape` needs no pipelines yet. A grouped GEMM's floor is zero.
TimeFloor hopper_floor(const GemmProblem& problem, const GemmSchedule& schedule,
                       const HopperShape& shape, int per_unit, const Arch& arch);

CostModel hopper_cost_model();

}  // namespace wavefit
