#include "ops/matmul/hopper/cost.h"

#include <cmath>
#include <utility>

namespace wavefit {
namespace {

// Times are for one K block, but for `start` and `tile`.
struct LoaderCosts {
  double min_block;
  double narrow_factor;  // on min_block, alone on a unit
  double shared_factor;  // with two workgroups on a unit
  double block_per_column;
  double fetch_factor;  // on its requests to L2
  double memory_factor;
  double start;
  double tile;
  double mn_major_factor;
  double cluster_factor;  // since two workgroups then wait for each other
};

// Microseconds on an H100, from scripts/fit-costs.
struct Constants {
  // In the order of LoaderKind.
  LoaderCosts loaders[5] = {{0.232, 0.77, 1.36, 0.00238, 1.72, 0.964, 3.26, 0.695, 0.988, 1.02},
                            {0.292, 0.812, 0.719, 0.00239, 2.34, 1.08, 3.24, 4.91, 0.809, 0.993},
                            {0.45, 1.6, 1.22, 0.00227, 5.53, 0.597, 1.1, 2.26, 1.16, 1.02},
                            {0.596, 1.46, 1.79, 0.00277, 1.08, 1.0, 1.11, 1.58, 1.15, 0.99},
                            {0.304, 1.2, 1.22, 0.00227, 4.2, 1.09, 1.3, 2.25, 1.13, 1.03}};
  double block_scale_factors[5] = {0.927, 1.58, 0.908, 0.992,
                                   0.927};  // in the order of BlockScales
  double unpaired_realigned_factor = 1.04;  // on a wide tile's multiplications
  double split_scale_factor = 1.07;
  double accumulate_per_column = 0.0132;
  double narrow_mn_major_factor = 1.17;  // on its time in memory
  double mma_sync_per_column = 0.0106;
  double realigned_mn_factor = 2.99;  // on a wide tile's min_block
  double unpaired_mn_factor = 1.1;    // in memory, since neighbours' boxes overlap
  double promoted_per_column = 0.00285;
  double min_promoted_block = 0.213;
  double fetch_per_byte = 8.01e-06;  // from L2, with every unit asking
  double copy_latency = 0.96;
  double pdl_overlap = 0.811;  // saved where the next kernel has room beside this one
  double eager_store_per_column = 0.0093;
  double deferred_store_per_column = 0.00561;
  double split_store_factor = 1.11;
  double split_box_factor = 1.61;  // on an MN-major mma_b whose tiles do not start on cache lines
  double min_per_kb = 0.0044;      // from memory, for one workgroup
  double grouped_narrow_factor = 1.24;
  double transposed_store_per_column = 0.00843;
  double reduce = 1.49;
  double reduce_per_byte = 3.87e-07;
  double wide_cluster_reduce = 0.68;
  double cluster_reduce_per_column = 0.0108;
  double cluster_reduce_per_split = 0.0853;
  double memory_factor = 1.15;
  double second_read = 0.234;             // of an operand that several workers read, from memory
  double pdl_prefetch = 0.978;            // on the time in memory
  double pdl_prefetch_when_full = 0.953;  // with most units running two workgroups
  double copy = 3.67;
} costs;

// A long GEMM runs at the card's power limit, so idle units give about half their time back.
constexpr int kLongRounds = 4;
// Too small to fit, but it settles ties.
constexpr double kClusterStart = 0.02;

LoaderCosts costs_of(const GemmProblem& problem, const HopperShape& shape) {
  LoaderCosts loader = costs.loaders[static_cast<int>(shape.loader)];
  const double factor = (problem.mma_a.mn_major() ? loader.mn_major_factor : 1.0) *
                        (shape.cluster > 1 ? loader.cluster_factor : 1.0) *
                        (splits_scales(problem) ? costs.split_scale_factor : 1.0);
  loader.min_block *= factor;
  loader.block_per_column *= factor;
  return loader;
}

// Of mma_a, with its scales. An 8-bit element counts as two bytes of a K that is half as long.
double element_bytes(const GemmProblem& problem) {
  if (problem.packed) return 0.53 * problem.packed->block_cells();
  return problem.is_4_bit() ? 0.52 : 2.0;
}

// The terms that depend on neither the stages, the grid nor the splits.
class TileCosts {
 public:
  TileCosts(const GemmProblem& problem, const GemmSchedule& schedule, const HopperShape& shape,
            const Arch& arch)
      : problem_(problem),
        schedule_(schedule),
        shape_(shape),
        arch_(arch),
        loader_(costs_of(problem, shape)),
        width_(min(schedule.tile_n, problem.n)),
        used_(problem.ragged == Ragged::kN ? min(problem.mma_a.batches, problem.n)
                                           : problem.mma_a.batches),
        a_bytes_(element_bytes(problem_) * narrowing() * problem.m * problem.k * used_),
        b_bytes_(2.0 * narrowing() * problem.n * problem.k * problem.mma_b.batches),
        out_bytes_(2.0 * problem.m * problem.n *
                   (problem.ragged == Ragged::kN ? 1 : problem.batches)) {}

