#include "ops/transpose/cost.h"

#include <numeric>

namespace wavefit {
namespace {

// Microseconds on an H100, from scripts/fit-costs. Those for a part of a tile are of one unit.
struct Constants {
  double start = 1.13;
  double memory = 1.05;
  double tail_per_kb = 0.0711;

  // Extra bytes at each run's ends.
  double in_run = 7.48;
  double unaligned_in_run = 6.72;
  double out_run = 0.741;
  double unaligned_out_run = 62.9;

  double gather_tile = 0.00306;
  double per_in_run = 0.000728;
  double per_in_vector = 0.000439;
  double per_out_run = 0.00389;
  double per_place = 7.23e-06;
  double per_store = 0.00094;
  double per_gathered_element = 0.00106;

  double packed_factor = 1.02;
  double columns_first_factor = 0.987;
  double packed_per_kb = 0.00769;
  double shifted_in_per_kb = 0.0018;
  double shifted_out_per_kb = 0.0261;
  double checked_out_per_kb = 0.0231;
  double checked_per_kb = 0.0417;  // more, for a ragged tile at an edge
  double checked_bytes_factor = 1.05;
  double spanning_tile = 0.0662;
  double halo_factor = 0.00646;  // in memory, where the tile before is long done

  // Extra bytes at each end of what one wave of tiles covers without a gap.
  double in_wave = 2.66;
  double unaligned_in_wave = 20.7;
  double out_wave = 4.74;
  double unaligned_out_wave = 67.9;
  double packed_row_end = 14.7;  // unaligned, in the output
} costs;

// Whether all runs of this length on one side start and end on sectors.
bool has_whole_sectors(const Permutation& p, const GatherTile::Side& side, const TileWalk& walk,
                       int64_t TileWalk::Axis::* tile_step) {
  int64_t steps = p.bytes(int64_t{side.inner} * side.stretch);
  for (int i = 0; i < side.runs.rank; ++i) steps |= side.runs.axes[i].step;
  for (int i = 0; i < walk.rank; ++i) steps |= walk.axes[i].*tile_step;
  return steps % GatherTile::kSectorBytes == 0;
}

// How many tiles along an axis of the walk run at about the same time.
double tiles_in_wave(const TileWalk& walk, int axis) {
  double wave = 600;
  for (int i = 0; i < axis; ++i) wave /= walk.axes[i].tiles.value;
  return clamp(wave, 1.0, 1.0 * walk.axes[axis].tiles.value);
}

// The bytes that they cover, if each has `bytes` and they follow each other on that side.
double covered_bytes(const TileWalk& walk, double bytes, int64_t TileWalk::Axis::* step) {
  int next = -1;
  for (int i = 0; i < walk.rank; ++i) {
    const int64_t own = walk.axes[i].*step;
    if (own > 0 && walk.axes[i].tiles.value > 1 && (next < 0 || own < walk.axes[next].*step))
      next = i;
  }
  return next < 0 ? bytes : static_cast<double>(walk.axes[next].*step) * tiles_in_wave(walk, next);
}

double wave_factor(const TileWalk& walk, double in_bytes, bool in_aligned, double out_bytes,
                   bool out_aligned) {
  return (costs.in_wave + (in_aligned ? 0.0 : costs.unaligned_in_wave)) /
             covered_bytes(walk, in_bytes, &TileWalk::Axis::in_step) +
         (costs.out_wave + (out_aligned ? 0.0 : costs.unaligned_out_wave)) /
             covered_bytes(walk, out_bytes, &TileWalk::Axis::out_step);
}

struct Parts {
  double tile;           // of instructions
  double memory_factor;  // on a copy's time
};

Parts gather_parts(const Permutation& p, const TransposePlan& plan) {
  const GatherTile& tile = plan.gather;
  const double fill =
      1.0 * p.count() / plan.tiles / tile.in.run_count / (tile.in.inner * tile.in.stretch);
  const auto in_bytes = static_cast<double>(p.bytes(int64_t{tile.in.inner} * tile.in.stretch));
  const auto out_bytes = static_cast<double>(p.bytes(tile.out_elements()));
  const bool in_aligned = has_whole_sectors(p, tile.in, plan.walk, &TileWalk::Axis::in_step);
  const bool out_aligned = has_whole_sectors(p, tile.out, plan.walk, &TileWalk::Axis::out_step);
  const double warp_bytes = kGroupThreads * max(p.bits / 8, 4);
  const double stores =
      out_aligned ? std::ceil(out_bytes / warp_bytes) : (out_bytes + 16) / warp_bytes + 0.5;
  const double store =
      costs.per_store + costs.per_gathered_element * GatherTile::word_elements(p.bits);
  return {
      costs.gather_tile + costs.per_place * tile.out_elements() +
          tile.in.run_count * (costs.per_in_run + costs.per_in_vector * tile.in_vectors.divisor) +
          tile.out.run_count * (costs.per_out_run + store * stores * fill),
      1 + (costs.in_run + (in_aligned ? 0.0 : costs.unaligned_in_run)) / in_bytes / 2 +
          (costs.out_run + (out_aligned ? 0.0 : costs.unaligned_out_run)) / out_bytes / 2 +
          wave_factor(plan.walk, in_bytes, in_aligned, out_bytes, out_aligned)};
}

Parts packed_parts(const Permutation& p, const TransposePlan& plan, const PackedTile& tile) {
  const auto tiles_along = [&](int edge) {
    return 1.0 * plan.walk.axes[plan.walk.edge_axes[edge]].tiles.value;
  };
  const double inside = max(tiles_along(0) - (plan.matrix.halo_bytes > 0 ? 2 : 1), 0) /
                        tiles_along(0) * max(tiles_along(1) - 2, 0) / tiles_along(1);
  const double checked = costs.checked_per_kb * (p.bits <= 8 ? costs.checked_bytes_factor : 1.0);
  const double per_kb =
      costs.packed_per_kb +
      (plan.matrix.aligned_inputs ? 0.0 : costs.shifted_in_per_kb + (1 - inside) * checked) +
      (plan.matrix.halo_bytes > 0
           ? costs.shifted_out_per_kb + min(2 / tiles_along(0), 1.0) * costs.checked_out_per_kb
           : 0.0);
  const PackedMatrix& matrix = plan.matrix;
  const auto in_bytes = static_cast<double>(p.bytes(matrix.columns));
  const auto out_bytes = static_cast<double>(p.bytes(matrix.rows));
  const bool has_halo = matrix.halo_bytes > 0;
  const double halo = has_halo
                          ? costs.packed_row_end / out_bytes +
                                costs.halo_factor / tiles_in_wave(plan.walk, plan.walk.edge_axes[0])
                          : 0.0;
  return {per_kb * tile.row_starts() / 1024 + (tile.spans ? costs.spanning_tile : 0.0),
          costs.packed_factor * (plan.walk.edge_axes[1] == 0 ? costs.columns_first_factor : 1.0) +
              halo +
              wave_factor(plan.walk, in_bytes, p.bytes(matrix.columns) % kHaloBytes == 0, out_bytes,
                          p.bytes(matrix.rows) % kHaloBytes == 0)};
}

}  // namespace

double transpose_microseconds(const Permutation& permutation, const TransposePlan& plan,
                              const Arch& arch) {
  const Parts parts =
      plan.packed ? packed_parts(permutation, plan, *plan.packed) : gather_parts(permutation, plan);
  const auto bytes = static_cast<double>(permutation.bytes(permutation.count()));
  const double memory = costs.memory * parts.memory_factor * 2 * bytes / arch.bytes_per_us;
  return costs.start + costs.tail_per_kb * plan.main().shared_bytes / 1024 +
         overlapped(memory,
                    parts.tile * static_cast<double>(ceil_div(plan.tiles, arch.compute_units)));
}

CostModel transpose_cost_model() { return CostModel::of(__FILE__, costs); }

}  // namespace wavefit
