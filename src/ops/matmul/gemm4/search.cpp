#include "ops/matmul/gemm4/search.h"

#include <cmath>
#include <limits>
#include <optional>

#include "ops/common/striding.h"
#include "ops/common/tiles.h"
#include "ops/matmul/gemm4/cost.h"
#include "ops/matmul/gemm4/instances/merged.h"
#include "ops/matmul/gemm4/instances/mma.h"
#include "ops/matmul/gemm4/instances/unaligned.h"
#include "ops/matmul/gemm4/instances/wgmma.h"
#include "ops/matmul/gemm4/mma_config.h"
#include "ops/matmul/gemm4/row_alignment.h"
#include "ops/matmul/gemm4/wgmma_config.h"
#include "tuning/tuning.h"

namespace wavefit {
namespace {

constexpr Instance<Gemm4Variant> kCandidates[] = {
    WF_GEMM4_MMA(WF_INSTANCE) WF_KERNELS_gemm4_wgmma(WF_INSTANCE) WF_GEMM4_UNALIGNED(WF_INSTANCE)
        WF_KERNELS_gemm4_merged_mma(WF_INSTANCE) WF_KERNELS_gemm4_merged_wgmma(WF_INSTANCE)};
constexpr Instance<FloatType> kReduce[] = {WF_GEMM4_REDUCE(WF_INSTANCE)};
constexpr Instance<FloatType> kUnalignedReduce[] = {WF_GEMM4_UNALIGNED_REDUCE(WF_INSTANCE)};

constexpr int kSplitCounts[] = {1, 2, 3, 4, 6, 8, 12, 16};
constexpr int kSliceCounts[] = {1, 2, 3, 4, 6, 8, 12};
constexpr int64_t kMaxSmallMPartialBytes = 16 << 20;
constexpr int64_t kMaxShiftedTokenBytes = 15'000'000;
constexpr int kUnalignedMaxM = 128;
constexpr int kMaxScattered = 1 << 15;  // up to here, scattered stores beat a second kernel
constexpr int kMinTileRows = 16;

// What fixes the order in which an unsplit row is accumulated.
struct ReduceOrder {
  Gemm4Method method;
  int slices;
};

int64_t shifted_token_bytes(const Gemm4Problem& problem) {
  if (problem.vector_activations && problem.k % 8 == 0) return 0;
  const auto shifted = ShiftedTokens::of(problem.k);
  return shifted.copies() * shifted.copy_bytes(problem.m);
}

int64_t partial_bytes(const Gemm4Problem& problem, Gemm4Method method, int splits) {
  const int granule = method == Gemm4Method::kUnaligned ? UnalignedPartials::kTokens : 1;
  return 4 * round_up(problem.m, granule) * problem.n * splits;
}

// Tokens that come at random leave some experts idle, and give a few more than one tile.
int64_t likely_expert_tiles(const Gemm4Problem& problem, int tile_tokens) {
  const auto tokens = static_cast<double>(problem.m);
  const double busy = problem.experts * (1 - std::pow(1 - 1.0 / problem.experts, tokens));
  const double further = (tokens - busy) / (2 * tile_tokens) * tokens / (busy * tile_tokens);
  return min(static_cast<int64_t>(std::ceil(busy + further)), problem.m);
}

// An upper bound for any offsets. It includes the tokens past the last offset.
int max_expert_tiles(const Gemm4Problem& problem, int tile_tokens) {
  const int64_t padded = problem.m + int64_t{problem.experts + 1} * (tile_tokens - 1);
  return static_cast<int>(min(padded / tile_tokens, problem.m));
}

class Search {
 public:
  Search(const Gemm4Problem& problem, const Arch& arch, std::optional<ReduceOrder> order,
         Chooser& chooser)
      : problem_(problem), arch_(arch), order_(order), chooser_(chooser) {}

