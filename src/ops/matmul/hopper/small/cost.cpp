#include "ops/matmul/hopper/small/cost.h"

#include "ops/matmul/hopper/plan.h"

namespace wavefit {
namespace {

// Microseconds on an H100, from scripts/fit-costs.
struct Constants {
  double start = 1.98;
  double per_sharer = 0.00471;
  double per_workgroup = 1.28e-05;
  double pdl_overlap = 0.0913;  // saved where the next kernel finds idle units
  double further_wave = 1.93;
  double further_shared_wave = 0.685;
  double further_round = 0.0203;

  // For one K block of a tile.
  double multiply = 0.00115;  // for each column of a warpgroup
  double read_a = 0.0637;     // for each warpgroup, from shared memory
  double read_b = 3.39e-05;
  double write_per_kb = 2.52e-05;
  double promote_alone = 5.07e-05;  // for each column, with no other warpgroup to overlap
  double promote_latency = 0.13;
  double promote_factor = 1.12;
  double tall_factor = 1.01;  // with three warpgroups
  double min_block = 0.105;
  double per_box = 0.00379;
  double receive_per_kb = 0.00421;
  double per_box_row = 0.000507;
  double fetch_per_kb = 3.26e-05;  // from L2, with no other unit asking
  double crowded_fetch_per_kb = 0.0108;
  double cold_fetch_per_kb = 0.0024;
  double half_line_factor = 2.03;  // on fetching an operand in shorter rows
  double latency = 0.906;
  double preshuffled_factor = 1.07;
  double crowding = 1.23;  // where PDL may put two workgroups on a unit, and leave another idle

  // On an operand's time in memory.
  double memory = 1.07;
  double second_read = 0.254;
  double further_read = 0.189;  // up to eight
  double short_rows = 0.0616;   // as extra bytes in each
  double split_lines = 0.206;
  double hot_line = 0.000377;  // for each request to a line that holds several rows
  double uneven_factor = 1.07;
  double shared_unit_factor = 1.0;

  double write_factor = 0.35;
  double cached_mb = 8.42;
  double store_per_kb = 0.0249;
  double store_per_column = 0.00232;
  double store_per_mb = 0.0676;
  double split_store_factor = 1.6;
  double accumulate_per_kb = 0.0208;
  double hidden_store = 0.874;  // the share that counts, beside another workgroup's main loop
} costs;

constexpr double kKb = 1024;

// Of a whole K block.
double multiply_time(int rows, int width) {
  return costs.multiply * rows / SmallTile::kWarpgroupRows * width;
}

class Estimate {
 public:
  Estimate(const GemmProblem& problem, const SmallPlan& plan, const Arch& arch)
      : problem_(problem),
        schedule_(plan.schedule),
        shape_(plan.shape),
        arch_(arch),
        units_(units_for_clusters(shape_.cluster(), arch)),
        rounds_(ceil_div(schedule_.whole_tiles, units_)),
        waves_(ceil_div(rounds_, shape_.per_unit)) {}

  [[nodiscard]] double total() const {
    const double loop = shape_.k_blocks * overlapped(busy_time() * rounds_, wait_time() * waves_);
    const double memory = read_time(problem_.mma_a, shape_.mma_a, problem_.m, schedule_.tiles_n) +
                          read_time(problem_.mma_b, shape_.mma_b, problem_.n, schedule_.tiles_m) +
                          write_time();
    return costs.start + costs.per_sharer * (shape_.cluster() - 1) +
           costs.per_workgroup * min(schedule_.whole_tiles, units_) +
           costs.further_round * (rounds_ - 1) +
           overlapped(
               loop + (shape_.per_unit > 1 ? costs.further_shared_wave : costs.further_wave) *
                          (waves_ - 1),
               memory * spread_factor()) +
           store_time() - (2 * schedule_.whole_tiles <= units_ ? costs.pdl_overlap : 0.0);
  }

 private:
  // Under PDL the idle units fill first, and those lie unevenly among the card's paths to memory.
  [[nodiscard]] double spread_factor() const {
    if (shape_.per_unit > 1) return costs.shared_unit_factor;
    const double fill = 1.0 * schedule_.whole_tiles / units_;
    return fill > 0.5 && fill < 1 ? 1 + (costs.uneven_factor - 1) * min(5 * (1 - fill), 1.0) : 1.0;
  }