  [[nodiscard]] TimeFloor floor(int per_unit) const;

 protected:
  // Of one K block, alone on its unit.
  struct Block {
    double multiply;
    double least;
    double bytes;
  };

  // An 8-bit K block has twice the elements, for the same bytes and time.
  [[nodiscard]] double narrowing() const { return problem_.is_8_bit() ? 0.5 : 1.0; }

  [[nodiscard]] bool realigns_mn_major() const {
    return shape_.loader == LoaderKind::kRealigned && problem_.mma_a.mn_major();
  }

  [[nodiscard]] double b_factor() const {
    const bool splits_lines = problem_.mma_b.mn_major() && schedule_.tiles_n > 1 &&
                              schedule_.tile_n % HopperTile::kMnBoxRows != 0;
    return splits_lines ? costs.split_box_factor : 1.0;
  }

  [[nodiscard]] double moving(double bytes) const {
    return costs.memory_factor * bytes / arch_.bytes_per_us;
  }

  [[nodiscard]] double dense_memory() const {
    const double again =
        (schedule_.tiles_n > 1 ? a_bytes_ : 0) + (schedule_.tiles_m > 1 ? b_bytes_ : 0);
    const double time =
        moving(loader_.memory_factor * (a_bytes_ + b_factor() * b_bytes_ + out_bytes_) +
               costs.second_read * again);
    if (shape_.narrow && shape_.loader == LoaderKind::kTma && problem_.mma_a.mn_major())
      return time * costs.narrow_mn_major_factor;
    return realigns_mn_major() && shape_.cluster == 1 ? time * costs.unpaired_mn_factor : time;
  }

  [[nodiscard]] double store() const {
    return problem_.out_is_row_major ? 0.0 : costs.transposed_store_per_column * width_;
  }

  [[nodiscard]] double reduce_per_partial() const {
    return costs.reduce_per_byte * 4 * min(schedule_.tile_m, problem_.m) * width_;
  }

  [[nodiscard]] double copy_a() const {
    return costs.copy + moving(2 * a_bytes_ * problem_.mma_a.batches / used_);
  }
  [[nodiscard]] double copy_b() const { return costs.copy + moving(2 * b_bytes_); }

  // The columns of a last wave of few tiles. The narrow tiles come last, unless a raster group
  // mixes them with others.
  [[nodiscard]] int last_width() const {
    const bool edge_is_last =
        problem_.batches == 1 && (schedule_.tiles_n - 1) % schedule_.raster_group == 0;
    return edge_is_last ? problem_.n - (schedule_.tiles_n - 1) * schedule_.tile_n : width_;
  }

