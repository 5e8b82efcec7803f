#include "ops/matmul/hopper/small/cost.h"

#include "ops/matmul/hopper/plan.h"

namespace wavefit {
namespace {

struct DecoderCosts {
  double start;
  double per_row;  // of a K block
  double latency;  // of a team, for one stage
  double mn_major_factor;
  double memory_factor;
};

// Microseconds on an H100, from scripts/fit-costs.
struct Constants {
  double start = 2.23;
  double per_sharer = 0.00247;
  double per_workgroup = 1.46e-05;
  double pdl_overlap = 0.18;  // saved where the next kernel finds idle units
  double further_wave = 2.79;
  double further_shared_wave = 0.97;
  double further_round = 0.0399;

  // For one K block of a tile.
  double multiply = 0.00119;  // for each column of a warpgroup
  double read_a = 0.049;      // for each warpgroup, from shared memory
  double read_b = 0.000306;
  double write_per_kb = 4.27e-05;
  double promote_alone = 2.71e-05;  // for each column, with no other warpgroup to overlap
  double promote_latency = 0.0954;
  double promote_factor = 1.05;
  double tall_factor = 0.999;  // with three warpgroups
  double min_block = 0.113;
  double per_box = 0.00185;
  double receive_per_kb = 0.00124;
  double per_box_row = 0.000281;
  double fetch_per_kb = 2.4e-05;  // from L2, with no other unit asking
  double crowded_fetch_per_kb = 0.00856;
  double cold_fetch_per_kb = 0.000204;
  double half_line_factor = 2.58;    // on fetching an operand in shorter rows
  double split_row_factor = 1.18;    // or in rows that do not start on a cache line
  double missing_row = 0.0013;       // of a box, past the operand's end
  double missing_row_beside = 1.15;  // on that, where it adds to the fetches
  double latency = 1.01;
  double preshuffled_factor = 1.22;
  double crowding = 1.26;  // where PDL may put two workgroups on a unit, and leave another idle

  // On an operand's time in memory.
  double memory = 1.03;
  double second_read = 0.299;
  double further_read = 0.229;   // up to eight
  double short_rows = 0.0565;    // as extra bytes in each
  double single_lines = 0.0187;  // where a stage has just one cache line of each row
  double idle_share = 0.109;     // for the room that the last round of tiles leaves
  double split_lines = 0.349;
  double hot_line = 0.000596;  // for each request to a line that holds several rows
  double uneven_factor = 1.05;
  double shared_unit_factor = 0.994;

  double write_factor = 0.487;
  double cached_mb = 6.72;
  double store_per_kb = 0.0169;
  double store_per_column = 0.00146;
  double store_per_mb = 0.093;
  double split_store_factor = 1.24;
  double accumulate_per_kb = 0.0241;
  double hidden_store = 0.977;  // the share that counts, beside another workgroup's main loop
  double late_output = 0.0351;  // where it is loaded after the main loop
  double late_output_per_kb = 0.0156;
  double accumulate_read_factor = 0.141;

  double stage_k_block = 0.0304;  // the least for each K block, where a stage has several
  double first_stage_per_kb = 0.00497;
  double paired_promote_latency = 0.0608;

  // Where a workgroup has several tiles.
  double persistent_start = 0.0909;
  double further_tile = 1.13;
  double further_shared_tile = 1.12;
  double persistent_store = 1.56;
  double persistent_write_factor = 1.01;
  double persistent_split_factor = 1.5;
  double persistent_read_factor = 1.03;

