#include "ops/matmul/hopper/launch.h"

#include "formats/preshuffle.h"
#include "ops/matmul/common/launch.h"

namespace wavefit {
namespace {

// A stride that is never used must still be a multiple of 16 bytes.
int64_t usable_stride(int64_t bytes, int64_t count) { return count > 1 ? bytes : 16; }

BoxedRows boxes_of(const MatrixStack& operand, const OperandForm& form, int lines,
                   const RingShape& ring, const Product& product) {
  const bool by_lines = form.by_lines();
  const int64_t bytes = size_of(form.type);
  const int rows = by_lines ? product.depth : lines;
  const int batches = operand.batch_stride != 0 ? product.batches : 1;
  BoxedRows boxes = {
      .data = operand.data,
      .rows = rows,
      .row_bytes = bytes * (by_lines ? lines : product.depth),
      .stride_bytes = usable_stride(bytes * leading_stride(operand, form.contiguous), rows),
      .box_rows = by_lines ? HopperTile::kDepth : ring.box_lines,
      .element_bytes = size_of(form.type),
      .batches = batches,
      .batch_stride_bytes = usable_stride(bytes * operand.batch_stride, batches),
      .reads_ahead = product.ragged == Ragged::kNone};
  // Where rows start inside a sector, reading ahead is a fifth slower.
  boxes.reads_ahead &= is_aligned(operand.data, 32) && boxes.stride_bytes % 32 == 0;
  if (product.ragged == Ragged::kDepth) {  // see BoxFeeder::feed
    boxes.batches = boxes.rows;
    boxes.batch_stride_bytes = boxes.stride_bytes;
    boxes.rows = HopperTile::kDepth;
  }
  return boxes;
}

BoxedRows packed_boxes(const Weight4bit& weight, const OperandForm& form, const Product& product) {
  const bool by_lines = form.by_lines();
  const int box_row_bytes = by_lines ? HopperTile::kRows / 2 : kBoxRowBytes;
  return {.data = weight.packed,
          .rows = by_lines ? product.depth : product.rows,
          .row_bytes = (by_lines ? product.rows : product.depth) / 2,
          .stride_bytes = leading_stride(product.left, form.contiguous) / 2,
          .box_rows = FourBitSlot::kPackedBytes / box_row_bytes,
          .box_row_bytes = box_row_bytes,
          .batches = product.batches,
          .batch_stride_bytes = usable_stride(product.left.batch_stride / 2, product.batches),
          .reads_ahead = true};
}

// Its rows are cells, of all batches. Its batches are pieces of the depth, of which each
// workgroup that shares a step copies its own.
BoxedRows cell_boxes(const MatrixStack& operand, const OperandForm& form, int lines,
                     const RingShape& ring, int sharers, const Product& product) {
  using namespace preshuffle;
  const int64_t line_bytes = pitch(product.depth, size_of(form.type));
  return {.data = operand.data,
          .rows = padded_lines(lines) / kCellLines * form.batches,
          .row_bytes = kCellBytes,
          .stride_bytes = kCellLines * line_bytes,
          .box_rows = ring.box_lines / kCellLines,
          .box_row_bytes = kCellBytes,
          .batches = line_bytes / kPieceBytes,
          .batch_stride_bytes = kCellBytes,
          .box_batches = kBoxRowBytes / kPieceBytes / sharers,
          .reads_ahead = true};
}

// Every 16th stored row from `phase` on, from the sector in which it starts. A row of the map
// runs on through all batches, and the last one ends with the operand.
BoxedRows phase_boxes(const Product& product, RealignedSlot slot, int phase) {
  const MatrixStack& left = product.left;
  const int64_t stride_bytes = 2 * (slot.by_lines ? left.column_stride : left.row_stride);
  const char* start = static_cast<const char*>(left.data) + phase * stride_bytes;
  const auto lead = static_cast<int64_t>(reinterpret_cast<uintptr_t>(start) % (2 * kPhases));
  const int64_t length =
      (product.batches - 1) * left.batch_stride + (slot.by_lines ? product.rows : product.depth);
  return {.data = start - lead,
          .rows = ceil_div((slot.by_lines ? product.depth : product.rows) - phase, kPhases),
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
                    const Product& product, const Weight4bit& weight) {
  OperandMaps maps = {};
  if (problem.left.preshuffled)
    maps.left = gpu.map_tensor(
        cell_boxes(product.left, problem.left, product.rows, shape.left, 1, product));
  if (shape.source == LeftSource::kBoxes && !problem.left.preshuffled)
    maps.left =
        gpu.map_tensor(boxes_of(product.left, problem.left, product.rows, shape.left, product));
  if (shape.source == LeftSource::kFourBit)
    maps.left = gpu.map_tensor(packed_boxes(weight, problem.left, product));
  if (problem.right.preshuffled)
    maps.right = gpu.map_tensor(cell_boxes(product.right, problem.right, product.columns,
                                           shape.right, shape.cluster, product));
  if (shape.right.box_lines != RingShape::kFitted && !problem.right.preshuffled)
    maps.right = gpu.map_tensor(
        boxes_of(product.right, problem.right, product.columns, shape.right, product));
  return maps;
}

}  // namespace

void launch_hopper_gemm(Gpu& gpu, const GemmProblem& problem, const Launch& launch,
                        const HopperShape& shape, const GemmParams& params,
                        std::span<const Product> list, void* workspace,
                        const Submission& submission) {
  const float stretch = codebook_stretch(params.weight.code);
  HopperParams hopper = {params, shape, 1 / stretch, nullptr, {}, {}};
  for (float& value : hopper.codebook.values) value *= stretch;
  if (list.empty()) {
    hopper.maps = maps_of(gpu, problem, shape, params.product, params.weight);
    if (shape.right.box_lines == RingShape::kFitted) {
      BoxedRows boxes = boxes_of(params.product.right, problem.right, problem.columns, shape.right,
                                 params.product);
      for (int i = 0; i < params.schedule.tile_columns / HopperTile::kWidthStep; ++i) {
        boxes.box_rows = (i + 1) * HopperTile::kWidthStep / shape.cluster;
        hopper.fitted_maps[i] = gpu.map_tensor(boxes);
      }
    }
  } else {
    std::vector<OperandMaps> maps;
    maps.reserve(list.size());
    for (const Product& entry : list) maps.push_back(maps_of(gpu, problem, shape, entry, {}));
    const auto address = reinterpret_cast<uintptr_t>(workspace);
    void* table =
        static_cast<char*>(workspace) + (round_up(address, alignof(OperandMaps)) - address);
    upload(gpu, std::as_bytes(std::span(maps)), table, submission);
    hopper.listed_maps = static_cast<const OperandMaps*>(table);
  }
  if (shape.source != LeftSource::kRealigned) return gpu.launch(launch, hopper, submission);
  RealignedParams realigned = {hopper, {}};
  const RealignedSlot slot = {problem.left.by_lines(), shape.narrow};
  for (int phase = 0; phase < kPhases; ++phase)
    realigned.phase_maps[phase] = gpu.map_tensor(phase_boxes(params.product, slot, phase));
  gpu.launch(launch, realigned, submission);
}

}  // namespace wavefit