  [[nodiscard]] Block block(int columns, bool shares_unit) const {
    const int rows = min(problem_.m, HopperTile::kBlockM);
    double multiply = loader_.block_per_column * round_up(columns, HopperTile::kWidthStep) *
                      (rows > 64 ? 1.0 : 0.5);
    double least = loader_.min_block;
    if (shape_.narrow && shape_.loader != LoaderKind::kTma && !problem_.packed)
      multiply = costs.mma_sync_per_column * round_up(columns, 8);
    if (promotes(problem_)) {
      const double factor = costs.block_scale_factors[static_cast<int>(shape_.block_scales)];
      multiply = factor * costs.promoted_per_column *
                 promoted_loops(problem_, shape_.block_scales, shape_.narrow).width_for(columns);
      least = factor * costs.min_promoted_block;
    }
    if (shape_.loader == LoaderKind::kRealigned && !shape_.narrow && shape_.cluster == 1)
      multiply *= costs.unpaired_realigned_factor;
    if (realigns_mn_major() && !shape_.narrow) least *= costs.realigned_mn_factor;
    if (shape_.narrow) least *= shares_unit ? loader_.shared_factor : loader_.narrow_factor;
    // An MN-major box takes its whole time however few of its rows exist.
    const int copied =
        problem_.mma_b.mn_major() ? round_up(columns, HopperTile::kMnBoxRows) : columns;
    return {multiply, least,
            HopperTile::kBlockK * (rows * element_bytes(problem_) * loader_.fetch_factor +
                                   2.0 * b_factor() * copied / shape_.cluster)};
  }

  const GemmProblem& problem_;
  const GemmSchedule& schedule_;
  const HopperShape& shape_;
  const Arch& arch_;
  LoaderCosts loader_;
  int width_;
  int used_;  // batches of mma_a
  double a_bytes_;
  double b_bytes_;
  double out_bytes_;
};

double cluster_reduce_time(int width, int splits) {
  return costs.cluster_reduce_per_column * width + costs.cluster_reduce_per_split * splits;
}

class Estimate : TileCosts {
 public:
  Estimate(const GemmProblem& problem, const HopperPlan& plan, const Arch& arch)
      : TileCosts(problem, plan.schedule, plan.shape, arch),
        plan_(plan),
        workgroups_(plan.main().grid.x),
        workers_(workgroups_ / shape_.cluster),
        per_unit_(ceil_div(workgroups_, arch.compute_units)),
        busiest_(shape_.cluster_reduce
                     ? ceil_div(workgroups_, units_for_clusters(schedule_.splits, arch))
                     : per_unit_) {}

  [[nodiscard]] double total() const {
    const double loop = problem_.is_grouped() ? grouped_loop() : dense_loop();
    const double memory = problem_.is_grouped()
                              ? (problem_.list ? 0.0 : moving(a_bytes_ + b_bytes_ + out_bytes_))
                              : dense_memory() * pdl_factor();
    double time = loader_.start + std::sqrt(overlapped(loop * loop, memory * memory)) + store();
    const bool starts_early = !problem_.is_grouped() || shape_.loader == LoaderKind::kRealigned;
    if (shape_.narrow && per_unit_ == 1 && starts_early) time -= costs.pdl_overlap;
    if (shape_.cluster > 1) time += kClusterStart;
    if (plan_.has(Role::kFinish))
      time += costs.reduce + reduce_per_partial() * schedule_.split_tiles * schedule_.splits;
    if (shape_.cluster_reduce) time += cluster_reduce_time(width_, schedule_.splits);
    if (shape_.cluster_reduce && !shape_.narrow) time += costs.wide_cluster_reduce;
    if (problem_.accumulate)
      time += costs.accumulate_per_column * width_ * ceil_div(schedule_.whole_tiles, workers_);
    if (plan_.has(Role::kPrepareA)) time += copy_a();
    if (plan_.has(Role::kPrepareB)) time += copy_b();
    return time;
  }

 private:
  [[nodiscard]] double pdl_factor() const {
    if (shape_.pdl_k_blocks == 0 || a_bytes_ < b_bytes_) return 1.0;
    return 2 * workgroups_ > 3 * arch_.compute_units ? costs.pdl_prefetch_when_full
                                                     : costs.pdl_prefetch;
  }