  // How long one tile's K block keeps a unit's tensor cores, shared memory or link to L2 busy.
  [[nodiscard]] double busy_time() const {
    const SmallOperand& a = shape_.mma_a;
    const SmallOperand& b = shape_.mma_b;
    const double steps = shape_.k_steps / 4.0;
    const double kb = (a.bytes + b.bytes) / kKb;
    const double multiply = steps * multiply_time(schedule_.tile_m, schedule_.tile_n) *
                            (promotes(problem_) ? costs.promote_factor : 1.0) *
                            (shape_.warpgroups == 3 ? max(costs.tall_factor, 1.0) : 1.0);
    const double shared =
        steps * shape_.warpgroups * (costs.read_a + costs.read_b * schedule_.tile_n) +
        costs.write_per_kb * kb;
    const double active = min(1.0 * schedule_.whole_tiles / arch_.compute_units, 1.0);
    // The fewer tiles need an operand, the more of its requests wait for memory.
    const auto fetch_of = [&](const SmallOperand& operand, int tiles) {
      return (costs.fetch_per_kb + costs.crowded_fetch_per_kb * active +
              costs.cold_fetch_per_kb / std::sqrt(tiles)) *
             (operand.row_bytes < kBoxRowBytes ? costs.half_line_factor : 1.0) * operand.bytes /
             kKb / operand.sharers;
    };
    const double fetch = (fetch_of(a, schedule_.tiles_n) + fetch_of(b, schedule_.tiles_m)) *
                         (problem_.is_preshuffled() ? costs.preshuffled_factor : 1.0);
    const double rows = costs.per_box_row * (1.0 * a.boxes * a.box_rows / a.sharers +
                                             1.0 * b.boxes * b.box_rows / b.sharers);
    const double time =
        overlapped(max(multiply, shared), overlapped(max(fetch, rows), costs.receive_per_kb * kb));
    if (shape_.per_unit == 1 || rounds_ > 1) return time;
    return time * (1 + (costs.crowding - 1) * min(2 * active, 1.0));
  }

  // The least time between one workgroup's K blocks.
  [[nodiscard]] double wait_time() const {
    const double issue = costs.per_box * max(1.0 * shape_.mma_a.boxes / shape_.mma_a.sharers,
                                             1.0 * shape_.mma_b.boxes / shape_.mma_b.sharers);
    const double in_turn = promotes(problem_)
                               ? costs.promote_latency +
                                     multiply_time(SmallTile::kWarpgroupRows, schedule_.tile_n) +
                                     costs.promote_alone * schedule_.tile_n
                               : 0.0;
    const double refill =
        shape_.stages < shape_.k_blocks ? costs.latency / (shape_.stages - 1) : 0.0;
    return max(max(costs.min_block + issue, in_turn), refill);
  }

  // `tiles` along the other operand each need this one.
  [[nodiscard]] double read_time(const OperandForm& form, const SmallOperand& operand, int rows,
                                 int tiles) const {
    const int element_bytes = size_of(form.type);
    const int reads = tiles / operand.sharers;
    const int64_t stored_row = int64_t{form.mn_major() ? rows : problem_.k} * element_bytes;
    const int span = operand.boxes * operand.row_bytes;
    double factor = costs.memory + (reads > 1 ? costs.second_read : 0.0) +
                    costs.further_read * clamp(reads - 2, 0, 6);
    if (form.mn_major() && span < stored_row) {
      factor *= 1 + costs.short_rows / span +
                (2 * operand.tile_rows % kBoxRowBytes != 0 ? costs.split_lines : 0.0);
    }
    const double requests = stored_row < kBoxRowBytes && !form.preshuffled
                                ? reads * (1.0 * kBoxRowBytes / static_cast<double>(stored_row)) *
                                      min(shape_.k_blocks, shape_.stages)
                                : 0.0;
    return factor * element_bytes * rows * problem_.k * form.batches / arch_.bytes_per_us +
           costs.hot_line * requests;
  }

  // Of the part of the output that L2 cannot hold.
  [[nodiscard]] double write_time() const {
    const double bytes = 2.0 * problem_.m * problem_.n * problem_.batches;
    return costs.write_factor * bytes * bytes / (bytes + costs.cached_mb * kKb * kKb) /
           arch_.bytes_per_us;
  }

  [[nodiscard]] double store_time() const {
    const int inner = problem_.out_is_row_major ? schedule_.tile_n : schedule_.tile_m;
    const double kb = 2.0 * min(schedule_.tile_m, problem_.m) * schedule_.tile_n / kKb;
    const double own =
        (costs.store_per_kb + (problem_.accumulate ? costs.accumulate_per_kb : 0.0)) * kb +
        costs.store_per_column * schedule_.tile_n;
    const double all = costs.store_per_mb * 2 * problem_.m * problem_.n * problem_.batches / kKb /
                       kKb * (2 * inner % kBoxRowBytes != 0 ? costs.split_store_factor : 1.0);
    return (own * rounds_ + all) * (waves_ > 1 && shape_.per_unit > 1 ? costs.hidden_store : 1.0);
  }

  const GemmProblem& problem_;
  const GemmSchedule& schedule_;
  const SmallShape& shape_;
  const Arch& arch_;
  int units_;
  int rounds_;  // tiles on the busiest unit
  int waves_;   // of those, one after another
};

}  // namespace

double small_floor(const GemmProblem& problem, int rows, int width, const Arch& arch) {
  const double k_blocks = 1.0 * problem.k * size_of(problem.mma_a.type) / kBoxRowBytes;
  const auto rounds =
      static_cast<double>(ceil_div(problem.max_tiles(rows, width), arch.compute_units));
  const double factor = promotes(problem) ? costs.promote_factor : 1.0;
  return costs.start - costs.pdl_overlap + costs.further_round * (rounds - 1) +
         k_blocks * factor * multiply_time(rows, width) * rounds * min(costs.crowding, 1.0);
}

double small_microseconds(const GemmProblem& problem, const SmallPlan& plan, const Arch& arch) {
  return Estimate(problem, plan, arch).total();
}

CostModel small_cost_model() { return CostModel::of(__FILE__, costs); }

}  // namespace wavefit
