#include "ops/matmul/hopper/plan.h"

#include <bit>

#include "core/error.h"
#include "ops/matmul/hopper/cost.h"
#include "ops/matmul/hopper/instances/4bit.h"
#include "ops/matmul/hopper/instances/8bit.h"
#include "ops/matmul/hopper/instances/dense.h"
#include "ops/matmul/hopper/instances/gated.h"
#include "ops/matmul/hopper/instances/packed.h"
#include "ops/matmul/hopper/instances/realigned.h"
#include "ops/matmul/hopper/instances/shifted.h"
#include "tuning/tuning.h"

namespace wavefit {
namespace {

struct Choice {
  LoaderKind loader;
  int width;
  int cluster;
  int per_unit;  // workgroups on a compute unit
  bool narrow;
};

BlockScales block_scales_of(const GemmProblem& problem, int width) {
  if (problem.scale_kind != ScaleKind::kBlocks) return BlockScales::kNone;
  if (problem.mma_a.row_shift != 0) {
    const bool by_tile =
        problem.mma_b.one_k_scale && has_tile_scales(problem.mma_a.type, problem.mma_b.type);
    return by_tile ? BlockScales::kByTile : BlockScales::kByColumn;
  }
  const bool within_blocks =
      width >= problem.n || std::has_single_bit(static_cast<unsigned>(width));
  return within_blocks ? BlockScales::kByRow : BlockScales::kStraddling;
}

// TMA cannot start a box at any element of a contiguous axis, so that axis may not be ragged.
bool can_run(const GemmProblem& problem, LoaderKind loader) {
  if (problem.ragged == Ragged::kM) return false;
  if (problem.mma_b.preshuffled && !problem.is_8_bit()) return false;
  if (problem.is_8_bit()) return loader == LoaderKind::kTma;
  if (problem.ragged == Ragged::kN && problem.mma_b.mn_major()) return false;
  if (problem.ragged == Ragged::kK)
    return loader == LoaderKind::kTma && problem.mma_a.mn_major() && problem.mma_b.mn_major();
  if (problem.packed) return loader == LoaderKind::kPacked && !problem.mma_b.mn_major();
  if (problem.is_4_bit())
    return loader == (problem.mma_a.aligned ? LoaderKind::kFourBit : LoaderKind::kShifted) &&
           !problem.mma_b.mn_major();
  if (loader == LoaderKind::kRealigned)
    return !problem.mma_a.aligned && problem.mma_a.major != Major::kNeither &&
           !problem.mma_a.far_batches &&
           (problem.mma_a.mn_major() ? problem.k : problem.m) >= kAlignClasses;
  return loader == LoaderKind::kTma;
}

constexpr Instance<HopperVariant> kInstances[] = {
    // clang-format off
    WF_KERNELS_hopper_dense(WF_INSTANCE)
    WF_KERNELS_hopper_realigned(WF_INSTANCE)
    WF_KERNELS_hopper_4bit(WF_INSTANCE)
    WF_KERNELS_hopper_shifted(WF_INSTANCE)
    WF_KERNELS_hopper_8bit(WF_INSTANCE)
    WF_KERNELS_hopper_packed_int4(WF_INSTANCE)
    WF_KERNELS_hopper_packed_int8(WF_INSTANCE)
    WF_KERNELS_hopper_packed_fp4(WF_INSTANCE)
    WF_KERNELS_hopper_gated(WF_INSTANCE)
    WF_KERNELS_hopper_gated_packed(WF_INSTANCE)
    // clang-format on
};

// Null if there is none.
const char* kernel_of(const GemmProblem& problem, LoaderKind loader, bool narrow,
                      bool gated = false) {
  const PackedDecoding stage =
      problem.packed ? packed_stage(problem, *problem.packed) : PackedStage{};
  return kernel_for(
      kInstances, {problem.mma_a.type, problem.mma_b.type, loader, narrow, problem.mma_a.mn_major(),
                   problem.mma_b.mn_major(), promotes(problem), stage, gated});
}

PipelineShape tma_pipeline(int rows, int box_rows) {
  return {2, round_up(round_up(rows, box_rows) * kBoxRowBytes, kBoxAlignment), box_rows};
}

// Rows past a tensor's end are slow to copy, so a box has no more rows than the tensor.
PipelineShape a_pipeline(const GemmProblem& problem, const Choice& choice) {
  const LoaderKind loader = choice.loader;
  if (loader == LoaderKind::kRealigned)
    return {3, kAlignClasses * RealignedStage{problem.mma_a.mn_major(), choice.narrow}.box_bytes(),
            0};
  if (problem.packed) return {2, packed_stage(problem, *problem.packed).bytes(*problem.packed), 0};
  if (loader == LoaderKind::kFourBit) return {2, FourBitStage::kBytes, 0};
  if (loader == LoaderKind::kShifted)
    return {2, problem.mma_a.mn_major() ? ShiftedStage<true>::kBytes : ShiftedStage<false>::kBytes,
            0};
  const int rows =
      problem.mma_a.preshuffled ? HopperTile::kBlockM : min(problem.m, HopperTile::kBlockM);
  PipelineShape pipeline =
      tma_pipeline(rows, problem.mma_a.mn_major() ? HopperTile::kMnBoxRows : rows);
  if (problem.scale_kind == ScaleKind::kBlocks)
    pipeline.stage_bytes += HopperShape::kBlockScaleBytes;
  return pipeline;
}

PipelineShape b_pipeline(const GemmProblem& problem, const Choice& choice) {
  const int rows = min(problem.n, choice.width);
  if (problem.mma_b.mn_major()) return tma_pipeline(rows, HopperTile::kMnBoxRows);
  if (problem.mma_b.preshuffled) return tma_pipeline(choice.width, choice.width);
  if (problem.ragged == Ragged::kN)
    return {2, choice.width * kBoxRowBytes, PipelineShape::kPerWidth};
  return tma_pipeline(rows, choice.cluster > 1 ? choice.width / choice.cluster : rows);
}

// The driver keeps 1 KB for each workgroup.
int room_for(const HopperShape& shape, const Arch& arch) {
  return shape.narrow ? (arch.shared_bytes - 1024) / 2 : arch.shared_bytes;
}

// With the fewest stages.
HopperShape shape_for(const GemmProblem& problem, const Choice& choice,
                      const GemmSchedule& schedule) {
  const BlockScales block_scales = block_scales_of(problem, choice.width);
  HopperShape shape = {
      .loader = choice.loader,
      .cluster = choice.cluster,
      .narrow = choice.narrow,
      .block_scales = block_scales,
      .k_shift = std::countr_zero<unsigned>(kBoxRowBytes / size_of(problem.mma_b.type)),
      .mma_a = a_pipeline(problem, choice),
      .mma_b = b_pipeline(problem, choice),
      .addend_bytes =
          problem.scale_kind == ScaleKind::kPerRow || block_scales == BlockScales::kByTile
              ? AddendMap::kRowScales + 4 * HopperTile::kBlockM
              : AddendMap::kColumnScales,
      .streaming_stores = problem.is_grouped()};
  if (!problem.is_grouped() && problem.batches == 1) {
    shape.mma_a.read_once = schedule.tiles_n == 1 && schedule.tiles_m > 1;
    shape.mma_b.read_once = schedule.tiles_m == 1 && schedule.tiles_n > 1;
  }
  // With so few tokens, nearly every group is one tile across.
  if (problem.ragged == Ragged::kN && choice.narrow)
    shape.mma_a.read_once = problem.n <= 8 * problem.batches;
  return shape;
}

// Adds stages while they fit, each to the pipeline that holds fewer K blocks.
void add_stages(HopperShape& shape, const GemmProblem& problem, const Arch& arch) {
  // Shifting a stage takes about as long as multiplying half of it.
  const int stage_k_blocks =
      a_stage_k_blocks(problem, shape) / (shape.loader == LoaderKind::kShifted ? 2 : 1);
  const int room = room_for(shape, arch);
  const int most = problem.packed ? PackedStage::kMaxStages : PipelineShape::kMaxStages;
  const auto grow = [&](PipelineShape& pipeline) {
    const bool fits = pipeline.stages < most && shape.bytes() + pipeline.stage_bytes <= room;
    if (fits) ++pipeline.stages;
    return fits;
  };
  while (shape.mma_a.stages * stage_k_blocks < shape.mma_b.stages
             ? grow(shape.mma_a) || grow(shape.mma_b)
             : grow(shape.mma_b) || grow(shape.mma_a)) {
  }
}

// The fewest workers that need no more waves, so that all end together.
int workers_for(const GemmProblem& problem, const GemmSchedule& schedule, int max_workers) {
  if (problem.is_grouped())
    return static_cast<int>(min(problem.max_tiles(schedule.tile_m, schedule.tile_n), max_workers));
  if (schedule.whole_tiles > 0 && schedule.splits > 1) return max_workers;
  return ceil_div(schedule.work_tiles(), ceil_div(schedule.work_tiles(), max_workers));
}

// Each split needs its own workgroup, and the partials must fit in the stages.
bool can_cluster_reduce(const GemmProblem& problem, const HopperPlan& plan, int per_unit,
                        const Arch& arch) {
  const GemmSchedule& schedule = plan.schedule;
  const HopperShape& shape = plan.shape;
  const int partial_bytes = ceil_div(HopperTile::kConsumerWarps, schedule.splits) *
                            (schedule.splits - 1) *
                            HopperShape::warp_partial_bytes(schedule.tile_n);
  return has_cluster_reduce(shape.narrow, shape.loader != LoaderKind::kTma,
                            problem.mma_b.mn_major()) &&
         shape.cluster == 1 && schedule.whole_tiles == 0 &&
         schedule.splits <= HopperShape::kMaxClusterSplits &&
         schedule.work_tiles() <= per_unit * units_for_clusters(schedule.splits, arch) &&
         partial_bytes <= shape.mma_a.bytes() + shape.mma_b.bytes();
}

// Only a narrow kernel has room to start beside the previous one. Prefetching more than memory can
// bring in the gap would only slow that kernel.
int pdl_k_blocks_of(const GemmProblem& problem, const HopperPlan& plan) {
  const HopperShape& shape = plan.shape;
  const bool fetches = shape.narrow && shape.loader == LoaderKind::kTma &&
                       !problem.mma_a.mn_major() && !problem.is_grouped() &&
                       !plan.has(Role::kFinish) && !plan.has(Role::kPrepareA) &&
                       plan.schedule.work_tiles() * shape.cluster <= plan.main().grid.x;
  return fetches ? 2 : 0;
}

// Clearing the counter takes a microsecond, and taking a tile from it about as long.
bool schedules_dynamically(const GemmProblem& problem, const HopperPlan& plan, const Arch& arch) {
  constexpr double kMinTileMicroseconds = 4;
  const double least = problem.ragged == Ragged::kK || problem.list ? 30 : 80;
  const double time = hopper_microseconds(problem, plan, arch);
  const int64_t tiles = problem.is_grouped()
                            ? problem.max_tiles(plan.schedule.tile_m, plan.schedule.tile_n)
                            : plan.schedule.work_tiles();
  const int64_t waves = ceil_div(tiles * plan.shape.cluster, plan.main().grid.x);
  return waves > 1 && time >= max(least, kMinTileMicroseconds * static_cast<double>(waves));
}

class Search {
 public:
  Search(const Arch& arch, Chooser& chooser, HopperPlan& best)
      : arch_(arch), chooser_(chooser), best_(best) {}