  // In the order of decoder_kind.
  DecoderCosts decoders[3] = {{0.849, 0.00177, 0.491, 1.03, 1.74},
                              {0.712, 0.00116, 0.298, 1.02, 1.37},
                              {0.897, 0.00114, 0.395, 1.27, 0.862}};
  double decoded_read_a = 0.0407;
  double decoded_read_b = 0.00077;
  double decoded_multiply_factor = 0.253;
  double code_latency = 0.823;
  double decoded_refill = 0.704;
  double half_cell_factor = 1.06;  // where a stage takes half of each cell that it loads
} costs;

constexpr double kKb = 1024;

// Of a whole K block.
double multiply_time(int rows, int width) {
  return costs.multiply * ceil_div(rows, SmallTile::kWarpgroupRows) * width;
}

double multiply_factor(const GemmProblem& problem) {
  if (problem.is_4_bit()) return costs.decoded_multiply_factor;
  return promotes(problem) ? costs.promote_factor : 1.0;
}

const DecoderCosts& decoder_of(const GemmProblem& problem) {
  return costs.decoders[decoder_kind(problem)];
}

// How long one tile's K block keeps shared memory busy, if its weight is decoded.
double decoding_time(const GemmProblem& problem, int rows, int width) {
  const DecoderCosts& decoder = decoder_of(problem);
  return decoder.per_row * rows * (problem.mma_a.mn_major() ? decoder.mn_major_factor : 1.0) +
         ceil_div(rows, SmallTile::kWarpgroupRows) *
             (costs.decoded_read_a + costs.decoded_read_b * width);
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
    const double reads =
        (problem_.is_4_bit()
             ? weight_time()
             : read_time(problem_.mma_a, shape_.mma_a, problem_.m, schedule_.tiles_n)) +
        read_time(problem_.mma_b, shape_.mma_b, problem_.n, schedule_.tiles_m) +
        (problem_.accumulate ? costs.accumulate_read_factor * out_bytes() / arch_.bytes_per_us
                             : 0.0);
    const double start =
        costs.start + costs.per_sharer * (shape_.cluster() - 1) +
        costs.per_workgroup * min(schedule_.whole_tiles, units_) +
        costs.further_round * (rounds_ - 1) +
        costs.first_stage_per_kb * (shape_.stage_k_blocks - 1) * block_kb(shape_.stage_bytes) +
        (problem_.is_4_bit() ? decoder_of(problem_).start : 0.0);
    const bool shares_unit = shape_.per_unit > 1;
    if (shape_.is_persistent()) {
      const double gaps =
          (shares_unit ? costs.further_shared_tile : costs.further_tile) * (waves_ - 1) +
          costs.persistent_store * tile_store_time() * (waves_ - 1);
      return start + costs.persistent_start + tile_store_time() +
             overlapped(loop + gaps,
                        costs.persistent_read_factor * reads +
                            costs.persistent_write_factor *
                                (splits_lines() ? costs.persistent_split_factor : 1.0) *
                                write_time());
    }
    return start +
           overlapped(
               loop + (shares_unit ? costs.further_shared_wave : costs.further_wave) * (waves_ - 1),
               (reads + costs.write_factor * write_time()) * spread_factor()) +
           store_time() - (2 * schedule_.whole_tiles <= units_ ? costs.pdl_overlap : 0.0);
  }

 private:
  // One K block's share of a stage's bytes.
  [[nodiscard]] double block_kb(int bytes) const { return bytes / kKb / shape_.stage_k_blocks; }
  [[nodiscard]] double out_bytes() const {
    return 2.0 * problem_.m * problem_.n * problem_.batches;
  }

  // Under PDL the idle units fill first, and those lie unevenly among the card's paths to memory.
  [[nodiscard]] double spread_factor() const {
    const double fill = 1.0 * schedule_.whole_tiles / units_;
    if (shape_.per_unit > 1)
      return costs.shared_unit_factor +
             (rounds_ > 1 ? costs.idle_share * (rounds_ / fill - 1) : 0.0);
    return fill > 0.5 && fill < 1 ? 1 + (costs.uneven_factor - 1) * min(5 * (1 - fill), 1.0) : 1.0;
  }

  // How long one tile's K block keeps a unit's tensor cores, shared memory or link to L2 busy.
  [[nodiscard]] double busy_time() const {
    const SmallOperand& a = shape_.mma_a;
    const SmallOperand& b = shape_.mma_b;
    const double steps = shape_.k_steps / 4.0;
    const double kb = block_kb(a.bytes + b.bytes + shape_.codes.bytes);
    const double multiply = steps * multiply_time(schedule_.tile_m, schedule_.tile_n) *
                            multiply_factor(problem_) *
                            (shape_.warpgroups == 3 ? max(costs.tall_factor, 1.0) : 1.0);
    const double shared =
        problem_.is_4_bit()
            ? decoding_time(problem_, schedule_.tile_m, schedule_.tile_n) * half_cell_factor()
            : steps * shape_.warpgroups * (costs.read_a + costs.read_b * schedule_.tile_n) +
                  costs.write_per_kb * kb;
    const double active = min(1.0 * schedule_.whole_tiles / arch_.compute_units, 1.0);
    // The fewer tiles need an operand, the more of its requests wait for memory.
    const auto fetch_of = [&](const SmallOperand& operand, int tiles) {
      return (costs.fetch_per_kb + costs.crowded_fetch_per_kb * active +
              costs.cold_fetch_per_kb / std::sqrt(tiles)) *
             (operand.row_bytes < kBoxRowBytes ? costs.half_line_factor : 1.0) *
             block_kb(operand.bytes) / operand.sharers;
    };
    const double fetch = (fetch_of(a, schedule_.tiles_n) + fetch_of(b, schedule_.tiles_m)) *
                         (problem_.is_preshuffled() ? costs.preshuffled_factor : 1.0) *
                         (splits_rows() ? max(costs.split_row_factor, 1.0) : 1.0);
    const double rows =
        costs.per_box_row / shape_.stage_k_blocks *
        (1.0 * a.boxes * a.box_rows / a.sharers + 1.0 * b.boxes * b.box_rows / b.sharers);
    const double time =
        overlapped(problem_.is_4_bit() ? overlapped(multiply, shared) : max(multiply, shared),
                   overlapped(max(max(fetch, rows + missing_time()),
                                  fetch + costs.missing_row_beside * missing_time()),
                              costs.receive_per_kb * kb));
    if (shape_.per_unit == 1 || rounds_ > 1) return time;
    return time * (1 + (costs.crowding - 1) * min(2 * active, 1.0));
  }

  [[nodiscard]] bool splits_rows() const {
    return !(problem_.mma_a.mn_major() && problem_.mma_b.mn_major()) &&
           int64_t{problem_.k} * size_of(problem_.mma_b.type) % kBoxRowBytes != 0;
  }

