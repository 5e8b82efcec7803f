#include "ops/matmul/hopper/launch.h"

#include "formats/preshuffle.h"
#include "ops/matmul/common/launch.h"

namespace wavefit {
namespace {

// A stride that is never used must still be a multiple of 16 bytes.
int64_t usable_stride(int64_t bytes, int64_t count) { return count > 1 ? bytes : 16; }

TmaShape boxes_of(const MatrixStack& operand, const OperandForm& form, int lines,
                  const RingShape& ring, const Matmul& matmul) {
  const bool mn_major = form.mn_major();
  const int64_t bytes = size_of(form.type);
  const int rows = mn_major ? matmul.k : lines;
  const int batches = operand.batch_stride != 0 ? matmul.batches : 1;
  TmaShape boxes = {
      .data = operand.data,
      .rows = rows,
      .row_bytes = bytes * (mn_major ? lines : matmul.k),
      .stride_bytes = usable_stride(bytes * leading_stride(operand, form.major), rows),
      .box_rows = mn_major ? HopperTile::kDepth : ring.box_lines,
      .element_bytes = size_of(form.type),
      .batches = batches,
      .batch_stride_bytes = usable_stride(bytes * operand.batch_stride, batches),
      .reads_ahead = matmul.ragged == Ragged::kNone};
  // Where rows start inside a sector, reading ahead is a fifth slower.
  boxes.reads_ahead &= is_aligned(operand.data, 32) && boxes.stride_bytes % 32 == 0;
  if (matmul.ragged == Ragged::kK) {  // see BoxFeeder::feed
    boxes.batches = boxes.rows;
    boxes.batch_stride_bytes = boxes.stride_bytes;
    boxes.rows = HopperTile::kDepth;
  }
  return boxes;
}

TmaShape packed_boxes(const Weight4bit& weight, const OperandForm& form, const Matmul& matmul) {
  const bool mn_major = form.mn_major();
  const int box_row_bytes = mn_major ? HopperTile::kRows / 2 : kBoxRowBytes;
  return {.data = weight.packed,
          .rows = mn_major ? matmul.k : matmul.m,
          .row_bytes = (mn_major ? matmul.m : matmul.k) / 2,
          .stride_bytes = leading_stride(matmul.mma_a, form.major) / 2,
          .box_rows = FourBitSlot::kPackedBytes / box_row_bytes,
          .box_row_bytes = box_row_bytes,
          .batches = matmul.batches,
          .batch_stride_bytes = usable_stride(matmul.mma_a.batch_stride / 2, matmul.batches),
          .reads_ahead = true};
}

// Its rows are cells, of all batches. Its batches are pieces of the depth, of which each
// workgroup that shares a step copies its own.
TmaShape cell_boxes(const MatrixStack& operand, const OperandForm& form, int lines,
                    const RingShape& ring, int sharers, const Matmul& matmul) {
  using namespace preshuffle;
  const int64_t line_bytes = pitch(matmul.k, size_of(form.type));
  return {.data = operand.data,
          .rows = padded_rows(lines) / kCellRows * form.batches,
          .row_bytes = kCellBytes,
          .stride_bytes = kCellRows * line_bytes,
          .box_rows = ring.box_lines / kCellRows,
          .box_row_bytes = kCellBytes,
          .batches = line_bytes / kPieceBytes,
          .batch_stride_bytes = kCellBytes,
          .box_batches = kBoxRowBytes / kPieceBytes / sharers,
          .reads_ahead = true};
}

// Every 16th stored row from `phase` on, from the sector in which it starts. A row of the map
// runs on through all batches, and the last one ends with the operand.
TmaShape phase_boxes(const Matmul& matmul, RealignedSlot slot, int phase) {
  const MatrixStack& mma_a = matmul.mma_a;
  const int64_t stride_bytes = 2 * (slot.mn_major ? mma_a.column_stride : mma_a.row_stride);
  const char* start = static_cast<const char*>(mma_a.data) + phase * stride_bytes;
  const auto lead = static_cast<int64_t>(reinterpret_cast<uintptr_t>(start) % (2 * kPhases));
  const int64_t length =
      (matmul.batches - 1) * mma_a.batch_stride + (slot.mn_major ? matmul.m : matmul.k);
  return {.data = start - lead,
          .rows = ceil_div((slot.mn_major ? matmul.k : matmul.m) - phase, kPhases),
          .row_bytes = lead + 2 * length,
          .stride_bytes = kPhases * stride_bytes,
          .box_rows = slot.box_rows(),
          .box_row_bytes = slot.pitch(),
          .element_bytes = 2};
}

// The kernel rounds a code to 16 bits before it scales it. Times this, FP4's codes are exact there,
// and NF4's lose a third less.
float codebook_stretch(Code4 code) { return code == Code4::kFp4 ? 1.5F : 1.1171875F; }

OperandMaps maps_of(Gpu& gpu, const GemmProblem& problem, const HopperShape& shape,
                    const Matmul& matmul, const Weight4bit& weight) {
  OperandMaps maps = {};
  if (problem.mma_a.preshuffled)
    maps.mma_a =
        gpu.map_tensor(cell_boxes(matmul.mma_a, problem.mma_a, matmul.m, shape.mma_a, 1, matmul));
  if (shape.source == LeftSource::kBoxes && !problem.mma_a.preshuffled)
    maps.mma_a =
        gpu.map_tensor(boxes_of(matmul.mma_a, problem.mma_a, matmul.m, shape.mma_a, matmul));
  if (shape.source == LeftSource::kFourBit)
    maps.mma_a = gpu.map_tensor(packed_boxes(weight, problem.mma_a, matmul));
  if (problem.mma_b.preshuffled)
    maps.mma_b = gpu.map_tensor(
        cell_boxes(matmul.mma_b, problem.mma_b, matmul.n, shape.mma_b, shape.cluster, matmul));
  if (shape.mma_b.box_lines != RingShape::kFitted && !problem.mma_b.preshuffled)
    maps.mma_b =
        gpu.map_tensor(boxes_of(matmul.mma_b, problem.mma_b, matmul.n, shape.mma_b, matmul));
  return maps;
}

}  // namespace

void launch_hopper_gemm(Gpu& gpu, const GemmProblem& problem, const Launch& launch,
                        const HopperShape& shape, const GemmParams& params,
                        std::span<const Matmul> list, void* workspace,
                        const Submission& submission) {
  const float stretch = codebook_stretch(params.weight.code);
  HopperParams hopper = {params, shape, 1 / stretch, nullptr, {}, {}};
  for (float& value : hopper.codebook.values) value *= stretch;
  if (list.empty()) {
    hopper.maps = maps_of(gpu, problem, shape, params.matmul, params.weight);
    if (shape.mma_b.box_lines == RingShape::kFitted) {
      TmaShape boxes =
          boxes_of(params.matmul.mma_b, problem.mma_b, problem.n, shape.mma_b, params.matmul);
      for (int i = 0; i < params.schedule.tile_n / HopperTile::kWidthStep; ++i) {
        boxes.box_rows = (i + 1) * HopperTile::kWidthStep / shape.cluster;
        hopper.fitted_maps[i] = gpu.map_tensor(boxes);
      }
    }
  } else {
    std::vector<OperandMaps> maps;
    maps.reserve(list.size());
    for (const Matmul& entry : list) maps.push_back(maps_of(gpu, problem, shape, entry, {}));
    const auto address = reinterpret_cast<uintptr_t>(workspace);
    void* table =
        static_cast<char*>(workspace) + (round_up(address, alignof(OperandMaps)) - address);
    upload(gpu, std::as_bytes(std::span(maps)), table, submission);
    hopper.listed_maps = static_cast<const OperandMaps*>(table);
  }
  if (shape.source != LeftSource::kRealigned) return gpu.launch(launch, hopper, submission);
  RealignedParams realigned = {hopper, {}};
  const RealignedSlot slot = {problem.mma_a.mn_major(), shape.narrow};
  for (int phase = 0; phase < kPhases; ++phase)
    realigned.phase_maps[phase] = gpu.map_tensor(phase_boxes(params.matmul, slot, phase));
  gpu.launch(launch, realigned, submission);
}

}  // namespace wavefit