  // `problem` is after swap_ab.
  void consider(const GemmProblem& problem, bool swap_ab) {
    const int widest = min(round_up(problem.n, HopperTile::kWidthStep), HopperTile::kWide);
    for (const LoaderKind loader : {LoaderKind::kTma, LoaderKind::kRealigned, LoaderKind::kFourBit,
                                    LoaderKind::kShifted, LoaderKind::kPacked}) {
      if (!can_run(problem, loader)) continue;
      kernels_ = {kernel_of(problem, loader, false), kernel_of(problem, loader, true)};
      for (int width = widest; width > 0; width -= HopperTile::kWidthStep) {
        // One group is often many times the mean, and each further tile of it reads its weight
        // again.
        if (problem.ragged == Ragged::kN && width < min(widest, 32)) break;
        // A group's tiles adapt to its size, so only the stages depend on the width.
        if (problem.ragged == Ragged::kN && width != widest &&
            !std::has_single_bit(static_cast<unsigned>(width)))
          continue;
        const BlockScales scales = block_scales_of(problem, width);
        if (width > promoted_loops(problem, scales, false).widest()) continue;
        for (int cluster = problem.m > HopperTile::kBlockM ? 2 : 1; cluster > 0; --cluster) {
          consider_splits(problem, swap_ab, {loader, width, cluster, 1, false});
          if (width > HopperTile::kNarrow || scales == BlockScales::kStraddling ||
              kernels_[1] == nullptr)
            continue;
          // The narrow kernel scales accumulators, not weights, so its last bits differ.
          if (loader == LoaderKind::kFourBit && !problem.mma_a.mn_major() &&
              problem.options.batch_invariant)
            continue;
          for (const int per_unit : {1, 2})
            consider_splits(problem, swap_ab, {loader, width, cluster, per_unit, true});
        }
      }
    }
  }