  Gemm4Plan cheapest(bool ragged) {
    const Gemm4Variant* narrower = nullptr;
    for (const auto& [kernel, candidate] : kCandidates) {
      if (candidate.type != problem_.type || candidate.merged != problem_.is_merged()) continue;
      kernel_ = kernel;
      const bool narrower_holds_all = narrower != nullptr && narrower->method == candidate.method &&
                                      narrower->tokens >= problem_.m;
      narrower = &candidate;
      if (narrower_holds_all || (candidate.tokens == 8 && problem_.m > 8 && problem_.experts == 0))
        continue;
      if (problem_.experts > 0 && candidate.tokens > kMaxExpertTokens) continue;
      if (!suits(candidate.method, ragged)) continue;
      if (order_ && order_->method != candidate.method) continue;
      for (const int splits : kSplitCounts) {
        if (splits > 1 && !may_reduce(candidate.method, splits)) break;
        candidate.method >= Gemm4Method::kWgmma ? try_wgmma(candidate, splits)
                                                : try_mma(candidate, splits);
      }
    }
    return best_;
  }

 private:
  [[nodiscard]] bool suits(Gemm4Method method, bool ragged) const {
    if (ragged)
      return method ==
             (fits_unaligned(problem_, arch_) ? Gemm4Method::kUnaligned : Gemm4Method::kRaggedMma);
    return method == Gemm4Method::kMma || (method == Gemm4Method::kWgmma && arch_.has_wgmma);
  }

  [[nodiscard]] bool may_reduce(Gemm4Method method, int splits) const {
    return !problem_.batch_invariant && problem_.experts == 0 && !problem_.is_merged() &&
           problem_.m <= kMaxGridY &&
           partial_bytes(problem_, method, splits) <= kMaxSmallMPartialBytes;
  }

  // Divides the rows evenly over whole waves of workgroups that hold at most `max_rows` each. Gives
  // nothing if a split would be empty.
  [[nodiscard]] std::optional<Gemm4Plan> partition(const Gemm4Variant& candidate, int splits,
                                                   int classes, int block_k, int max_rows) const {
    const bool unaligned = candidate.method == Gemm4Method::kUnaligned;
    const int max_offset = (unaligned ? kWgmmaGroupK : kChunkElements) - (problem_.k & -problem_.k);
    const int padded_k = problem_.k + (classes > 1 ? max_offset : 0);
    const int k_per_split = round_up(ceil_div(padded_k, splits), block_k);
    if ((splits - 1) * int64_t{k_per_split} >= problem_.k) return std::nullopt;

    const bool has_experts = problem_.experts > 0;
    const int64_t token_tiles = has_experts ? likely_expert_tiles(problem_, candidate.tokens)
                                            : ceil_div(problem_.m, candidate.tokens);
    const int64_t copies = token_tiles * splits * classes;
    const int64_t rows = ceil_div(problem_.n, classes);
    const int64_t filling =
        round_up(problem_.row_tiles(max_rows, classes) * copies, arch_.compute_units) / copies;
    auto tile_rows = static_cast<int>(ceil_div(rows, min(filling, ceil_div(rows, kMinTileRows))));
    // Each merged weight ends in a short tile of its own.
    while (problem_.row_tiles(tile_rows, classes) > filling) ++tile_rows;
    const int64_t workgroups = problem_.row_tiles(tile_rows, classes) * copies;
    if (workgroups > std::numeric_limits<int>::max()) return std::nullopt;

    Gemm4Plan plan;
    plan.method = candidate.method;
    plan.classes = classes;
    plan.reduces =
        splits > 1 || (unaligned && classes > 1 && problem_.m * problem_.n > kMaxScattered &&
                       may_reduce(candidate.method, 1));
    plan.tile_tokens = candidate.tokens;
    plan.schedule.token_tiles = has_experts ? 1 : static_cast<int>(token_tiles);
    plan.schedule.splits = splits;
    plan.schedule.tile_rows = tile_rows;
    plan.schedule.k_per_split = k_per_split;
    const auto grid_y = static_cast<int>(has_experts ? token_tiles : 1);
    plan.add(Role::kMain, {kernel_, {static_cast<int>(workgroups / grid_y), grid_y}, {}});
    return plan;
  }

