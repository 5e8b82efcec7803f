#include "ops/matmul/panels.h"

#include <string_view>

#include "core/error.h"
#include "ops/common/tiles.h"
#include "ops/matmul/hopper/plan.h"
#include "ops/matmul/portable/cost.h"

namespace wavefit {
namespace {

constexpr int64_t kRoomBytes = kPanelWorkspaceBytes - 4096;  // less the padding for alignment
constexpr int kCacheLine = 64;                               // in elements

// Microseconds on an H100, from scripts/fit-costs.
struct Constants {
  double start = 2.25;  // of each panel
  double per_weight = 4.8e-07;
  double packed_factor = 1.44;
  double gemm_factor = 1.02;  // since the panel is mostly in L2
  double range_check = 1.52;  // in fp16, which the other routes do without
} costs;

// The size of the fewest equal shares of `length` up to `limit`, in whole tiles if they can be.
int even_share(int length, int64_t limit) {
  if (length <= limit) return length;
  const int64_t granule = limit >= 256 ? 256 : 8;
  const auto shares = ceil_div<int64_t>(length, max(limit / granule, 1) * granule);
  return static_cast<int>(min(round_up(ceil_div<int64_t>(length, shares), granule), length));
}

int64_t row_bytes(const GemmProblem& problem) {
  return 2 * round_up<int64_t>(problem.k, kCacheLine);
}

bool loop_decodes(const GemmProblem& problem, const Arch& arch) {
  if (problem.packed) return is_for_hopper(problem, arch);
  return problem.mma_a.aligned || shifts_weight(problem, arch);
}

bool is_one_matmul(const GemmProblem& problem) {
  return problem.batches == 1 && !problem.is_grouped();
}

// Their copy leaves half the room to a panel, if there is one, whichever axis the copy pads.
int tokens_at_a_time(const GemmProblem& problem, bool has_panel) {
  if (problem.mma_b.aligned || !is_one_matmul(problem)) return problem.n;
  const int64_t limit = kRoomBytes / (has_panel ? 2 : 1) / row_bytes(problem);
  return even_share(problem.n, problem.mma_b.mn_major() ? limit / kCacheLine * kCacheLine : limit);
}

// A panel times some of the tokens.
GemmProblem sub_problem(const GemmProblem& whole, const PanelPlan& panels, int rows, int tokens) {
  GemmProblem problem = whole;
  problem.m = rows;
  problem.n = tokens;
  if (panels.panel_bytes > 0) {
    problem.format.reset();
    problem.packed.reset();
  }
  problem.mma_a.aligned |= !problem.is_4_bit();
  if (rows == 1 || tokens == 1) problem.out_is_row_major = tokens > 1;
  return problem;
}

void set_rows(PanelPlan& plan, const GemmProblem& problem, int rows) {
  const bool mn_major = problem.mma_a.mn_major();
  plan.rows = rows;
  plan.pitch = mn_major ? round_up(rows, 8) : row_bytes(problem) / 2;
  plan.panel_bytes = 2 * plan.pitch * (mn_major ? problem.k : rows) * problem.batches;
}

PanelPlan divide(const GemmProblem& problem, bool decodes) {
  PanelPlan plan;
  plan.rows = problem.m;
  plan.tokens = tokens_at_a_time(problem, decodes);
  if (!decodes) return plan;
  const int64_t copy =
      problem.mma_b.aligned ? 0 : copy_bytes(problem.mma_b, plan.tokens, problem.k);
  const int64_t room = kRoomBytes - min(copy, kRoomBytes / 2);
  set_rows(plan, problem,
           even_share(problem.m, room / (row_bytes(problem) * problem.batches) / 8 * 8));
  return plan;
}

// `plan_sub` takes a sub-GEMM's problem, and gives its LoopPlan.
template <class PlanSub>
void plan_sub_gemms(PanelPlan& plan, const GemmProblem& problem, const PlanSub& plan_sub) {
  int64_t max_bytes = 0;
  for (const int rows : {plan.rows, problem.m % plan.rows}) {
    for (const int tokens : {plan.tokens, problem.n % plan.tokens}) {
      if (rows == 0 || tokens == 0) continue;
      GemmProblem sub = sub_problem(problem, plan, rows, tokens);
      LoopPlan& loop = plan.sub_plans[rows < plan.rows ? 1 : 0][tokens < plan.tokens ? 1 : 0];
      loop = plan_sub(sub);
      sub.options.batch_invariant = true;  // which rules out split-K
      if (loop.has(Role::kFinish) && plan.panel_bytes + loop.workspace_bytes() > kRoomBytes)
        loop = plan_sub(sub);
      max_bytes = max(max_bytes, loop.workspace_bytes());
    }
  }
  plan.add(Role::kMain, plan.sub_plans[0][0].main(), plan.panel_bytes + max_bytes);
}

double decoding_microseconds(const GemmProblem& problem, int panels) {
  const bool checks_range = problem.type == FloatType::kFp16;
  return costs.start * panels + (checks_range ? costs.range_check : 0.0) +
         costs.per_weight * problem.m * problem.k * (problem.packed ? costs.packed_factor : 1.0);
}

double panel_microseconds(const GemmProblem& problem, const PanelPlan& plan, const Arch& arch) {
  const auto gemm = [&](int rows, const LoopPlan& loop) {
    return rows > 0
               ? hopper_loop_microseconds(sub_problem(problem, plan, rows, problem.n), loop, arch)
               : 0.0;
  };
  const int whole_panels = problem.m / plan.rows;
  return decoding_microseconds(problem, ceil_div(problem.m, plan.rows)) +
         costs.gemm_factor * (whole_panels * gemm(plan.rows, plan.sub_plans[0][0]) +
                              gemm(problem.m % plan.rows, plan.sub_plans[1][0]));
}

// Off Hopper. Only a lone panel is sure of room for split-K.
double portable_microseconds(const GemmProblem& problem, const PanelPlan& plan, const Arch& arch) {
  const auto panel = [&](int rows) {
    if (rows == 0) return 0.0;
    GemmProblem sub = sub_problem(problem, plan, rows, problem.n);
    sub.options.batch_invariant |= plan.rows < problem.m;
    Chooser by_estimate;
    search_portable_loop(sub, arch, by_estimate);
    // It reads a quarter of what it writes.
    return by_estimate.least() + copy_us(rows * row_bytes(problem) * 5 / 8, arch);
  };
  const int whole_panels = problem.m / plan.rows;
  return whole_panels * panel(plan.rows) + panel(problem.m % plan.rows);
}

// A panel is only a wave or two of tiles, so its rows decide how many compute units idle.
void fill_waves(PanelPlan& plan, const GemmProblem& problem, const Arch& arch) {
  constexpr int kMaxTried = 24;
  if (plan.rows == problem.m || !is_one_matmul(problem) || !problem.mma_b.aligned) return;
  const int most = static_cast<int>(min(kRoomBytes / row_bytes(problem), problem.m));
  const int step = round_up(ceil_div(most, 2 * kMaxTried), kPortableTileM);
  double least = portable_microseconds(problem, plan, arch);
  PanelPlan other = plan;
  for (int rows = most / step * step; 2 * rows >= most && rows > 0; rows -= step) {
    set_rows(other, problem, rows);
    if (const double time = portable_microseconds(problem, other, arch); time < least) {
      least = time;
      plan = other;
    }
  }
}

const char* decoder_of(const GemmProblem& problem) {
  return problem.packed ? "gemm_decode_packed_panel" : "gemm_decode_panel";
}

Launch plan_panel_decode(const char* kernel, int64_t vectors, int batches) {
  const int64_t grid_x = ceil_div(16 * vectors, StreamTile::kBytes);
  return {.kernel = kernel,
          .grid = {static_cast<int>(grid_x), batches},
          .threads = {StreamTile::kThreads},
          .shared_bytes = CodeTables::kBytes};
}

// Gives the panel, as an operand.
MatrixStack decode_panel(Gpu& gpu, const GemmProblem& problem, const PanelPlan& plan,
                         const MatrixStack& stored, const QuantizedWeight& weight,
                         int64_t first_row, int rows, void* workspace,
                         const Submission& submission) {
  const bool mn_major = problem.mma_a.mn_major();
  const MatrixStack panel = {workspace, plan.panel_bytes / 2 / problem.batches, plan.pitch, 1};
  const auto decode = [&]<class Weight>(const Weight& source) {
    const DecodePanelParams<Weight> params = {.weight = source,
                                              .first = stored.index(0, first_row, 0),
                                              .from = mn_major ? stored.transposed() : stored,
                                              .to = panel,
                                              .rows = mn_major ? problem.k : rows,
                                              .length = mn_major ? rows : problem.k,
                                              .type = problem.type};
    const int64_t vectors = int64_t{params.rows} * ceil_div(params.length, 8);
    gpu.launch(plan_panel_decode(decoder_of(problem), vectors, problem.batches), params,
               submission);
  };
  weight.packed ? decode(*weight.packed) : decode(CodedWeight::of(weight.bnb));
  return mn_major ? panel.transposed() : panel;
}

}  // namespace

bool needs_panels(const GemmProblem& problem, const Arch& arch) {
  return arch.is_gpu() && problem.is_4_bit() && problem.n > 0 && problem.type != FloatType::kFp32 &&
         (!loop_decodes(problem, arch) || (!problem.mma_b.aligned && is_one_matmul(problem)));
}

PanelPlan plan_panels(const GemmProblem& problem, const Arch& arch) {
  PanelPlan plan = divide(problem, !loop_decodes(problem, arch));
  if (plan.panel_bytes > 0 && !arch.has_wgmma) fill_waves(plan, problem, arch);
  plan_sub_gemms(plan, problem, [&](const GemmProblem& sub) { return plan_main_loop(sub, arch); });
  return plan;
}

PanelPlan search_panels(const GemmProblem& problem, const Arch& arch, Chooser& chooser) {
  constexpr double kPeakPerUnit = 3.2e6;  // multiply-adds in a microsecond
  PanelPlan plan = divide(problem, true);
  const double floor = decoding_microseconds(problem, ceil_div(problem.m, plan.rows)) +
                       1.0 * problem.m * problem.n * problem.k / kPeakPerUnit / arch.compute_units;
  if (plan.panel_bytes > kRoomBytes || chooser.rules_out(floor)) return {};
  plan_sub_gemms(plan, problem, [&](const GemmProblem& sub) {
    Chooser by_estimate;
    return search_hopper_loops(sub, arch, by_estimate);
  });
  const bool preferred = chooser.prefers(decoder_of(problem), {{"panel_n", plan.rows}},
                                         [=] { return panel_microseconds(problem, plan, arch); });
  return preferred ? plan : PanelPlan();
}

PanelPlan search_portable_panels(const GemmProblem& problem, const Arch& arch, Chooser& chooser) {
  PanelPlan plan = divide(problem, true);
  if (plan.panel_bytes > kRoomBytes) return {};
  fill_waves(plan, problem, arch);
  if (!chooser.prefers(decoder_of(problem), {{"panel_n", plan.rows}},
                       portable_microseconds(problem, plan, arch)))
    return {};
  plan_sub_gemms(plan, problem, [&](const GemmProblem& sub) {
    Chooser by_estimate;
    return search_portable_loop(sub, arch, by_estimate);
  });
  return plan;
}

CostModel panel_cost_model() { return CostModel::of(__FILE__, costs); }

Explanation explain_panels(const GemmProblem& problem, const PanelPlan& plan, const Arch& arch) {
  const GemmProblem sub = sub_problem(problem, plan, plan.rows, plan.tokens);
  Explanation text = explain_main_loop(sub, plan.sub_plans[0][0], arch);
  text.main = plan.main();
  text.workspace_bytes = plan.workspace_bytes();
  text.parameters.push_back({"panel_m", plan.tokens});
  if (!sub.is_4_bit()) {
    // The sub-GEMM knows nothing of the weight, and took its rows for the caller's M.
    for (wavefit_parameter& parameter : text.parameters) {
      const std::string_view name = parameter.name;
      if (name == "tile_m") parameter.name = "tile_n";
      if (name == "tile_n") parameter.name = "tile_m";
      if (name == "cluster_m") parameter.name = "cluster_n";
      if (name == "cluster_n") parameter.name = "cluster_m";
      if (name == "swapped") parameter.value ^= 1;
    }
    text.parameters.push_back({"panel_n", plan.rows});
    const char* cause = loop_decodes(problem, arch) ? "many tiles share each part of the weight"
                        : problem.packed ? "only Hopper's main loop reads a packed weight"
                                         : "the weight's stored rows do not all start on 16 bytes";
    text.reasons = outline(plan, arch, "gemm").reasons;
    text.reasons.push_back(concat(cause, ", so it is decoded into the workspace ", plan.rows,
                                  " of N at a time, and multiplied as a 16-bit operand"));
  }
  if (plan.tokens < problem.n) {
    text.reasons.push_back(concat("a is not aligned to 16 bytes, so it goes ", plan.tokens,
                                  " rows at a time, which leaves room for a copy"));
  }
  return text;
}

void launch_panels(Gpu& gpu, const GemmProblem& problem, const PanelPlan& plan,
                   const Matmul& matmul, const LoopWeight& weight, void* workspace,
                   const Submission& submission) {
  const bool in_loop = plan.panel_bytes == 0;
  void* rest = static_cast<char*>(workspace) + plan.panel_bytes;
  for (int64_t row = 0; row < matmul.m; row += plan.rows) {
    const auto rows = static_cast<int>(min(matmul.m - row, plan.rows));
    const MatrixStack mma_a = in_loop ? matmul.mma_a
                                      : decode_panel(gpu, problem, plan, matmul.mma_a, weight, row,
                                                     rows, workspace, submission);
    for (int64_t token = 0; token < matmul.n; token += plan.tokens) {
      Matmul tile = matmul;
      tile.m = rows;
      tile.n = static_cast<int>(min(matmul.n - token, plan.tokens));
      tile.mma_a = mma_a;
      tile.mma_b.advance(tile.mma_b.index(0, token, 0), tile.type);
      tile.out.advance(tile.out.index(0, row, token), tile.out_type);
      tile.bias.advance(tile.bias.index(0, row, token), tile.bias_type);
      launch_main_loop(gpu, sub_problem(problem, plan, tile.m, tile.n),
                       plan.sub_plans[tile.m < plan.rows ? 1 : 0][tile.n < plan.tokens ? 1 : 0],
                       tile, in_loop ? &weight : nullptr, rest, submission);
    }
  }
}

}  // namespace wavefit
