#include "ops/matmul/hopper/tensor_maps.h"

#include "formats/preshuffle.h"

namespace wavefit {
namespace {

// A preshuffled operand. The map's rows are the cells of all batches, and its batches are 16-byte
// vectors along K.
TmaShape cell_boxes(const MatrixStack& operand, const OperandForm& form, int rows, Box box,
                    const Matmul& matmul) {
  using namespace preshuffle;
  const int64_t row_pitch = pitch(matmul.k, size_of(form.type));
  return {.data = operand.data,
          .rows = padded_rows(rows) / kCellRows * form.batches,
          .row_bytes = kCellBytes,
          .stride_bytes = kCellRows * row_pitch,
          .box_rows = box.rows / kCellRows,
          .box_row_bytes = kCellBytes,
          .batches = row_pitch / kVectorBytes,
          .batch_stride_bytes = kCellBytes,
          .box_batches = box.row_bytes / kVectorBytes,
          .reads_ahead = true};
}

}  // namespace

TmaShape operand_boxes(const MatrixStack& operand, const OperandForm& form, int rows, Box box,
                       const Matmul& matmul) {
  if (form.preshuffled) return cell_boxes(operand, form, rows, box, matmul);
  const bool mn_major = form.mn_major();
  const int64_t bytes = size_of(form.type);
  const int stored_rows = mn_major ? matmul.k : rows;
  const int batches = operand.batch_stride != 0 ? matmul.batches : 1;
  TmaShape boxes = {
      .data = operand.data,
      .rows = stored_rows,
      .row_bytes = bytes * (mn_major ? rows : matmul.k),
      .stride_bytes = usable_stride(bytes * leading_stride(operand, form.major), stored_rows),
      .box_rows = box.rows,
      .box_row_bytes = box.row_bytes,
      .element_bytes = size_of(form.type),
      .batches = batches,
      .batch_stride_bytes = usable_stride(bytes * operand.batch_stride, batches),
      .reads_ahead = matmul.ragged == Ragged::kNone};
  // Where rows start inside a sector, reading ahead is a fifth slower.
  boxes.reads_ahead &= is_aligned(operand.data, 32) && boxes.stride_bytes % 32 == 0;
  if (matmul.ragged == Ragged::kK) {  // see TmaProducer::load_tile
    boxes.batches = boxes.rows;
    boxes.batch_stride_bytes = boxes.stride_bytes;
    boxes.rows = box.rows;
  }
  return boxes;
}

TmaShape code_boxes(const Weight4bit& weight, const OperandForm& form, Box box,
                    const Matmul& matmul) {
  const bool mn_major = form.mn_major();
  return {.data = weight.packed,
          .rows = mn_major ? matmul.k : matmul.m,
          .row_bytes = (mn_major ? matmul.m : matmul.k) / 2,
          .stride_bytes = leading_stride(matmul.mma_a, form.major) / 2,
          .box_rows = box.rows,
          .box_row_bytes = box.row_bytes,
          .batches = matmul.batches,
          .batch_stride_bytes = usable_stride(matmul.mma_a.batch_stride / 2, matmul.batches),
          .reads_ahead = true};
}

TmaShape packed_cell_boxes(const PackedWeight& weight, int strips, int cells) {
  return {.data = weight.data,
          .rows = weight.records / kBoxRowBytes,
          .row_bytes = kBoxRowBytes,
          .stride_bytes = kBoxRowBytes,
          .box_rows = cells * packed::kCellBytes / kBoxRowBytes,
          .batches = weight.all_strips(),
          .batch_stride_bytes = weight.strip_bytes,
          .box_batches = strips,
          .reads_ahead = true};
}

TmaShape record_boxes(const PackedWeight& weight, int strips, int row_bytes) {
  return {.data = weight.data + weight.records,
          .rows = weight.all_strips(),
          .row_bytes = weight.global_scales - weight.records,
          .stride_bytes = weight.strip_bytes,
          .box_rows = strips,
          .box_row_bytes = row_bytes,
          .element_bytes = 2,
          .reads_ahead = true,
          .swizzled = false};
}

}  // namespace wavefit