  void try_mma(const Gemm4Variant& candidate, int splits) {
    const MmaTile tile = mma_tile(candidate);
    const int classes = class_count(problem_.n, problem_.k, tile.group_k());
    for (int max_warps = 1; max_warps <= tile.max_warps; ++max_warps) {
      auto plan = partition(candidate, splits, classes, tile.block_k, max_warps * tile.rows);
      if (!plan) continue;
      const int row_warps = ceil_div(plan->schedule.tile_rows, tile.rows);
      if (row_warps != max_warps) continue;
      for (const int slices : kSliceCounts) {
        if (row_warps * slices > tile.max_warps) break;
        const int k_blocks =
            ceil_div(plan->schedule.k_per_split * (problem_.gated ? 2 : 1), slices * tile.block_k);
        plan->schedule.warps = {row_warps, slices};
        plan->schedule.stages = min(k_blocks, tile.stages);
        plan->main().threads = {32, row_warps, slices};
        const MmaSharedMap map(tile, plan->schedule.warps, plan->tokens_held(problem_.m));
        consider(*plan, tile.block_k, map.bytes(plan->schedule.stages));
      }
    }
  }

  void try_wgmma(const Gemm4Variant& candidate, int splits) {
    const int classes = class_count(problem_.n, problem_.k, kWgmmaGroupK);
    for (const int slices : {4, 2, 1}) {
      const WarpGrid warps = {kWgmmaConsumerWarps / slices, slices};
      auto plan = partition(candidate, splits, classes, kWgmmaBlockK, 16 * warps.row_warps);
      if (!plan) continue;
      plan->schedule.warps = warps;
      // More stages only delay the first one, unless one short pipeline serves every warp.
      plan->schedule.stages = slices == 1 && candidate.tokens < 64 ? 3 : 2;
      plan->main().threads = {kWgmmaThreads};
      const WgmmaSharedMap map(candidate.tokens, plan->schedule.tile_rows, plan->schedule.stages);
      consider(*plan, kWgmmaBlockK, map.bytes(slices));
    }
  }

  void consider(const Gemm4Plan& plan, int block_k, int main_loop_bytes) {
    const int slices = plan.schedule.warps.slices;
    if (order_ && order_->slices != slices) return;
    if (problem_.gated && slices % 2 != 0) return;
    const int up_table_bytes = problem_.gated ? 4 * kNestedCodeSize : 0;
    const int reserved = plan.uses_wgmma() ? WgmmaSharedMap::kBarrierBytes : 0;
    const AccumulatorMap acc_map(plan.schedule.tile_rows, plan.tokens_held(problem_.m));
    const int shared_bytes =
        max(main_loop_bytes + up_table_bytes, reserved + acc_map.bytes(slices));
    if (shared_bytes > arch_.shared_bytes) return;
    if (!chooser_.prefers(plan.main().kernel,
                          {{"row_warps", plan.schedule.warps.row_warps},
                           {"slices", slices},
                           {"splits", plan.schedule.splits}},
                          [problem = problem_, plan, block_k, arch = arch_] {
                            return estimate_microseconds(problem, plan, block_k, arch);
                          }))
      return;
    best_ = plan;
    best_.up_table = main_loop_bytes;
    best_.main().shared_bytes = shared_bytes;
  }

