#include "ops/matmul/hopper/small/plan.h"

#include <bit>

#include "core/error.h"
#include "formats/preshuffle.h"
#include "ops/matmul/hopper/plan.h"
#include "ops/matmul/hopper/small/cost.h"
#include "ops/matmul/hopper/small/instances.h"

namespace wavefit {
namespace {

constexpr Instance<SmallVariant> kInstances[] = {WF_KERNELS_hopper_small(WF_INSTANCE)
                                                     WF_KERNELS_hopper_small_8bit(WF_INSTANCE)};

struct Cluster {
  int m;
  int n;
};

constexpr Cluster kClusters[] = {{1, 1}, {2, 1}, {1, 2}, {3, 1}, {1, 3}, {2, 2},
                                 {4, 1}, {1, 4}, {3, 2}, {2, 3}, {4, 2}, {2, 4}};

// A length that is not whole vectors needs the persistent kernel's shifted stores.
bool can_run(const GemmProblem& problem) {
  return !problem.is_grouped() && !problem.is_4_bit() && problem.mma_a.aligned &&
         problem.mma_b.aligned && problem.scale_kind != ScaleKind::kBlocks &&
         (problem.is_8_bit() || !problem.is_preshuffled()) &&
         (problem.out_is_row_major ? problem.n : problem.m) % 8 == 0;
}

// The shortest swizzle that holds so many bytes, if any does.
int swizzle_for(int64_t bytes) {
  return static_cast<int>(
      std::bit_ceil<uint32_t>(clamp<int64_t>(bytes, SmallTile::kKStepBytes, kBoxRowBytes)));
}

// Rows past a tensor's end are slow to copy, so a box has as few as it can.
SmallOperand boxes_of(const OperandForm& form, int rows, int block_bytes) {
  if (!form.mn_major()) return {block_bytes, rows, 1, block_bytes * rows};
  const int bytes = round_up(2 * rows, min(swizzle_for(2 * rows), kBoxRowBytes / 2));
  const int row_bytes = min(bytes & -bytes, kBoxRowBytes);
  return {row_bytes, block_bytes / 2, bytes / row_bytes, bytes * block_bytes / 2};
}

SmallOperand operand_of(const OperandForm& form, int rows, int tile_rows, int block_bytes) {
  SmallOperand operand =
      boxes_of(form, form.preshuffled ? tile_rows : min(rows, tile_rows), block_bytes);
  operand.tile_rows = tile_rows;
  operand.in_cells = form.preshuffled;
  if (form.batches > 1)
    operand.batch_step = form.preshuffled ? ceil_div(rows, preshuffle::kCellRows) : 1;
  return operand;
}

// With no cluster and no stages yet.
SmallShape shape_for(const GemmProblem& problem, int rows, int width) {
  const int element_bytes = size_of(problem.mma_a.type);
  const int block_bytes = swizzle_for(int64_t{problem.k} * element_bytes);
  SmallShape shape = {};
  shape.warpgroups = rows / SmallTile::kWarpgroupRows;
  shape.block_k = block_bytes / element_bytes;
  shape.k_steps = block_bytes / SmallTile::kKStepBytes;
  shape.k_blocks = ceil_div(problem.k, shape.block_k);
  shape.mma_a = operand_of(problem.mma_a, problem.m, rows, block_bytes);
  shape.mma_b = operand_of(problem.mma_b, problem.n, width, block_bytes);
  shape.mma_a.offset = SmallShape::kStages;
  shape.mma_b.offset = SmallShape::kStages + shape.mma_a.room();
  shape.stage_bytes = shape.mma_a.room() + shape.mma_b.room();
  return shape;
}

// Gives the bytes of shared memory, or 0 if too few stages fit.
int place_stages(SmallShape& shape, const GemmProblem& problem, const Arch& arch) {
  const int rows = shape.mma_a.tile_rows;
  const int width = shape.mma_b.tile_rows;
  const int staging = max(problem.out_is_row_major ? rows * SmallShape::staged_pitch(width)
                                                   : width * SmallShape::staged_pitch(rows),
                          rows * kBoxRowBytes);
  // The driver keeps 1 KB for each workgroup. Tensor cores read past a short box.
  const int room = (arch.shared_bytes + 1024) / shape.per_unit - 1024;
  const int block_bytes = shape.k_steps * SmallTile::kKStepBytes;
  const int overread =
      max(max(rows * block_bytes - shape.stage_bytes, width * block_bytes - shape.mma_b.room()), 0);
  const int after = problem.accumulate ? max(staging, overread) : overread;
  shape.stages = min((room - SmallShape::kStages - after) / shape.stage_bytes,
                     min(shape.k_blocks, SmallTile::kMaxStages));
  const int end = SmallShape::kStages + shape.stages * shape.stage_bytes;
  shape.staging = problem.accumulate ? end : SmallShape::kStages;
  const int bytes = max(end + after, shape.staging + staging);
  const int least_stages = max(max(shape.cluster_m(), shape.cluster_n()) + 1, 3);
  if (shape.stages < min(shape.k_blocks, least_stages) || bytes > room) return 0;
  // PDL would put two workgroups on a unit that happens to be free, and leave another idle.
  return shape.per_unit == 1 ? max(bytes, arch.shared_bytes / 2 + 512) : bytes;
}

// A bit for each of so many workgroups, whose ranks are `step` apart.
int ranks_of(int count, int step) {
  int ranks = 0;
  for (int i = 0; i < count; ++i) ranks |= 1 << i * step;
  return ranks;
}

class Search {
 public:
  Search(const Arch& arch, Chooser& chooser, SmallPlan& best)
      : arch_(arch), chooser_(chooser), best_(best) {}