  // What storing a tile adds, before the next one's main loop or during it.
  [[nodiscard]] double tile_store(int columns) const {
    const bool splits_lines = problem_.out_is_row_major && 2 * schedule_.tile_n % kBoxRowBytes != 0;
    return columns *
           (promotes(problem_) ? costs.eager_store_per_column : costs.deferred_store_per_column) *
           (splits_lines ? costs.split_store_factor : 1.0);
  }

  [[nodiscard]] double tile(int columns, double k) const {
    const auto [multiply, least, bytes] = block(columns, busiest_ > 1);
    // Two workgroups of a narrow kernel may land on one unit, unless it starts under PDL.
    const bool crowds = shape_.narrow && shape_.pdl_k_blocks == 0 && !problem_.is_grouped();
    const int sharing = crowds ? 2 : busiest_;
    const double fetch = costs.fetch_per_byte * bytes * sharing *
                         min(workgroups_, arch_.compute_units) / arch_.compute_units;
    const bool holds_a_stage = !promotes(problem_) && !shape_.decodes() && !problem_.is_grouped();
    const int stages =
        min(shape_.mma_a.stages * a_stage_k_blocks(problem_, shape_), shape_.mma_b.stages);
    const bool is_cold = problem_.is_grouped() || schedule_.tiles_n == 1 || schedule_.tiles_m == 1;
    const double latency =
        max(costs.copy_latency / (stages - (holds_a_stage ? 1 : 0)),
            is_cold ? costs.min_per_kb * bytes / 1024 : 0.0) *
        (problem_.is_grouped() && shape_.narrow && shape_.loader == LoaderKind::kTma
             ? costs.grouped_narrow_factor
             : 1.0);
    return loader_.tile + tile_store(columns) +
           max(overlapped(overlapped(multiply * sharing, least), fetch), latency) *
               std::ceil(k * narrowing() / HopperTile::kBlockK);
  }

  [[nodiscard]] double dense_loop() const {
    const auto last = [&](int tiles, double k) {
      return tile(tiles <= schedule_.tiles_m ? last_width() : width_, k);
    };
    const int rounds = schedule_.whole_tiles / workers_;
    const int left_over = schedule_.whole_tiles % workers_;
    double time = rounds > 0 ? rounds * tile(width_, problem_.k) : 0.0;
    if (left_over > 0) time += last(left_over, problem_.k);
    if (rounds >= kLongRounds) {
      const double room = static_cast<double>(ceil_div(schedule_.whole_tiles, workers_)) *
                          arch_.compute_units * per_unit_;
      time *= (1.0 + static_cast<double>(schedule_.whole_tiles) * shape_.cluster / room) / 2;
    }
    if (schedule_.split_tiles == 0) return time;
    return time + ceil_div(schedule_.split_tiles * schedule_.splits, workers_) *
                      last(schedule_.split_tiles, schedule_.k_per_split);
  }

  // The host does not know the groups' sizes, so this takes a spread of them around the mean.
  [[nodiscard]] double grouped_loop() const {
    constexpr double kSpread[] = {0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1.2, 4.0};
    const double groups = problem_.batches;
    const double rows = problem_.list ? static_cast<double>(problem_.list->m) / groups : problem_.m;
    const double k = problem_.ragged == Ragged::kK ? problem_.k / groups : problem_.k;
    double work = 0;
    double longest = 0;
    for (const double factor : kSpread) {
      double columns = problem_.list ? static_cast<double>(problem_.list->n) / groups : problem_.n;
      if (problem_.ragged == Ragged::kN) columns = min(columns * factor / groups, columns);
      const double across = std::ceil(columns / schedule_.tile_n);
      longest = tile(static_cast<int>(std::ceil(columns / across)), k);
      work += longest * across * min(columns, 1.0) * std::ceil(rows / schedule_.tile_m) * groups /
              std::size(kSpread);
    }
    return max(work / workers_ + longest / 2, longest);
  }

