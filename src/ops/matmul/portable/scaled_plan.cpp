#include "ops/matmul/portable/scaled_plan.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "core/error.h"
#include "ops/matmul/portable/instances/scaled.h"
#include "ops/matmul/portable/instances/scaled_cdna.h"
#include "ops/matmul/portable/instances/scaled_fp8_mma.h"
#include "ops/matmul/portable/instances/scaled_preloads.h"
#include "ops/matmul/portable/instances/scaled_rare.h"
#include "ops/matmul/portable/plan.h"

namespace wavefit {
namespace {

constexpr Instance<ScaledVariant> kInstances[] = {
    // clang-format off
    WF_KERNELS_gemm_scaled(WF_INSTANCE)
    WF_KERNELS_gemm_scaled_rare(WF_INSTANCE)
    WF_KERNELS_gemm_scaled_preloads(WF_INSTANCE)
    WF_KERNELS_gemm_scaled_fp8_mma(WF_INSTANCE)
    WF_KERNELS_gemm_scaled_large(WF_INSTANCE)
    WF_KERNELS_gemm_scaled_sliced(WF_INSTANCE)
    // clang-format on
};

constexpr int kMaxSlicedTokens = 64;

// Of one operand.
MatrixType matrix_type(ElementType type) {
  switch (type) {
    case ElementType::kBf16: return MatrixType::kBf16;
    case ElementType::kFp16: return MatrixType::kFp16;
    case ElementType::kInt8: return MatrixType::kInt8;
    case ElementType::kE5m2:
    case ElementType::kE5m2fnuz: return MatrixType::kBf8;
    default: return MatrixType::kFp8;
  }
}

// The three ways to multiply FP8 give different bits, so batch_invariant keeps to one.
bool suits(const ScaledVariant& variant, const GemmOptions& options, const Arch& arch) {
  if (!arch.has_fp8_mma || variant.type != MatrixType::kFp8) return variant.fp8 == Fp8Mma::kNone;
  if (variant.fp8 == Fp8Mma::kPromoting) return true;
  return !options.batch_invariant && (variant.fp8 == Fp8Mma::kNone || options.fast_accum);
}

bool takes(const GemmProblem& problem, const ScaledVariant& variant, const Arch& arch) {
  // Slices add in an order of their own.
  if (variant.sliced_rows > 0 &&
      (problem.n > kMaxSlicedTokens || problem.is_grouped() || problem.options.batch_invariant))
    return false;
  return suits(variant, problem.options, arch) &&
         type_of_a(variant.type) == matrix_type(problem.mma_a.type) &&
         type_of_b(variant.type) == matrix_type(problem.mma_b.type) &&
         variant.has_blocks == (problem.scale_kind == ScaleKind::kBlocks);
}

// The estimates leave out latency. With few tokens and a wide weight, AITER's tuned kernels on AMD
// nearly always run in one launch that keeps most units busy, so other candidates come last.
double handicap(const GemmProblem& problem, const PortableTile& tile, int splits,
                const Arch& arch) {
  constexpr int kMinRows = 4096;
  if (arch.target.has_mma() || problem.is_grouped() || problem.n > kMaxSlicedTokens ||
      problem.m < kMinRows)
    return 1;
  return splits == 1 && 2 * problem.max_tiles(tile.m, tile.n) >= arch.compute_units ? 1 : 2;
}

// The loop takes the weight as mma_a, and only K-major operands.
GemmProblem orient(const GemmProblem& problem) {
  GemmProblem oriented = problem.transposed();
  if (oriented.mma_b.mn_major()) {
    oriented.mma_b.major = Major::kNeither;
    oriented.mma_b.aligned = false;
  }
  return oriented;
}

}  // namespace

// Of equal estimates the first wins, which has the usual preloads.
GemmPlan plan_scaled_gemm(const GemmProblem& problem, const Arch& arch, Chooser& chooser) {
  const GemmProblem oriented = orient(problem);
  GemmPlan plan;
  for (const auto& [kernel, variant] : kInstances) {
    const ScaledShape shape = scaled_shape(arch.target, variant);
    if (!takes(oriented, variant, arch) || !shape.is_built() ||
        shape.shared_bytes() > arch.shared_bytes)
      continue;
    const PortableTile tile = portable_tile(shape, arch);
    for (const PortableEstimate& estimate : estimate_portable(oriented, shape, arch)) {
      if (chooser.prefers(kernel,
                          {{"tile_m", variant.tokens},
                           {"tile_n", shape.rows()},
                           {"tile_k", shape.block_k()},
                           {"splits", estimate.splits},
                           {"dsrd_preload", shape.dsrd_preload},
                           {"dvmem_preload", shape.dvmem_preload}},
                          estimate.us * handicap(oriented, tile, estimate.splits, arch)))
        plan = portable_plan(kernel, oriented, tile, estimate, arch);
    }
  }
  if (!plan.has(Role::kMain)) return plan;
  plan.swap_ab = true;
  add_copies(plan, oriented, !oriented.mma_a.aligned, !oriented.mma_b.aligned);
  return plan;
}

void require_built_preloads(const TuningRow& row, const Arch& arch) {
  const std::vector<Setting>& settings = row.selection.settings;
  const auto is_preload = [](const Setting& own) { return own.name.ends_with("_preload"); };
  if (std::ranges::none_of(settings, is_preload)) return;
  std::set<std::string> built;
  for (const auto& [kernel, variant] : kInstances) {
    const ScaledShape shape = scaled_shape(arch.target, variant);
    const auto has_type = [&](int type) {
      const auto element = static_cast<ElementType>(type);
      return row.key.dtype == name_of(element) && matrix_type(element) == type_of_b(variant.type);
    };
    const auto types = std::views::iota(0, static_cast<int>(ElementType::kInt8) + 1);
    if (!shape.is_built() || shape.is_sliced() || arch.has_wgmma ||
        !(row.key.dtype.empty() || std::ranges::any_of(types, has_type)) ||
        !(row.tile.empty() ||
          row.tile == std::vector<int64_t>{variant.tokens, shape.rows(), shape.block_k()}))
      continue;
    const auto agrees = [&](const Setting& own) {
      return !is_preload(own) ||
             own.value == (own.name == "dsrd_preload" ? shape.dsrd_preload : shape.dvmem_preload);
    };
    if (std::ranges::all_of(settings, agrees)) return;
    built.insert(concat(" (", shape.dsrd_preload, ", ", shape.dvmem_preload, ")"));
  }
  std::string list;
  for (const std::string& pair : built) list += pair;
  refuse("no ", arch.name, " kernel of this type and tile has '", text_of(settings), "'",
         built.empty() ? "" : "; their preloads are", list);
}

void explain_scaled_gemm(Explanation& text, const GemmProblem& problem, const GemmPlan& plan,
                         const Arch& arch) {
  const auto& instance =
      *std::ranges::find(kInstances, text.kernel, &Instance<ScaledVariant>::kernel);
  const ScaledShape shape = scaled_shape(arch.target, instance.variant);
  text.parameters.insert(text.parameters.end(), {{"tile_k", shape.block_k()},
                                                 {"dsrd_preload", shape.dsrd_preload},
                                                 {"dvmem_preload", shape.dvmem_preload}});
  text.reasons.push_back(concat(
      "tiles of ", shape.variant.tokens, " rows of a by ", shape.rows(), " of the weight",
      plan.tuned_by == nullptr ? " are estimated to be the quickest" : " make up the result"));
  text.reasons.push_back(concat("the ", problem.mma_a.preshuffled ? "preshuffled" : "plain",
                                " weight goes straight into registers, and ",
                                shape.is_sliced() ? "so does a" : "a through shared memory"));
  if (shape.is_sliced()) {
    text.parameters.push_back({"slices", shape.waves});
    text.reasons.push_back(concat("narrow tiles fill the card with no split-K, and the ",
                                  shape.waves, " waves of each take K blocks in turn"));
  }
  if (shape.widens())
    text.reasons.emplace_back("this kernel has no FP8 instruction, so both operands become fp16");
  if (shape.variant.fp8 == Fp8Mma::kFast)
    text.reasons.emplace_back("fast_accum leaves all of K in mma.sync's sums, of about 13 bits");
  if (shape.variant.fp8 == Fp8Mma::kPromoting && !shape.variant.has_blocks)
    text.reasons.emplace_back("mma.sync keeps about 13 bits, so each 128 of K is promoted to fp32");
  if (shape.variant.has_blocks)
    text.reasons.emplace_back("each 128 of K is scaled and added to fp32 accumulators");
}

}  // namespace wavefit