  const Gemm4Problem& problem_;
  const Arch& arch_;
  std::optional<ReduceOrder> order_;
  Chooser& chooser_;
  const char* kernel_ = nullptr;  // of the candidate that is being tried
  Gemm4Plan best_;
};

// The order that loses least at its worst M, beside the best order for that M.
std::optional<ReduceOrder> invariant_order(Gemm4Problem problem, const Arch& arch, bool ragged) {
  constexpr int kTokens[] = {1, 32, 256, 4096};
  const auto time = [&](int tokens, std::optional<ReduceOrder> order) {
    problem.m = tokens;
    Chooser by_estimate;
    Search(problem, arch, order, by_estimate).cheapest(ragged);
    return by_estimate.least();
  };
  double best_times[std::size(kTokens)];
  std::ranges::transform(kTokens, best_times, [&](int tokens) { return time(tokens, {}); });
  std::optional<ReduceOrder> best;
  double least_loss = std::numeric_limits<double>::infinity();
  for (const Gemm4Method method :
       {Gemm4Method::kMma, Gemm4Method::kRaggedMma, Gemm4Method::kWgmma}) {
    for (const int slices : kSliceCounts) {
      double loss = 0;
      for (size_t i = 0; i < std::size(kTokens) && loss < least_loss; ++i)
        loss = max(loss, time(kTokens[i], ReduceOrder{method, slices}) / best_times[i]);
      if (loss >= least_loss) continue;
      least_loss = loss;
      best = {method, slices};
    }
  }
  return best;
}

void add_gemm4_helpers(Gemm4Plan& plan, const Gemm4Problem& problem) {
  const bool unaligned = plan.method == Gemm4Method::kUnaligned;
  if (plan.reduces) {
    const auto grid_y =
        static_cast<int>(ceil_div(problem.m, unaligned ? UnalignedPartials::kTokens : 1));
    plan.add(Role::kFinish,
             {.kernel = kernel_for(unaligned ? kUnalignedReduce : kReduce, problem.type),
              .grid = {ceil_div(problem.n, kReduceThreads), grid_y},
              .threads = {kReduceThreads}},
             partial_bytes(problem, plan.method, plan.schedule.splits));
  }
  if (const int64_t bytes = unaligned ? shifted_token_bytes(problem) : 0; bytes > 0) {
    const int64_t vectors = ShiftedTokens::of(problem.k).copy_bytes(problem.m) / 16;
    plan.add(Role::kPrepareB, striding_launch("gemm4_shift_tokens", vectors), bytes);
  }
}

}  // namespace

// Every alignment class must have a row, or a TMA map's rows would not all start on 16 bytes.
bool fits_unaligned(const Gemm4Problem& problem, const Arch& arch) {
  if (!arch.has_wgmma || problem.block_size < kWgmmaGroupK || problem.n < kWgmmaGroupK ||
      problem.batch_invariant || (problem.experts == 0 && problem.m > kUnalignedMaxM) ||
      shifted_token_bytes(problem) > kMaxShiftedTokenBytes)
    return false;
  // With more tokens, scattered stores are too slow, so the partials must fit the workspace.
  return problem.experts > 0 || problem.m <= 32 ||
         partial_bytes(problem, Gemm4Method::kUnaligned, 1) <= kMaxSmallMPartialBytes;
}

Gemm4Plan search_gemm4_tiles(const Gemm4Problem& problem, const Arch& arch, bool ragged,
                             Chooser& chooser) {
  const std::optional<ReduceOrder> order =
      problem.batch_invariant ? invariant_order(problem, arch, ragged) : std::nullopt;
  Gemm4Plan plan = Search(problem, arch, order, chooser).cheapest(ragged);
  if (!plan.has(Role::kMain)) return plan;

  // PDL would put two workgroups on a compute unit that happens to be free, and leave another idle.
  // Asking for over half of the shared memory keeps a single wave at one workgroup per unit.
  Launch& main = plan.main();
  if (arch.has_pdl && main.grid.count() <= arch.compute_units) {
    main.shared_bytes = max(main.shared_bytes, arch.shared_bytes / 2 + 512);
  }
  if (problem.experts > 0) main.grid.y = max_expert_tiles(problem, plan.tile_tokens);
  add_gemm4_helpers(plan, problem);
  return plan;
}

}  // namespace wavefit