 private:
  void consider_splits(const GemmProblem& problem, bool swap_ab, const Choice& choice) {
    constexpr int kRasterColumns = 2048;  // about as wide as a wave of tiles is then tall
    constexpr int kMinKPerSplit = FourBitStage::kKBlocks * HopperTile::kBlockK;
    const int workers = choice.per_unit * arch_.compute_units / choice.cluster;
    const int64_t tiles = problem.max_tiles(choice.cluster * HopperTile::kBlockM, choice.width);
    if (tiles > kMaxExtent || workers == 0) return;
    GemmSchedule schedule =
        whole_tiles(problem, choice.cluster * HopperTile::kBlockM, choice.width);
    schedule.raster_group = kRasterColumns / choice.width;
    // Where each width has a loop of its own, the wider ones lie two steps apart.
    const bool is_coarse =
        choice.width == HopperTile::kWide && (promotes(problem) || problem.packed);
    schedule.granule = (is_coarse ? 2 : 1) * HopperTile::kWidthStep;
    const HopperShape shape = shape_for(problem, choice, schedule);
    if (shape.bytes() > room_for(shape, arch_)) return;
    const TimeFloor floor = hopper_floor(problem, schedule, shape, choice.per_unit, arch_);
    if (chooser_.rules_out(floor.any)) return;
    HopperPlan plan;
    plan.swap_ab = swap_ab;
    plan.schedule = schedule;
    plan.shape = shape;
    add_stages(plan.shape, problem, arch_);
    if (!chooser_.rules_out(floor.at(1))) offer(problem, plan, workers);

    const auto last_wave = static_cast<int>(tiles % workers);
    if (problem.is_grouped() || problem.options.batch_invariant || last_wave == 0) return;
    const auto max_partials =
        static_cast<int>(min(kMaxPartialBytes / 4 / plan.schedule.tile_elements(), 2 * workers));
    for (int splits = 2; splits <= min(problem.k / kMinKPerSplit, max_partials / last_wave);
         ++splits) {
      if (chooser_.rules_out(floor.from(splits))) break;
      if (chooser_.rules_out(floor.at(splits))) continue;
      HopperPlan split = plan;
      split_last_tiles(split.schedule, last_wave, splits, problem.k,
                       problem.is_4_bit() ? kMinKPerSplit : 1 << plan.shape.k_shift);
      if (split.schedule.splits != splits) continue;
      offer(problem, split, workers);
      split.shape.cluster_reduce = true;
      if (can_cluster_reduce(problem, split, choice.per_unit, arch_))
        offer(problem, split, workers);
    }
  }

