#include "plan/codec4.h"

#include "layout/simt_tiles.h"

namespace wavefit {
namespace {

constexpr int kResidentWorkgroups = 4;

// Half as many leave room for the kernel that nests the scales to start early.
constexpr int kResidentBeforeNesting = 2;

// One wave of workgroups, with equal shares of the items as nearly as may be.
int striding_workgroups(int64_t items, int resident, const Arch& arch) {
  const int64_t share = ceil_div(greater(items, 1), resident * arch.compute_units);
  return static_cast<int>(ceil_div(greater(items, 1), share));
}

}  // namespace

Plan plan_quantize4(const Codec4Problem& problem, const Arch& arch) {
  Plan plan;
  const int64_t blocks = ceil_div(problem.count, problem.block_size);
  if (!arch.is_gpu()) {
    if (problem.nested) plan.reserve_workspace(4 * blocks);
    return plan;
  }
  const int resident =
      problem.nested && arch.launches_early ? kResidentBeforeNesting : kResidentWorkgroups;
  const int workgroups =
      striding_workgroups(ceil_div(problem.count, kMaxBlockSize), resident, arch);
  plan.add({.kernel = for_type(Kernel::quantize4_bf16, problem.type),
            .grid = {workgroups},
            .threads = {QuantizeTile::kThreads},
            .shared_bytes = QuantizeTile::kSharedBytes});
  if (problem.nested) {
    plan.reserve_workspace(int64_t{16} * workgroups + 4 * blocks);
    const int64_t tiles = ceil_div(blocks, int64_t{kNestedBlocks} * NestScalesTile::kWarps);
    plan.add({.kernel = Kernel::quantize4_nest_scales,
              .grid = {striding_workgroups(tiles, resident, arch)},
              .threads = {NestScalesTile::kThreads},
              .shared_bytes = NestScalesTile::kSharedBytes});
  }
  return plan;
}

Plan plan_dequantize4(const Codec4Problem& problem, const Arch& arch) {
  Plan plan;
  if (!arch.is_gpu() || problem.count == 0) return plan;
  plan.add({.kernel = for_type(Kernel::dequantize4_bf16, problem.type),
            .grid = {static_cast<int>(
                ceil_div(problem.count * size_of(problem.type), StreamTile::kBytes))},
            .threads = {StreamTile::kThreads},
            .shared_bytes = NibbleTables::kBytes});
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
  if (text.plan.launch_count > 0) text.reasons.emplace_back("each workgroup writes 16 KiB");
  return text;
}

}  // namespace wavefit
