#include "ops/matmul/hopper/small/plan.h"

#include "core/error.h"
#include "ops/matmul/hopper/plan.h"
#include "ops/matmul/hopper/small/chained.h"
#include "ops/matmul/hopper/small/cost.h"
#include "ops/matmul/hopper/small/instances.h"
#include "ops/matmul/hopper/small/layout.h"

namespace wavefit {
namespace {

constexpr Instance<SmallVariant> kInstances[] = {
    // clang-format off
    WF_KERNELS_hopper_small(WF_INSTANCE)
    WF_KERNELS_hopper_small_8bit(WF_INSTANCE)
    WF_KERNELS_hopper_small_decoding(WF_INSTANCE)
    // clang-format on
};

struct Cluster {
  int m;
  int n;
};

constexpr Cluster kClusters[] = {{1, 1}, {2, 1}, {1, 2}, {3, 1}, {1, 3}, {2, 2},
                                 {4, 1}, {1, 4}, {3, 2}, {2, 3}, {4, 2}, {2, 4}};

// A length that is not whole vectors needs the persistent kernel's shifted stores.
bool can_run(const GemmProblem& problem) {
  return !problem.is_grouped() && (!problem.is_4_bit() || problem.batches == 1) &&
         problem.mma_a.aligned && problem.mma_b.aligned &&
         problem.scale_kind != ScaleKind::kBlocks &&
         (problem.is_8_bit() || !problem.is_preshuffled()) &&
         (problem.out_is_row_major ? problem.n : problem.m) % 8 == 0;
}

// A bit for each of so many workgroups, whose ranks are `step` apart.
int ranks_of(int count, int step) {
  int ranks = 0;
  for (int i = 0; i < count; ++i) ranks |= 1 << i * step;
  return ranks;
}

// Makes the grid one row of clusters that the card holds at once, and deals them the tiles. Another
// stream's kernel may hold some units, so many tiles take several such waves.
Extent deal_tiles(SmallShape& shape, int tiles, const Arch& arch) {
  constexpr int kMaxTiles = 24;
  const int wave = shape.per_unit * units_for_clusters(shape.cluster(), arch) / shape.cluster();
  const int shares = tiles / shape.cluster();
  const int clusters = wave * ceil_div(shares, wave * kMaxTiles);
  shape.tiles = shares / clusters;
  shape.longer = shares % clusters * shape.cluster_m();
  return {clusters * shape.cluster_m(), shape.cluster_n()};
}

class Search {
 public:
  // `problem` is after swap_ab.
  Search(const GemmProblem& problem, bool swap_ab, const Arch& arch, Chooser& chooser,
         SmallPlan& best)
      : problem_(problem), swap_ab_(swap_ab), arch_(arch), chooser_(chooser), best_(best) {}

  void run() {
    if (!can_run(problem_)) return;
    const int row_step = problem_.is_4_bit() && !problem_.mma_a.mn_major()
                             ? packed::kStripRows
                             : SmallTile::kWarpgroupRows;
    int previous_width = 0;
    for (const int max_width : {64, 128, 192, 256}) {
      variant_ = {problem_.mma_a.type,       problem_.mma_b.type,       max_width,
                  problem_.mma_a.mn_major(), problem_.mma_b.mn_major(), promotes(problem_),
                  problem_.is_4_bit()};
      kernel_ = kernel_for(kInstances, variant_);
      if (kernel_ == nullptr) continue;
      const int max_rows = variant_.max_warpgroups() * SmallTile::kWarpgroupRows;
      for (int width = (variant_.promotes ? 0 : previous_width) + SmallTile::kWidthStep;
           width <= max_width && width - SmallTile::kWidthStep < problem_.n;
           width += SmallTile::kWidthStep) {
        for (int rows = row_step; rows <= max_rows && rows - row_step < problem_.m;
             rows += row_step)
          consider_tile(rows, width);
      }
      previous_width = max_width;
    }
  }

 private:
  void consider_tile(int rows, int width) {
    constexpr int kMaxStageRows = 384;  // of both operands, where a stage has several K blocks
    const int64_t tiles = problem_.max_tiles(rows, width);
    if (tiles > kMaxExtent || chooser_.rules_out(small_floor(problem_, rows, width, arch_))) return;
    SmallPlan plan;
    plan.swap_ab = swap_ab_;
    plan.schedule = whole_tiles(problem_, rows, width);
    for (const int k_blocks : {1, 2, 4}) {
      const bool suits = variant_.promotes
                             ? k_blocks == (variant_.promotes_in_pairs(width) ? 2 : 1)
                             : k_blocks == 1 || k_blocks * (rows + width) <= kMaxStageRows;
      const auto shape = suits ? small_shape(problem_, rows, width, k_blocks) : std::nullopt;
      if (!shape) continue;
      plan.shape = *shape;
      consider_clusters(plan);
    }
  }

