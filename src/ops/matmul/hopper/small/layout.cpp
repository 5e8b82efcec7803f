#include "ops/matmul/hopper/small/layout.h"

#include <bit>

#include "formats/preshuffle.h"
#include "ops/common/tiles.h"

namespace wavefit {
namespace {

// The shortest swizzle that holds so many bytes, if any does.
int swizzle_for(int64_t bytes) {
  return static_cast<int>(
      std::bit_ceil<uint32_t>(clamp<int64_t>(bytes, SmallTile::kKStepBytes, kBoxRowBytes)));
}

// Rows past a tensor's end are slow to copy, so a box has as few as it can.
SmallOperand boxes_of(const OperandForm& form, int rows, int block_bytes, int k_blocks) {
  if (form.preshuffled) {
    const int bytes = k_blocks * block_bytes * rows;
    return {k_blocks * block_bytes, rows, 1, bytes, bytes};
  }
  if (!form.mn_major()) {
    return {block_bytes, rows, k_blocks, round_up(block_bytes * rows, kBoxAlignment),
            k_blocks * block_bytes * rows};
  }
  const int bytes = round_up(2 * rows, min(swizzle_for(2 * rows), kBoxRowBytes / 2));
  const int row_bytes = min(bytes & -bytes, kBoxRowBytes);
  const int box_rows = k_blocks * block_bytes / 2;
  return {row_bytes, box_rows, bytes / row_bytes, row_bytes * box_rows, bytes * box_rows};
}

// `boxed_rows` of the tile's come into a stage.
SmallOperand operand_of(const OperandForm& form, int rows, int tile_rows, int boxed_rows,
                        const SmallShape& shape) {
  SmallOperand operand = boxes_of(form, form.preshuffled ? tile_rows : boxed_rows,
                                  shape.k_steps * SmallTile::kKStepBytes, shape.stage_k_blocks);
  operand.tile_rows = tile_rows;
  operand.in_cells = form.preshuffled;
  if (form.batches > 1)
    operand.batch_step = form.preshuffled ? ceil_div(rows, preshuffle::kCellRows) : 1;
  return operand;
}

// One stage of the codes that fill these boxes.
CodeStages codes_for(const GemmProblem& problem, const SmallOperand& boxes) {
  CodeStages codes = {};
  codes.team_warps = boxes.box_rows * boxes.boxes / 32;
  codes.code_bytes = codes.bytes = boxes.boxes * boxes.box_pitch / 4;
  if (const auto& format = problem.packed) {
    const int strips = boxes.box_rows / packed::kStripRows;
    codes.code_bytes = strips * ceil_div(boxes.boxes * format->bits(), 8) * packed::kCellBytes;
    codes.record_bytes = ceil_div(boxes.boxes, 2) * format->block_groups() * format->record_bytes();
    codes.bytes = codes.code_bytes + strips * codes.record_bytes;
  }
  codes.stage_bytes = round_up(codes.bytes, kBoxAlignment);
  return codes;
}

// How far past its part of a stage the tensor cores read, if they take so many rows.
int overread(const SmallShape& shape, const SmallOperand& operand, bool mn_major, int rows) {
  const int block_bytes = rows * shape.k_steps * SmallTile::kKStepBytes;
  const int step = mn_major || operand.in_cells ? block_bytes : operand.box_pitch;
  return max((shape.stage_k_blocks - 1) * step + block_bytes - operand.room(), 0);
}

// A team always takes the same stages of codes, so it cannot mistake one phase of their barriers
// for another. Gives the bytes, with the tables.
int place_codes(SmallShape& shape, const GemmProblem& problem, int teams) {
  CodeStages& codes = shape.codes;
  const int wanted = teams + max(6 / shape.stage_k_blocks / shape.warpgroups, 2);
  codes.teams = teams;
  codes.stages = min(ceil_div(wanted, teams), CodeStages::kMaxStages / teams) * teams;
  return codes.stages * codes.stage_bytes + (problem.packed ? 0 : PairTables::kBytes);
}

}  // namespace

std::optional<SmallShape> small_shape(const GemmProblem& problem, int rows, int width,
                                      int stage_k_blocks) {
  constexpr int kMaxRecordBytes = 512;  // a box's row has at most 256 elements
  const bool decodes = problem.is_4_bit();
  const int element_bytes = size_of(problem.mma_a.type);
  const int block_bytes = decodes ? kBoxRowBytes : swizzle_for(int64_t{problem.k} * element_bytes);
  SmallShape shape = {};
  shape.warpgroups = ceil_div(rows, SmallTile::kWarpgroupRows);
  shape.block_k = block_bytes / element_bytes;
  shape.k_steps = block_bytes / SmallTile::kKStepBytes;
  shape.k_blocks = ceil_div(problem.k, shape.block_k);
  shape.stage_k_blocks = stage_k_blocks;
  shape.tile_stages = ceil_div(shape.k_blocks, stage_k_blocks);
  shape.mma_a =
      operand_of(problem.mma_a, problem.m, rows, decodes ? rows : min(problem.m, rows), shape);
  shape.mma_b = operand_of(problem.mma_b, problem.n, width, min(problem.n, width), shape);
  const int row_vectors = (problem.out_is_row_major ? width : rows) / 8;
  shape.stored_rows = 128 * shape.warpgroups / row_vectors;
  shape.row_reciprocal = ceil_div(1 << 16, row_vectors);
  shape.mma_a.offset = SmallShape::kStages;
  shape.mma_b.offset = SmallShape::kStages + shape.mma_a.room();
  shape.stage_bytes = shape.mma_a.room() + shape.mma_b.room();
  if (!decodes)
    return stage_k_blocks == 1 || shape.tile_stages > 1 ? std::optional(shape) : std::nullopt;
  shape.codes = codes_for(problem, shape.mma_a);
  shape.mma_a.bytes = 0;
  return shape.codes.record_bytes <= kMaxRecordBytes ? std::optional(shape) : std::nullopt;
}

int place_stages(SmallShape& shape, const GemmProblem& problem, const SmallVariant& variant,
                 const Arch& arch) {
  constexpr int kMaxTeams = 4;  // more would only queue for shared memory
  const int rows = shape.mma_a.tile_rows;
  const int width = shape.mma_b.tile_rows;
  const int staging = max(problem.out_is_row_major ? rows * SmallShape::staged_pitch(width)
                                                   : width * SmallShape::staged_pitch(rows),
                          rows * kBoxRowBytes);
  // The driver keeps 1 KB for each workgroup.
  const int room = (arch.shared_bytes + 1024) / shape.per_unit - 1024;
  // An old output is best loaded beside the main loop, if that leaves enough stages.
  const bool has_room =
      SmallShape::kStages + staging + min(shape.tile_stages, 4) * shape.stage_bytes <= room;
  const bool stages_apart =
      (problem.accumulate && has_room && !variant.decodes) || shape.is_persistent();
  const int past_a = overread(shape, shape.mma_a, variant.a_mn_major,
                              shape.warpgroups * SmallTile::kWarpgroupRows);
  const int after = max(max(past_a - shape.mma_b.room(), stages_apart ? staging : 0),
                        overread(shape, shape.mma_b, variant.b_mn_major, width));
  const auto all = static_cast<int>(min(
      int64_t{shape.tile_stages} * (shape.tiles + min(shape.longer, 1)), SmallTile::kMaxStages));
  const auto stages_beside = [&](int bytes) {
    return min((room - SmallShape::kStages - after - bytes) / shape.stage_bytes, all);
  };

  int code_bytes = 0;
  if (variant.decodes) {
    const int decoders = variant.warps(0) - 4 * shape.warpgroups - SmallTile::kProducerWarps;
    if (rows * shape.stage_k_blocks % 32 != 0) return 0;
    int teams = min(min(decoders / shape.codes.team_warps, all), kMaxTeams);
    if (teams == 0) return 0;
    for (;; --teams) {
      code_bytes = place_codes(shape, problem, teams);
      if (teams == 1 || stages_beside(code_bytes) >= min(teams + 1, all)) break;
    }
  }
  shape.stages = stages_beside(code_bytes);
  const int least_stages = max(max(shape.cluster_m(), shape.cluster_n()) + 1, 3);
  if (shape.stages < min(all, least_stages)) return 0;
  shape.codes.offset = SmallShape::kStages + shape.stages * shape.stage_bytes;
  shape.codes.tables = shape.codes.offset + shape.codes.stages * shape.codes.stage_bytes;
  const int end = shape.codes.offset + code_bytes;
  shape.staging = stages_apart ? end : SmallShape::kStages;
  const int bytes = max(end + after, shape.staging + staging);
  if (bytes > room) return 0;
  return shape.per_unit == 1 ? alone_on_unit(bytes, arch) : bytes;
}

}  // namespace wavefit
