#include "ops/matmul/hopper/launch.h"

#include "ops/matmul/common/launch.h"
#include "ops/matmul/common/rounded_codebook.h"
#include "ops/matmul/hopper/tensor_maps.h"

namespace wavefit {
namespace {

// Every 16th stored row from `align_class` on, from the start of its sector. A row of the map runs
// through all batches, and the last one ends with the operand.
TmaShape class_boxes(const Matmul& matmul, RealignedStage stage, int align_class) {
  const MatrixStack& mma_a = matmul.mma_a;
  const int64_t stride_bytes = 2 * (stage.mn_major ? mma_a.column_stride : mma_a.row_stride);
  const char* start = static_cast<const char*>(mma_a.data) + align_class * stride_bytes;
  const auto misalign =
      static_cast<int64_t>(reinterpret_cast<uintptr_t>(start) % (2 * kAlignClasses));
  const int64_t length =
      (matmul.batches - 1) * mma_a.batch_stride + (stage.mn_major ? matmul.m : matmul.k);
  return {.data = start - misalign,
          .rows = ceil_div((stage.mn_major ? matmul.k : matmul.m) - align_class, kAlignClasses),
          .row_bytes = misalign + 2 * length,
          .stride_bytes = kAlignClasses * stride_bytes,
          .box_rows = stage.box_rows(),
          .box_row_bytes = stage.pitch(),
          .element_bytes = 2};
}

OperandMaps maps_of(Gpu& gpu, const GemmProblem& problem, const HopperShape& shape,
                    const Matmul& matmul, const Weight4bit& weight) {
  const auto map = [&](const MatrixStack& operand, const OperandForm& form, int rows,
                       const PipelineShape& pipeline, int cluster_size) {
    // The workgroups of a cluster divide the vectors of a preshuffled K block.
    const Box box = {form.mn_major() ? HopperTile::kBlockK : pipeline.box_rows,
                     kBoxRowBytes / (form.preshuffled ? cluster_size : 1)};
    return gpu.map_tensor(operand_boxes(operand, form, rows, box, matmul));
  };
  OperandMaps maps = {};
  if (problem.mma_a.preshuffled || shape.loader == LoaderKind::kTma)
    maps.mma_a = map(matmul.mma_a, problem.mma_a, matmul.m, shape.mma_a, 1);
  if (shape.loader == LoaderKind::kFourBit) {
    const int row_bytes = problem.mma_a.mn_major() ? HopperTile::kBlockM / 2 : kBoxRowBytes;
    maps.mma_a = gpu.map_tensor(code_boxes(
        weight, problem.mma_a, {FourBitStage::kPackedBytes / row_bytes, row_bytes}, matmul));
  }
  if (problem.mma_b.preshuffled || shape.mma_b.box_rows != PipelineShape::kPerWidth)
    maps.mma_b = map(matmul.mma_b, problem.mma_b, matmul.n, shape.mma_b, shape.cluster);
  return maps;
}

void map_operands(Gpu& gpu, const GemmProblem& problem, HopperParams& hopper) {
  const HopperShape& shape = hopper.shape;
  const Matmul& matmul = hopper.matmul;
  hopper.maps = maps_of(gpu, problem, shape, matmul, hopper.weight);
  if (shape.mma_b.box_rows != PipelineShape::kPerWidth) return;
  TmaShape boxes = operand_boxes(matmul.mma_b, problem.mma_b, problem.n, {}, matmul);
  for (int i = 0; i < hopper.schedule.tile_n / HopperTile::kWidthStep; ++i) {
    boxes.box_rows = (i + 1) * HopperTile::kWidthStep / shape.cluster;
    hopper.width_maps[i] = gpu.map_tensor(boxes);
  }
}

// Null if tiles are dealt in advance.
int32_t* cleared_counter(Gpu& gpu, const HopperShape& shape, void* workspace,
                         const Submission& submission) {
  if (!shape.is_dynamic()) return nullptr;
  void* counter = static_cast<char*>(workspace) + shape.counter_offset;
  const uint64_t zero = 0;
  upload(gpu, std::as_bytes(std::span(&zero, 1)), counter, submission);
  return static_cast<int32_t*>(counter);
}

}  // namespace

void launch_hopper_packed(Gpu& gpu, const GemmProblem& problem, const Launch& launch,
                          const HopperShape& shape, const GemmParams& params,
                          const PackedWeight& weight, void* workspace,
                          const Submission& submission) {
  HopperPackedParams hopper = {{params, shape, 1.0F, {}, nullptr, nullptr, {}, {}}, weight, {}};
  map_operands(gpu, problem, hopper);
  hopper.maps.mma_a =
      gpu.map_tensor(packed_cell_boxes(weight, PackedStage::kStrips, weight.format.block_cells()));
  hopper.record_map = gpu.map_tensor(record_boxes(
      weight, PackedStage::kStrips, weight.format.block_groups() * weight.record_bytes));
  hopper.tile_counter = cleared_counter(gpu, shape, workspace, submission);
  gpu.launch(launch, hopper, submission);
}

void launch_hopper_gemm(Gpu& gpu, const GemmProblem& problem, const Launch& launch,
                        const HopperShape& shape, const GemmParams& params,
                        const ScaleMaxima& maxima, std::span<const Matmul> list, void* workspace,
                        const Submission& submission) {
  HopperParams hopper = {params, shape, 1.0F, maxima, nullptr, nullptr, {}, {}};
  hopper.scale_factor = stretch_codebook(hopper);
  if (list.empty()) {
    map_operands(gpu, problem, hopper);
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
  hopper.tile_counter = cleared_counter(gpu, shape, workspace, submission);
  if (shape.loader != LoaderKind::kRealigned) return gpu.launch(launch, hopper, submission);
  RealignedParams realigned = {hopper, {}};
  const RealignedStage stage = {problem.mma_a.mn_major(), shape.narrow};
  for (int align_class = 0; align_class < kAlignClasses; ++align_class)
    realigned.class_maps[align_class] =
        gpu.map_tensor(class_boxes(params.matmul, stage, align_class));
  gpu.launch(launch, realigned, submission);
}

}  // namespace wavefit