  const HopperPlan& plan_;
  int workgroups_;
  int workers_;
  int per_unit_;
  int busiest_;  // workgroups on one unit, since clusters cannot use them all
};

// Each term is Estimate's, with whatever is not yet known taken at its best.
TimeFloor TileCosts::floor(int per_unit) const {
  const auto square = [](double x) { return x * x; };
  const auto fourth = [&](double x) { return square(square(x)); };
  const double k_blocks = problem_.k * narrowing() / HopperTile::kBlockK;
  // A tile's K blocks, with the card full and with no other unit asking L2.
  const auto loops_of = [&](int columns) {
    const auto [multiply, least, bytes] = block(columns, per_unit > 1);
    const double alone = fourth(multiply * per_unit) + fourth(least);
    const double full = alone + fourth(costs.fetch_per_byte * bytes * per_unit);
    return std::pair(k_blocks * std::sqrt(std::sqrt(full)), k_blocks * std::sqrt(std::sqrt(alone)));
  };
  const int tiles = schedule_.whole_tiles;
  const int workers = per_unit * arch_.compute_units / shape_.cluster;
  const int rounds = tiles / workers;
  const int last_wave = tiles % workers;
  const auto [full, alone] = loops_of(width_);
  const int edge = last_width();
  const auto [edge_full, edge_alone] = edge == width_ ? std::pair(full, alone) : loops_of(edge);

  const double share = static_cast<double>(shape_.cluster) / (per_unit * arch_.compute_units);
  const int waves = rounds + (last_wave > 0 ? 1 : 0);
  const double power = waves >= kLongRounds ? (1.0 + tiles * share / waves) / 2 : 1.0;
  const double work = (tiles - schedule_.tiles_m) * full + schedule_.tiles_m * edge_full;
  const double loop = power * (waves * loader_.tile + work * share);
  double memory = dense_memory();
  if (shape_.narrow && a_bytes_ >= b_bytes_)
    memory *= per_unit > 1 ? costs.pdl_prefetch_when_full : costs.pdl_prefetch;

  double fixed = loader_.start + store();
  if (shape_.narrow && per_unit == 1) fixed -= costs.pdl_overlap;
  if (copies_a(problem_, shape_.loader)) fixed += copy_a();
  if (!problem_.mma_b.aligned) fixed += copy_b();
  const double overlap =
      std::sqrt(std::sqrt(std::sqrt(square(fourth(loop)) + square(fourth(memory)))));
  // Rounding must not lift it above an estimate that it equals.
  fixed -= 1e-9 * (fixed + overlap + waves * full);
  return {.any = fixed + overlap,
          .before_last_wave = fixed + power * (waves * loader_.tile + (waves - 1) * alone),
          .last_wave = power * edge_alone,
          .reduce_per_split = reduce_per_partial() * last_wave,
          .width = width_,
          .may_cluster_reduce = rounds == 0 && shape_.cluster == 1};
}

}  // namespace

double TimeFloor::reduction(int splits) const {
  if (splits == 1) return 0.0;
  const double by_kernel = costs.reduce + reduce_per_split * splits;
  return may_cluster_reduce && splits <= HopperShape::kMaxClusterSplits
             ? min(by_kernel, cluster_reduce_time(width, splits))
             : by_kernel;
}

TimeFloor hopper_floor(const GemmProblem& problem, const GemmSchedule& schedule,
                       const HopperShape& shape, int per_unit, const Arch& arch) {
  if (problem.is_grouped()) return {};
  return TileCosts(problem, schedule, shape, arch).floor(per_unit);
}

double hopper_microseconds(const GemmProblem& problem, const HopperPlan& plan, const Arch& arch) {
  return Estimate(problem, plan, arch).total();
}

CostModel hopper_cost_model() { return CostModel::of(__FILE__, costs); }

}  // namespace wavefit