  void offer(const GemmProblem& problem, HopperPlan plan, int max_workers) {
    HopperShape& shape = plan.shape;
    const GemmSchedule& schedule = plan.schedule;
    const Launch launch = {kernels_[shape.narrow ? 1 : 0],
                           {workers_for(problem, schedule, max_workers) * shape.cluster},
                           {HopperTile::kThreads},
                           shape.bytes(),
                           shape.cluster_reduce ? schedule.splits : shape.cluster};
    // A second workgroup on each unit that the problem has no work for would repeat a candidate.
    const int per_unit = ceil_div(launch.grid.x, arch_.compute_units);
    if (per_unit == 1 && max_workers * shape.cluster > arch_.compute_units) return;
    plan.add(Role::kMain, launch);
    if (!shape.cluster_reduce) add_reduction(plan);
    add_copies(plan, problem, copies_a(problem, shape.loader), !problem.mma_b.aligned);
    // One more map leaves room to align the rest.
    if (problem.list) plan.reserve(int64_t{sizeof(TensorMap)} * (2 * problem.batches + 1));
    shape.pdl_k_blocks = pdl_k_blocks_of(problem, plan);
    const CallerTile tile = caller_tile(problem, plan.swap_ab, schedule.tile_m, schedule.tile_n);
    if (chooser_.prefers(
            launch.kernel,
            {{"tile_m", tile.m},
             {"tile_n", tile.n},
             {"tile_k", 1 << shape.k_shift},
             {"swapped", tile.swap_ab},
             {"splits", schedule.splits},
             {"per_unit", per_unit},
             {"joined", shape.cluster_reduce ? 1 : 0}},
            [problem, plan, arch = arch_] { return hopper_microseconds(problem, plan, arch); })) {
      best_ = plan;
    }
  }

