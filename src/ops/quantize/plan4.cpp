#include "ops/quantize/plan4.h"

#include "ops/quantize/instances.h"
#include "ops/quantize/params.h"

namespace wavefit {
namespace {

constexpr Instance<FloatType> kQuantize4[] = {WF_QUANTIZE4(WF_INSTANCE)};
constexpr Instance<FloatType> kDequantize4[] = {WF_DEQUANTIZE4(WF_INSTANCE)};

constexpr int kResidentWorkgroups = 4;

// Half as many leave room for PDL to start the kernel that nests the scales.
constexpr int kResidentBeforeNesting = 2;

// One wave of workgroups, with equal shares of the items as nearly as may be.
int striding_workgroups(int64_t items, int resident, const Arch& arch) {
  const int64_t share = ceil_div(max(items, 1), resident * arch.compute_units);
  return static_cast<int>(ceil_div(max(items, 1), share));
}

}  // namespace

Plan plan_quantize4(const Codec4Problem& problem, const Arch& arch) {
  Plan plan;
  const int64_t blocks = ceil_div(problem.count, problem.block_size);
  if (!arch.is_gpu()) {
    if (problem.nested) plan.reserve(4 * blocks);
    return plan;
  }
  const int resident =
      problem.nested && arch.has_pdl ? kResidentBeforeNesting : kResidentWorkgroups;
  const int workgroups =
      striding_workgroups(ceil_div(problem.count, kMaxBlockSize), resident, arch);
  plan.add(Role::kMain,
           {.kernel = kernel_for(kQuantize4, problem.type),
            .grid = {workgroups},
            .threads = {QuantizeTile::kThreads},
            .shared_bytes = QuantizeTile::kSharedBytes},
           problem.nested ? workgroups * int{sizeof(ScaleSum)} : 0);
  if (problem.nested) {
    const int64_t tiles = ceil_div(blocks, int64_t{kNestedBlocks} * NestScalesTile::kWarps);
    plan.add(Role::kFinish,
             {.kernel = "quantize4_nest_scales",
              .grid = {striding_workgroups(tiles, resident, arch)},
              .threads = {NestScalesTile::kThreads},
              .shared_bytes = NestScalesTile::kSharedBytes},
             4 * blocks);
  }
  return plan;
}

Plan plan_dequantize4(const Codec4Problem& problem, const Arch& arch) {
  Plan plan;
  if (!arch.is_gpu() || problem.count == 0) return plan;
  plan.add(Role::kMain, {.kernel = kernel_for(kDequantize4, problem.type),
                         .grid = {static_cast<int>(
                             ceil_div(problem.count * size_of(problem.type), StreamTile::kBytes))},
                         .threads = {StreamTile::kThreads},
                         .shared_bytes = CodeTables::kBytes});
  return plan;
}

Explanation explain_quantize4(const Codec4Problem& problem, const Arch& arch) {
  Explanation text = outline(plan_quantize4(problem, arch), arch, "quantize4");
  if (arch.is_gpu()) text.reasons.emplace_back("one wave of workgroups strides over the weight");
  if (problem.nested) {
    text.reasons.emplace_back(
        "nested scales need their mean, so the exact ones wait in the workspace");
  }
  return text;
}

Explanation explain_dequantize4(const Codec4Problem& problem, const Arch& arch) {
  Explanation text = outline(plan_dequantize4(problem, arch), arch, "dequantize4");
  if (text.main.kernel != nullptr) text.reasons.emplace_back("each workgroup writes 16 KiB");
  return text;
}

}  // namespace wavefit