  // TMA is slow on rows past the end of a K-major operand, and the last tile sets the pace.
  [[nodiscard]] double missing_time() const {
    const auto missing = [](const OperandForm& form, const SmallOperand& operand, int rows) {
      if (form.mn_major() || form.preshuffled || rows < operand.tile_rows) return 0;
      return min(round_up(rows, operand.tile_rows) - rows, operand.tile_rows / operand.sharers);
    };
    const int rows = (problem_.is_4_bit() ? 0 : missing(problem_.mma_a, shape_.mma_a, problem_.m)) +
                     missing(problem_.mma_b, shape_.mma_b, problem_.n);
    return costs.missing_row * rows / rounds_;
  }

  // The least time between one workgroup's K blocks.
  [[nodiscard]] double wait_time() const {
    const double issue = costs.per_box * max(1.0 * shape_.mma_a.boxes / shape_.mma_a.sharers,
                                             1.0 * shape_.mma_b.boxes / shape_.mma_b.sharers);
    const int k_blocks = shape_.stage_k_blocks;
    const double in_turn =
        promotes(problem_) ? (k_blocks > 1 ? costs.paired_promote_latency : costs.promote_latency) +
                                 multiply_time(SmallTile::kWarpgroupRows, schedule_.tile_n) +
                                 costs.promote_alone * schedule_.tile_n
                           : 0.0;
    const bool refills = shape_.stages < shape_.tile_stages || shape_.is_persistent();
    const double latency = problem_.is_4_bit() ? costs.decoded_refill : costs.latency;
    const double refill = refills ? latency / max(shape_.stages - 1, 1) : 0.0;
    const double stage =
        max(costs.min_block + issue + costs.stage_k_block * (k_blocks - 1), refill);
    if (!problem_.is_4_bit()) return max(stage / k_blocks, in_turn);
    const CodeStages& codes = shape_.codes;
    const double team = decoder_of(problem_).latency / codes.teams;
    return overlapped(overlapped(stage, team), costs.code_latency / codes.stages) / k_blocks;
  }

  [[nodiscard]] double half_cell_factor() const {
    return problem_.packed && shape_.mma_a.boxes == 1 ? max(costs.half_cell_factor, 1.0) : 1.0;
  }

  [[nodiscard]] double weight_time() const {
    const double bytes = problem_.packed ? 0.53 * problem_.packed->block_cells() : 0.52;
    return decoder_of(problem_).memory_factor * bytes * problem_.m * problem_.k /
           arch_.bytes_per_us;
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
    if (!form.mn_major() && shape_.stage_k_blocks == 1 && shape_.k_blocks > 1)
      factor *= 1 + costs.single_lines;
    const double requests = stored_row < kBoxRowBytes && !form.preshuffled
                                ? reads * (1.0 * kBoxRowBytes / static_cast<double>(stored_row)) *
                                      min(shape_.k_blocks, shape_.stages * shape_.stage_k_blocks)
                                : 0.0;
    return factor * element_bytes * rows * problem_.k * form.batches / arch_.bytes_per_us +
           costs.hot_line * requests;
  }

  // Of the part of the output that L2 cannot hold.
  [[nodiscard]] double write_time() const {
    return out_bytes() * out_bytes() / (out_bytes() + costs.cached_mb * kKb * kKb) /
           arch_.bytes_per_us;
  }

  [[nodiscard]] bool splits_lines() const {
    const int inner = problem_.out_is_row_major ? schedule_.tile_n : schedule_.tile_m;
    return 2 * inner % kBoxRowBytes != 0;
  }

  [[nodiscard]] double tile_store_time() const {
    const double kb = 2.0 * min(schedule_.tile_m, problem_.m) * schedule_.tile_n / kKb;
    const double late = problem_.accumulate && !shape_.stages_apart()
                            ? costs.late_output + costs.late_output_per_kb * kb
                            : 0.0;
    return late +
           (costs.store_per_kb + (problem_.accumulate ? costs.accumulate_per_kb : 0.0)) * kb +
           costs.store_per_column * schedule_.tile_n;
  }

  [[nodiscard]] double store_time() const {
    const double all = costs.store_per_mb * out_bytes() / kKb / kKb *
                       (splits_lines() ? costs.split_store_factor : 1.0);
    return (tile_store_time() * rounds_ + all) *
           (waves_ > 1 && shape_.per_unit > 1 ? costs.hidden_store : 1.0);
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
  const double multiply = multiply_factor(problem) * multiply_time(rows, width);
  const double block =
      problem.is_4_bit() ? overlapped(multiply, decoding_time(problem, rows, width)) : multiply;
  return costs.start - costs.pdl_overlap + costs.further_round * (rounds - 1) +
         k_blocks * block * rounds * min(costs.crowding, 1.0);
}

double small_microseconds(const GemmProblem& problem, const SmallPlan& plan, const Arch& arch) {
  return Estimate(problem, plan, arch).total();
}

CostModel small_cost_model() { return CostModel::of(__FILE__, costs); }

}  // namespace wavefit