  // `problem` is after swap_ab.
  void consider(const GemmProblem& problem, bool swap_ab) {
    int previous_width = 0;
    for (const int max_width : {64, 128, 192, 256}) {
      const SmallVariant variant = {
          problem.mma_a.type,       problem.mma_b.type,       max_width,
          problem.mma_a.mn_major(), problem.mma_b.mn_major(), promotes(problem)};
      kernel_ = kernel_for(kInstances, variant);
      if (kernel_ == nullptr) continue;
      for (int width = previous_width + SmallTile::kWidthStep; width <= max_width;
           width += SmallTile::kWidthStep) {
        for (int groups = 1; groups <= variant.max_warpgroups(); ++groups) {
          SmallPlan plan;
          plan.swap_ab = swap_ab;
          consider_tile(problem, variant, plan, groups * SmallTile::kWarpgroupRows, width);
        }
      }
      previous_width = max_width;
    }
  }

 private:
  void consider_tile(const GemmProblem& problem, const SmallVariant& variant, SmallPlan& plan,
                     int rows, int width) {
    if (rows - SmallTile::kWarpgroupRows >= problem.m || width - SmallTile::kWidthStep >= problem.n)
      return;
    const int64_t tiles = problem.max_tiles(rows, width);
    if (tiles > kMaxExtent || chooser_.rules_out(small_floor(problem, rows, width, arch_))) return;
    plan.schedule = whole_tiles(problem, rows, width);
    const Extent grid = {plan.schedule.tiles_m, plan.schedule.tiles_n, problem.batches};
    if (max(grid.y, grid.z) > kMaxGridY) return;
    SmallShape& shape = plan.shape = shape_for(problem, rows, width);
    const int threads = SmallTile::threads(shape.warpgroups);
    const int most_resident = variant.resident_warps() * 32 / threads;
    for (const Cluster cluster : kClusters) {
      if (grid.x % cluster.m != 0 || grid.y % cluster.n != 0) continue;
      // Larger clusters leave units idle in every wave.
      if (cluster.m * cluster.n > 2 && tiles > 2 * arch_.compute_units) break;
      shape.mma_a.sharers = cluster.n;
      shape.mma_b.sharers = cluster.m;
      for (const int per_unit : {1, 2, 3, 5}) {
        if (per_unit > most_resident ||
            (per_unit > 2 && tiles <= int64_t{per_unit - 1} * arch_.compute_units))
          break;
        shape.per_unit = per_unit;
        offer(problem, plan, {kernel_, grid, {threads}, 0, cluster.m, cluster.n});
      }
    }
  }

  void offer(const GemmProblem& problem, SmallPlan plan, Launch launch) {
    SmallShape& shape = plan.shape;
    launch.shared_bytes = place_stages(shape, problem, arch_);
    if (launch.shared_bytes == 0) return;
    shape.mma_a.sharer_ranks = ranks_of(shape.cluster_n(), shape.cluster_m());
    shape.mma_b.sharer_ranks = ranks_of(shape.cluster_m(), 1);
    const int clusters_m = launch.grid.x / shape.cluster_m();
    const int clusters_n = launch.grid.y / shape.cluster_n();
    shape.mma_a.read_once = problem.batches == 1 && clusters_n == 1 && clusters_m > 1;
    shape.mma_b.read_once = problem.batches == 1 && clusters_m == 1 && clusters_n > 1;
    plan.add(Role::kMain, launch);
    const CallerTile tile =
        caller_tile(problem, plan.swap_ab, plan.schedule.tile_m, plan.schedule.tile_n);
    if (chooser_.prefers(
            kernel_,
            {{"tile_m", tile.m},
             {"tile_n", tile.n},
             {"tile_k", shape.block_k},
             {"swapped", tile.swap_ab},
             {"cluster_m", plan.swap_ab ? shape.cluster_n() : shape.cluster_m()},
             {"cluster_n", plan.swap_ab ? shape.cluster_m() : shape.cluster_n()},
             {"per_unit", plan.shape.per_unit}},
            [problem, plan, arch = arch_] { return small_microseconds(problem, plan, arch); }))
      best_ = plan;
  }

  const Arch& arch_;
  Chooser& chooser_;
  SmallPlan& best_;
  const char* kernel_ = nullptr;
};

}  // namespace

SmallPlan search_hopper_small(const GemmProblem& problem, const Arch& arch, Chooser& chooser) {
  SmallPlan best;
  Search search(arch, chooser, best);
  if (can_run(problem)) search.consider(problem, false);
  if (can_run(problem)) search.consider(problem.transposed(), true);
  return best;
}

void explain_hopper_small(Explanation& text, const GemmProblem& problem, const GemmPlan& plan,
                          const SmallShape& shape) {
  text.parameters.insert(text.parameters.end(),
                         {{"tile_k", shape.block_k},
                          {"cluster_m", plan.swap_ab ? shape.cluster_n() : shape.cluster_m()},
                          {"cluster_n", plan.swap_ab ? shape.cluster_m() : shape.cluster_n()},
                          {"per_unit", shape.per_unit},
                          {"stages", shape.stages}});
  text.reasons.push_back(concat(
      "wgmma with one tile of ", plan.schedule.tile_m, " x ", plan.schedule.tile_n,
      " for each workgroup",
      shape.cluster() > 1 ? concat(", in clusters of ", shape.cluster(), " that multicast,") : "",
      " has the least estimated time"));
  if (problem.is_preshuffled())
    text.reasons.emplace_back("TMA reads the preshuffled weight as it is");
  if (promotes(problem))
    text.reasons.emplace_back("each 128 of K is promoted to fp32 accumulators");
}

}  // namespace wavefit
