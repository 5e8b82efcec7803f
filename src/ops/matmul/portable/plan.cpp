#include "ops/matmul/portable/plan.h"

#include "core/error.h"
#include "ops/matmul/portable/instances/4bit.h"
#include "ops/matmul/portable/instances/large.h"
#include "ops/matmul/portable/instances/narrow.h"
#include "ops/matmul/portable/instances/square.h"
#include "ops/matmul/portable/instances/swizzled.h"
#include "ops/matmul/portable/instances/wide.h"

namespace wavefit {
namespace {

constexpr Instance<TypedVariant> kInstances[] = {
    // clang-format off
    WF_KERNELS_gemm_portable_wide(WF_INSTANCE)
    WF_KERNELS_gemm_portable_square(WF_INSTANCE)
    WF_KERNELS_gemm_portable_narrow(WF_INSTANCE)
    WF_KERNELS_gemm_portable_4bit(WF_INSTANCE)
    WF_KERNELS_gemm_portable_large(WF_INSTANCE)
    WF_KERNELS_gemm_portable_swizzled(WF_INSTANCE)
    // clang-format on
};

// A list's operands and a 4-bit weight cannot be repacked, so checked kernels gather them.
bool copies_a(const GemmProblem& problem, OperandA mma_a) {
  return !problem.mma_a.aligned && !problem.list && mma_a == OperandA::kAligned;
}
bool copies_b(const GemmProblem& problem) { return !problem.mma_b.aligned && !problem.list; }

// The axes, after swap_ab, that are not known to be whole tiles.
struct Edges {
  bool m;
  bool n;
  bool k;
};

Edges edges_of(const GemmProblem& problem, const PortableShape& shape) {
  return {problem.m_divisor() % shape.tile_m() != 0, problem.n_divisor() % shape.tile_n != 0,
          problem.k_divisor() % shape.block_k != 0};
}

bool gathers(const GemmProblem& problem) {
  return (!problem.mma_a.aligned && (problem.list || problem.is_4_bit())) ||
         (!problem.mma_b.aligned && problem.list);
}

bool takes(const GemmProblem& problem, const PortableShape& shape) {
  const PortableVariant& variant = shape.variant;
  if (problem.is_grouped() && !shape.takes_groups()) return false;
  const Edges edges = edges_of(problem, shape);
  const bool needs_checks =
      edges.m || edges.n || edges.k || problem.options.always_check || gathers(problem);
  const bool could_realign = !problem.mma_a.aligned && problem.mma_a.major != Major::kNeither;
  // Put a ragged axis where edge tiles skip MMAs, unless the other axis is narrow.
  if (problem.ragged == Ragged::kM && !variant.skips_rows() && !problem.is_4_bit() &&
      problem.n > kNarrowTileN)
    return false;
  return variant.a_mn_major == problem.mma_a.mn_major() &&
         variant.b_mn_major == problem.mma_b.mn_major() &&
         (variant.mma_a == OperandA::kFourBit) == problem.is_4_bit() &&
         (variant.mma_a != OperandA::kUnaligned || could_realign) &&
         (variant.checked || !needs_checks);
}

struct Choice {
  const char* kernel{};
  PortableVariant variant{};
  bool swap_ab = false;
  PortableEstimate estimate = {};
};

// Of equal estimates the first wins: the operands as they are, no checks, and padding.
Choice choose(const GemmProblem& problem, const Arch& arch, Chooser& chooser) {
  Choice best;
  for (const bool swap_ab : {false, true}) {
    if (swap_ab && problem.is_4_bit()) break;
    const GemmProblem oriented = swap_ab ? problem.transposed() : problem;
    for (const auto& [kernel, typed] : kInstances) {
      const PortableVariant& variant = typed.form;
      if (typed.type != problem.type) continue;
      const PortableShape shape = portable_shape(arch.target, variant);
      if (!takes(oriented, shape) || !shape.is_built() || shape.shared_bytes() > arch.shared_bytes)
        continue;
      double copies_us = 0;
      if (copies_a(oriented, variant.mma_a))
        copies_us += copy_us(copy_bytes(oriented.mma_a, oriented.m, oriented.k), arch);
      if (copies_b(oriented))
        copies_us += copy_us(copy_bytes(oriented.mma_b, oriented.n, oriented.k), arch);
      const CallerTile tile = caller_tile(problem, swap_ab, shape.tile_m(), shape.tile_n);
      for (const PortableEstimate& estimate : estimate_portable(oriented, shape, arch)) {
        if (chooser.prefers(kernel,
                            {{"tile_m", tile.m},
                             {"tile_n", tile.n},
                             {"tile_k", shape.block_k},
                             {"swapped", tile.swap_ab},
                             {"splits", estimate.splits},
                             {"padded", shape.is_padded() ? 1 : 0}},
                            estimate.us + copies_us))
          best = {kernel, variant, swap_ab, estimate};
      }
    }
  }
  return best;
}

std::string checks_reason(const GemmProblem& problem, const PortableShape& shape, bool swap_ab) {
  if (!shape.variant.checked)
    return "every dimension is a whole number of tiles, so the kernel has no bounds checks";
  if (problem.options.always_check) return "bounds checks are forced on in every tile";
  std::string text;
  const auto add = [&](bool has_edge, const char* axis, Ragged ragged, int size, int tile) {
    if (!has_edge) return;
    text += text.empty() ? "" : ", and ";
    if (problem.ragged == ragged) {
      text += concat(axis, " is ragged");
    } else {
      text += problem.list ? concat("some group's ", axis) : concat(axis, " = ", size);
      text += concat(" is not a multiple of ", tile);
    }
  };
  const Edges edges = edges_of(problem, shape);
  add(edges.m, swap_ab ? "N" : "M", Ragged::kM, problem.m, shape.tile_m());
  add(edges.n, swap_ab ? "M" : "N", Ragged::kN, problem.n, shape.tile_n);
  add(edges.k, "K", Ragged::kK, problem.k, shape.block_k);
  if (text.empty())
    return "only a kernel with bounds checks takes such operands, but its whole tiles skip them";
  return text + ", so the kernel has bounds checks, which only edge tiles take";
}

std::string layout_reason(const char* operand, const OperandTile& tile) {
  const SharedTile layout = tile.layout();
  const std::string start = concat(operand, "'s tile of ", 16 * layout.slots() / 1024, " KB ");
  if (layout.padding > 0) {
    return concat(start, "is copied straight into LDS, with its rows reordered and ",
                  layout.padding, " bytes of padding after each 1024");
  }
  if (tile.policy == SharedPolicy::kSwizzled) return start + "takes the XOR swizzle, as was asked";
  return start +
         (tile.path == LoadPath::kAsync ? "is too small to pad" : "goes through registers") +
         ", so it takes the XOR swizzle";
}

}  // namespace

PortableShape portable_shape_of(std::string_view kernel, const Arch& arch) {
  for (const auto& instance : kInstances) {
    if (instance.kernel == kernel && arch.is_gpu())
      return portable_shape(arch.target, instance.variant.form);
  }
  refuse("kernel is '", kernel, "' on ", arch.name,
         ", but must be one of the portable GEMM's, such as gemm on sm_80 or gfx950 gets");
}

GemmPlan portable_plan(const char* kernel, const GemmProblem& problem, const PortableTile& tile,
                       const PortableEstimate& estimate, const Arch& arch) {
  GemmPlan plan;
  GemmSchedule& schedule = plan.schedule = whole_tiles(problem, tile.m, tile.n);
  // The tiles that share a cache at any time should cover a square of the output.
  schedule.raster_group = (arch.chiplets > 1 ? 1024 : 2048) / tile.n;
  schedule.chiplets = arch.chiplets;
  schedule.always_check = problem.options.always_check;
  split_last_tiles(schedule, estimate.split_tiles, estimate.splits, problem.k, tile.k);

  // Workgroups stride over the work tiles. A grouped GEMM's persist, and walk the groups once.
  const int64_t workgroups =
      problem.is_grouped()
          ? min(problem.max_tiles(tile.m, tile.n), arch.compute_units * tile.resident)
          : min<int64_t>(schedule.work_tiles(), arch.max_workgroups(tile.threads));
  plan.add(Role::kMain,
           {kernel, {static_cast<int>(workgroups)}, {tile.threads}, tile.shared_bytes});
  add_reduction(plan);
  return plan;
}

GemmPlan plan_portable_gemm(const GemmProblem& problem, const Arch& arch, Chooser& chooser) {
  const Choice choice = choose(problem, arch, chooser);
  if (choice.kernel == nullptr) return {};
  const GemmProblem oriented = choice.swap_ab ? problem.transposed() : problem;
  const PortableShape shape = portable_shape(arch.target, choice.variant);
  GemmPlan plan =
      portable_plan(choice.kernel, oriented, portable_tile(shape, arch), choice.estimate, arch);
  plan.swap_ab = choice.swap_ab;
  add_copies(plan, oriented, copies_a(oriented, shape.variant.mma_a), copies_b(oriented));
  return plan;
}

void explain_portable_gemm(Explanation& text, const GemmProblem& problem, const GemmPlan& plan,
                           const Arch& arch) {
  const PortableShape shape = portable_shape_of(text.kernel, arch);
  const bool swap_ab = plan.swap_ab != problem.is_4_bit();
  const char* mma_a = swap_ab ? "b" : "a";
  const char* mma_b = swap_ab ? "a" : "b";
  text.parameters.insert(
      text.parameters.end(),
      {{"tile_k", shape.block_k},
       {"stages", shape.stages},
       {"checked", shape.variant.checked ? 1 : 0},
       {"padded", shape.is_padded() ? 1 : 0},
       {"padding_a", (swap_ab ? shape.mma_b() : shape.mma_a()).layout().padding},
       {"padding_b", (swap_ab ? shape.mma_a() : shape.mma_b()).layout().padding}});
  text.reasons.push_back(concat(
      "tiles of ", shape.tile_m(), " rows of ", mma_a, " by ", shape.tile_n, " of ", mma_b,
      plan.tuned_by == nullptr ? " are estimated to be the quickest" : " make up the result"));
  text.reasons.push_back(checks_reason(problem, shape, swap_ab));
  if (shape.variant.mma_a == OperandA::kUnaligned) {
    text.reasons.push_back(concat(mma_a,
                                  " is not aligned to 16 bytes and a copy would cost more "
                                  "than the GEMM, so the kernel realigns it"));
  } else if (gathers(problem)) {
    text.reasons.emplace_back(
        "an operand is not aligned and cannot be copied, so it is gathered "
        "an element at a time");
  }
  if (problem.is_4_bit())
    text.reasons.emplace_back("the weight is dequantized on its way into shared memory");
  if (arch.target.copies_by_wave && shape.mma_b().path == LoadPath::kAsync) {
    text.reasons.push_back(layout_reason(mma_a, shape.mma_a()));
    text.reasons.push_back(layout_reason(mma_b, shape.mma_b()));
  }
  if (arch.chiplets > 1) {
    text.reasons.push_back(concat("workgroups are renumbered, so that each of the ", arch.chiplets,
                                  " chiplets takes neighbouring tiles"));
  }
}

}  // namespace wavefit
