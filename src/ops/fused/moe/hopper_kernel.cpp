#include "ops/fused/moe/hopper_kernel.h"

#include "ops/common/tiles.h"
#include "ops/fused/moe/hopper_params.h"
#include "ops/fused/moe/instances.h"
#include "ops/matmul/hopper/tensor_maps.h"

namespace wavefit::moe {
namespace {

constexpr Instance<FewTokensVariant> kInstances[] = {WF_KERNELS_moe_hopper(WF_INSTANCE)};

// Of an expert. Past this it would be decoded so often that sorting is quicker.
int most_slots(Layout layout) { return layout == Layout::kCodebook ? 36 : 32; }

void map_weight(Gpu& gpu, Layout layout, HopperFewTokensParams& params) {
  const PackedPart& part = params.parts[0];
  if (layout == Layout::kCodebook) {
    const int row_bytes = part.weight.columns / 2;
    params.codes = gpu.map_tensor({.data = part.coded.packed,
                                   .rows = int64_t{part.weight.batches} * part.weight.rows,
                                   .row_bytes = row_bytes,
                                   .stride_bytes = row_bytes,
                                   .box_rows = ExpertTile::kBoxRows,
                                   .box_row_bytes = packed::kCellRowBytes});
    return;
  }
  TmaShape cells = packed_cell_boxes(part.weight, ExpertTile::kBoxStrips, 1);
  cells.swizzled = false;
  params.codes = gpu.map_tensor(cells);
  params.records =
      gpu.map_tensor(record_boxes(part.weight, ExpertTile::kBoxStrips, params.stage.record_bytes));
}

}  // namespace

std::optional<HopperKernel> HopperKernel::of(const Layer& layer, const Experts& experts,
                                             Layout layout, const Arch& arch) {
  const Routing& routing = layer.routing;
  // With few tiles the other kernel does better, since it divides K.
  const double tiles = routing.likely_experts() * ceil_div(experts.n, 2 * ExpertTile::kBoxRows);
  const int least_tiles = (layout == Layout::kCodebook ? 2 : 1) * arch.compute_units;
  if (!arch.has_wgmma || routing.experts > ExpertTile::kMaxExperts ||
      routing.slots() > ExpertTile::kMaxSlots || tiles < least_tiles ||
      routing.likely_slots() > most_slots(layout))
    return {};
  const FewTokensVariant variant = {layer.type, layout, experts.packed_format().code,
                                    routing.likely_slots() <= 8 ? 8 : 16};
  const char* name = kernel_for(kInstances, variant);
  if (name == nullptr) return {};
  return HopperKernel(name, variant);
}

void HopperKernel::launch(Steps& steps, const FewTokensParams& given) const {
  const Arch& arch = steps.gpu()->arch();
  const Routing& routing = given.routing;
  const bool is_packed = variant_.layout == Layout::kPacked;
  HopperFewTokensParams params = {given, 0, 0, 0, 0, {}, {}, {}};
  params.row_tiles = params.has_halves() ? ceil_div(params.outputs, ExpertTile::kBoxRows)
                                         : ceil_div(params.matmul.m, 2 * ExpertTile::kBoxRows);
  const int most_tiles = routing.slots() * params.row_tiles;
  params.warpgroups = min(ceil_div(most_tiles, arch.compute_units), ExpertTile::kWarpgroups);
  params.stages = ExpertTile::kStages / params.warpgroups;
  params.stage_map = ExpertStage::of(variant_.tokens, is_packed ? params.stage.record_bytes : 0);
  params.first_stage = HopperFewTokensParams::kTables + (is_packed ? 0 : PairTables::kBytes);
  params.list = params.first_stage + params.warpgroups * params.stages * params.stage_map.bytes;
  if (steps.runs()) map_weight(*steps.gpu(), variant_.layout, params);
  const int shared_bytes = GroupMap{params.list, routing.slots(), routing.experts}.end();
  steps.launch({name_, {min(most_tiles, arch.compute_units)}, {ExpertTile::kThreads}, shared_bytes},
               params);
}

}  // namespace wavefit::moe