  void consider_clusters(SmallPlan& plan) {
    constexpr int kMaxPersistentKBlocks = 32;  // a longer tile hardly gains from an early start
    const GemmSchedule& schedule = plan.schedule;
    const int tiles = schedule.whole_tiles;
    const Extent grid = {schedule.tiles_m, schedule.tiles_n, problem_.batches};
    SmallShape& shape = plan.shape;
    const int warps = variant_.warps(shape.warpgroups);
    for (const Cluster cluster : kClusters) {
      if (grid.x % cluster.m != 0 || grid.y % cluster.n != 0 || (variant_.decodes && cluster.n > 1))
        continue;
      // Larger clusters leave units idle in every wave.
      if (cluster.m * cluster.n > 2 && tiles > 2 * arch_.compute_units) break;
      shape.mma_a.sharers = cluster.n;
      shape.mma_b.sharers = cluster.m;
      for (const int per_unit : {1, 2, 3, 5}) {
        if (per_unit * warps > variant_.resident_warps() ||
            (per_unit > 2 && tiles <= int64_t{per_unit - 1} * arch_.compute_units))
          break;
        shape.per_unit = per_unit;
        if (max(grid.y, grid.z) <= kMaxGridY) offer(plan, grid);
        if (tiles <= per_unit * arch_.compute_units || shape.cluster() > 2 ||
            (shape.k_blocks > kMaxPersistentKBlocks && !variant_.decodes))
          continue;
        SmallPlan persistent = plan;
        const Extent row = deal_tiles(persistent.shape, tiles, arch_);
        offer(persistent, row);
      }
    }
  }

  void offer(SmallPlan plan, const Extent& grid) {
    SmallShape& shape = plan.shape;
    const int shared_bytes = place_stages(shape, problem_, variant_, arch_);
    if (shared_bytes == 0) return;
    shape.mma_a.sharer_ranks = ranks_of(shape.cluster_n(), shape.cluster_m());
    shape.mma_b.sharer_ranks = ranks_of(shape.cluster_m(), 1);
    const int clusters_m = plan.schedule.tiles_m / shape.cluster_m();
    const int clusters_n = plan.schedule.tiles_n / shape.cluster_n();
    shape.mma_a.read_once = problem_.batches == 1 && clusters_n == 1 && clusters_m > 1;
    shape.mma_b.read_once = problem_.batches == 1 && clusters_m == 1 && clusters_n > 1;
    plan.add(Role::kMain, {kernel_,
                           grid,
                           {32 * variant_.warps(shape.warpgroups)},
                           shared_bytes,
                           shape.cluster_m(),
                           shape.cluster_n()});
    const CallerTile tile =
        caller_tile(problem_, swap_ab_, plan.schedule.tile_m, plan.schedule.tile_n);
    const CallerTile cluster =
        caller_tile(problem_, swap_ab_, shape.cluster_m(), shape.cluster_n());
    if (chooser_.prefers(kernel_,
                         {{"tile_m", tile.m},
                          {"tile_n", tile.n},
                          {"tile_k", shape.stage_k()},
                          {"swapped", tile.swap_ab},
                          {"cluster_m", cluster.m},
                          {"cluster_n", cluster.n},
                          {"per_unit", shape.per_unit},
                          {"persistent", shape.is_persistent() ? 1 : 0}},
                         [problem = problem_, plan, arch = arch_] {
                           return small_microseconds(problem, plan, arch);
                         }))
      best_ = plan;
  }

  const GemmProblem& problem_;
  bool swap_ab_;
  const Arch& arch_;
  Chooser& chooser_;
  SmallPlan& best_;
  SmallVariant variant_ = {};
  const char* kernel_ = nullptr;
};

}  // namespace

int decoder_kind(const GemmProblem& problem) {
  if (!problem.packed) return 0;
  return is_integer(problem.packed->code) && !splits_scales(problem) ? 1 : 2;
}

SmallPlan search_hopper_small(const GemmProblem& problem, const Arch& arch, Chooser& chooser) {
  SmallPlan best;
  Search(problem, false, arch, chooser, best).run();
  if (!problem.is_4_bit()) Search(problem.transposed(), true, arch, chooser, best).run();
  const SmallPlan chained = search_hopper_chained(problem, arch, chooser);
  return chained.has(Role::kMain) ? chained : best;
}

void explain_hopper_small(Explanation& text, const GemmProblem& problem, const GemmPlan& plan,
                          const SmallShape& shape) {
  if (shape.is_chained) return explain_hopper_chained(text, shape);
  const CallerTile cluster =
      caller_tile(problem, plan.swap_ab, shape.cluster_m(), shape.cluster_n());
  text.parameters.insert(text.parameters.end(), {{"tile_k", shape.stage_k()},
                                                 {"cluster_m", cluster.m},
                                                 {"cluster_n", cluster.n},
                                                 {"per_unit", shape.per_unit},
                                                 {"persistent", shape.is_persistent() ? 1 : 0},
                                                 {"stages", shape.stages}});
  text.reasons.push_back(concat(
      "wgmma with ", shape.is_persistent() ? "a few tiles" : "one tile", " of ",
      plan.schedule.tile_m, " x ", plan.schedule.tile_n, " for each workgroup",
      shape.cluster() > 1 ? concat(", in clusters of ", shape.cluster(), " that multicast,") : "",
      " has the least estimated time"));
  if (problem.is_4_bit()) {
    text.reasons.push_back(
        concat(shape.codes.warps(), " warps decode the quantised weight into shared memory"));
  }
  if (problem.is_preshuffled())
    text.reasons.emplace_back("TMA reads the preshuffled weight as it is");
  if (promotes(problem))
    text.reasons.emplace_back("each 128 of K is promoted to fp32 accumulators");
}

}  // namespace wavefit