  const Arch& arch_;
  Chooser& chooser_;
  HopperPlan& best_;
  std::array<const char*, 2> kernels_{};  // the current loader's wide and narrow kernels
};

}  // namespace

// TMA checks bounds at no cost, so forcing checks means the portable loop.
bool is_for_hopper(const GemmProblem& problem, const Arch& arch) {
  return arch.has_wgmma && problem.k > 0 &&
         !(problem.options.always_check && portable_loop_takes(problem));
}

// Where memory is the limit promoting is no slower, so `fast_accum` would only lose accuracy.
bool promotes(const GemmProblem& problem) {
  const bool few_rows =
      min(problem.m, problem.n) <= HopperTile::kNarrow && !problem.options.batch_invariant;
  return problem.scale_kind == ScaleKind::kBlocks ||
         (is_ocp_fp8(problem.mma_a.type) && (!problem.options.fast_accum || few_rows));
}

// Only integers have kernels for both cases. NVFP4's global scales can wait for the epilogue,
// unless they vary along K.
PackedStage packed_stage(const GemmProblem& problem, const PackedFormat& format) {
  const bool integer_fits = format.scale_type == static_cast<ScaleType>(problem.type) &&
                            (problem.type == FloatType::kFp16 || !format.has_zeros);
  const bool fits = is_integer(format.code)
                        ? integer_fits
                        : !format.has_global_scales() || !problem.mma_a.mn_major();
  return {PackedDecoding::of(format.code, problem.mma_a.type, fits)};
}

bool splits_scales(const GemmProblem& problem) {
  return problem.packed && packed_stage(problem, *problem.packed).splits_scales;
}

PromotedLoops promoted_loops(const GemmProblem& problem, BlockScales scales, bool narrow) {
  return {scales, narrow, problem.mma_a.type == ElementType::kInt8};
}

HopperPlan search_hopper_gemm(const GemmProblem& problem, const Arch& arch, Chooser& chooser) {
  HopperPlan best;
  Search search(arch, chooser, best);
  search.consider(problem, false);
  if (!problem.is_4_bit()) search.consider(problem.transposed(), true);
  if (best.has(Role::kMain) &&
      schedules_dynamically(best.swap_ab ? problem.transposed() : problem, best, arch))
    best.shape.counter_offset = best.reserve(16);
  return best;
}

bool fuse_activation(const GemmProblem& problem, const Activation& activation, GemmPlan& plan,
                     HopperShape& shape) {
  const char* kernel = kernel_of(problem, shape.loader, shape.narrow, true);
  const bool by_blocks = problem.scale_kind == ScaleKind::kBlocks && !activation.interleaved;
  const ActivationKind built =
      activation.interleaved ? HopperShape::kOfInterleaved : HopperShape::kOfHalves;
  if (kernel == nullptr || activation.kind != built || problem.ragged != Ragged::kN ||
      problem.m % (2 * (by_blocks ? kScaleBlock : packed::kStripRows)) != 0)
    return false;
  plan.main().kernel = kernel;
  plan.schedule.tile_m *= activation.interleaved ? 1 : 2;
  shape.activation = activation;
  // A work tile of gate and up is so long that a unit would idle for a tenth of the kernel.
  if (shape.is_dynamic() && plan.schedule.tile_n == HopperTile::kWide && !activation.interleaved) {
    const int workers = plan.main().grid.x / shape.cluster;
    const int tiles_m = ceil_div(problem.m, plan.schedule.tile_m);
    plan.schedule.last_wave = problem.n - workers / 2 * HopperTile::kWide / tiles_m;
  }
  return true;
}

// A cluster stays inside one GPC. Those have 16 or 18 compute units, and some have fewer.
int units_for_clusters(int size, const Arch& arch) {
  constexpr int kOf132[] = {132, 132, 132, 114, 120, 96, 96, 96, 96};
  static_assert(std::size(kOf132) == HopperShape::kMaxClusterSplits + 1);
  return arch.compute_units * kOf132[size] / 132;
}

int a_stage_k_blocks(const GemmProblem& problem, const HopperShape& shape) {
  if (shape.loader == LoaderKind::kRealigned)
    return RealignedStage{problem.mma_a.mn_major(), shape.narrow}.k_blocks();
  if (problem.packed) return PackedStage::kKBlocks;
  return shape.decodes() ? FourBitStage::kKBlocks : 1;
}

bool shifts_weight(const GemmProblem& problem, const Arch& arch) {
  const int stored_row = problem.mma_a.mn_major() ? problem.m : problem.k;
  return is_for_hopper(problem, arch) && can_run(problem, LoaderKind::kShifted) &&
         stored_row < kMaxShiftedRow;
}

void explain_hopper_gemm(Explanation& text, const GemmProblem& problem, const GemmPlan& plan,
                         const HopperShape& shape, const Arch& arch) {
  text.parameters.insert(text.parameters.end(),
                         {{"tile_k", 1 << shape.k_shift},
                          {"cluster", shape.cluster},
                          {"per_unit", ceil_div(plan.main().grid.x, arch.compute_units)},
                          {"joined", shape.cluster_reduce ? 1 : 0},
                          {"dynamic", shape.is_dynamic() ? 1 : 0},
                          {"stages", shape.mma_b.stages},
                          {"left_stages", shape.mma_a.stages}});
  text.reasons.push_back(
      concat("wgmma with tiles of ", HopperTile::kBlockM, " x ", plan.schedule.tile_n,
             shape.cluster > 1 ? ", in clusters of two that multicast one operand," : "",
             " has the least estimated time"));
  if (shape.loader == LoaderKind::kRealigned)
    text.reasons.emplace_back(
        "an operand's rows are not aligned to 16 bytes, and shifting them in the kernel is quicker "
        "than a copy");
  if (shape.decodes())
    text.reasons.emplace_back(
        "the quantised weight is decoded into registers inside the main loop");
  if (shape.loader == LoaderKind::kShifted)
    text.reasons.emplace_back(
        "the weight's stored rows do not all start on 16 bytes, so they are shifted in shared "
        "memory");
  if (shape.pdl_k_blocks > 0)
    text.reasons.emplace_back(
        "PDL prefetches its first K blocks into L2 while the previous kernel ends");
  if (problem.is_preshuffled())
    text.reasons.emplace_back("TMA reads the preshuffled weight as it is");
  if (promotes(problem))
    text.reasons.emplace_back("each 128 of K is promoted to fp32 accumulators");
  if (problem.is_grouped())
    text.reasons.emplace_back(
        "TMA checks bounds at no cost, and a short tile takes a narrower instruction");
  if (shape.is_dynamic())
    text.reasons.emplace_back("each workgroup takes its next tile from a counter when it is free");
}

}  // namespace wavefit
