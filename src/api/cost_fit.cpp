// What scripts/fit-costs needs of the cost models. It is no part of the C interface.
#include "api/boundary.h"
#include "ops/matmul/fp32/cost.h"
#include "ops/matmul/gemm4/cost.h"
#include "ops/matmul/hopper/cost.h"
#include "ops/matmul/hopper/small/chained.h"
#include "ops/matmul/hopper/small/cost.h"
#include "ops/matmul/packed/cost.h"
#include "ops/matmul/panels.h"
#include "ops/transpose/cost.h"

using namespace wavefit;

namespace {

std::vector<std::function<double()>>& kept() {
  static std::vector<std::function<double()>> estimates;
  return estimates;
}

}  // namespace

extern "C" {

// Gives the count of a model's constants, or 0 past the last model.
WAVEFIT_API size_t wavefit_internal_cost_model(size_t index, const char** file,
                                               double** constants) {
  const CostModel models[] = {hopper_cost_model(), small_cost_model(),    chained_cost_model(),
                              gemm4_cost_model(),  packed_cost_model(),   panel_cost_model(),
                              fp32_cost_model(),   transpose_cost_model()};
  if (index >= std::size(models)) return 0;
  *file = models[index].file;
  *constants = models[index].constants.data();
  return models[index].constants.size();
}

// Keeps the estimate of one of a trial's candidates.
WAVEFIT_API wavefit_status wavefit_internal_keep_estimate(const Trial* trial, const char* kernel,
                                                          const char* settings) {
  return guarded([&] {
    const std::optional<size_t> index = select(trial->offers, parse_selection(kernel, settings));
    if (!index || !trial->offers[*index].estimate) refuse("no fitted model estimates ", kernel);
    kept().push_back(trial->offers[*index].estimate);
  });
}

// Of all that are kept, with the constants as they are now.
WAVEFIT_API void wavefit_internal_estimates(double* microseconds) {
  for (const auto& estimate : kept()) *microseconds++ = estimate();
}
}
