#include "api/explain.h"

#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <tuple>

#include "api/boundary.h"
#include "api/eight_bit.h"
#include "api/products.h"
#include "api/transpose.h"
#include "api/weight4.h"
#include "backends/devices.h"
#include "plan/codec4.h"
#include "plan/panels.h"
#include "plan/quantize8.h"
#include "plan/transpose.h"

namespace wavefit {
namespace {

// The public struct, with the text that it points into.
struct OwnedPlan : wavefit_plan {
  Explanation text;
  std::vector<const char*> reason_pointers;

  OwnedPlan(Explanation explanation, const Arch& planned_for)
      : wavefit_plan(), text(std::move(explanation)) {
    for (const std::string& reason : text.reasons) reason_pointers.push_back(reason.c_str());
    arch = planned_for.name;
    kernel = text.kernel.c_str();
    if (text.plan.launch_count > 0) {
      workgroups = text.plan.launches[0].grid.count();
      threads = text.plan.launches[0].threads.count();
      shared_bytes = text.plan.launches[0].shared_bytes;
    }
    workspace_bytes = text.plan.workspace_bytes;
    parameters = text.parameters.data();
    parameter_count = text.parameters.size();
    reasons = reason_pointers.data();
    reason_count = reason_pointers.size();
  }
};

int block_size_of(const wavefit_problem& problem) {
  const int block_size = problem.block_size == 0 ? 64 : problem.block_size;
  check_block_size(block_size);
  return block_size;
}

Gemm4Problem gemm4_problem(const wavefit_problem& problem) {
  if (problem.rank != 3) refuse("shape has ", problem.rank, " sizes, but gemm4 takes M, N and K");
  const auto [m, n, k] = std::tuple(problem.sizes[0], problem.sizes[1], problem.sizes[2]);
  check_gemm4_sizes(m, n, k);
  weight_element_count({{problem.sizes + 1, 2}});
  const FloatType type = float_type(problem.dtype, "dtype");
  return {.m = m,
          .n = static_cast<int>(n),
          .k = static_cast<int>(k),
          .block_size = block_size_of(problem),
          .type = type,
          .transpose = problem.untransposed == 0,
          .batch_invariant = problem.batch_invariant != 0,
          .extra_workgroup = problem.extra_workgroup,
          .aligned_weight = true,
          .vector_activations = m == 1 || k * size_of(type) % 16 == 0};
}

Fp32Details details_of(const wavefit_problem& problem) {
  return {scale_elements(block_size_of(problem), problem.nested != 0)};
}

Explanation explain_any_gemm4(const Gemm4Problem& problem, const Fp32Details& details,
                              const Arch& arch) {
  const char* reason = why_main_loops(problem, arch);
  if (reason == nullptr) return explain_gemm4(problem, arch);
  const Gemm4Operands contiguous = {.a = {nullptr, problem.k, 1},
                                    .weight = {},
                                    .bias = {},
                                    .out = {nullptr, problem.n, 1},
                                    .m = problem.m,
                                    .n = problem.n,
                                    .k = problem.k,
                                    .type = problem.type,
                                    .transpose = problem.transpose};
  Explanation text = explain_product(
      problem_of(contiguous.as_product(), {problem.batch_invariant, false}, &kAlignedWeight), arch,
      details);
  text.reasons.insert(text.reasons.begin(), reason);
  return text;
}

Explanation explain_any_product(const wavefit_problem& problem, const Arch& arch) {
  const GemmProblem product = described_problem(problem);
  if (product.four_bit) {
    const bool vectors = product.right.aligned && product.right.contiguous == Contiguous::kDepth;
    if (const auto streamed = streamed_experts(product, block_size_of(problem), vectors, arch))
      return explain_gemm4(*streamed, arch);
  }
  return explain_product(product, arch, details_of(problem));
}

Permutation permutation_of(const wavefit_problem& problem, Shape shape) {
  int64_t strides[WAVEFIT_MAX_RANK];
  for (int axis = 0; axis < problem.rank; ++axis)
    strides[axis] = element_count({shape.sizes.subspan(axis + 1)});
  return check_transpose({shape, strides, problem.perm, element_bytes(problem.dtype, "dtype"),
                          problem.bits, 16, 16})
      .permutation;
}

Explanation explain(const wavefit_problem& problem, const Arch& arch) {
  const std::string_view op = &required(problem.op, "problem.op");
  if (op == "gemm4") return explain_any_gemm4(gemm4_problem(problem), details_of(problem), arch);
  if (op == "gemm" || op == "grouped" || op == "scaled") return explain_any_product(problem, arch);
  const Shape shape = checked_shape(problem.sizes, problem.rank, "shape");
  if (op == "transpose") return explain_transpose(permutation_of(problem, shape), arch);
  const auto type = [&] { return float_type(problem.dtype, "dtype"); };
  if (op == "quantize4" || op == "dequantize4") {
    const Codec4Problem codec = {weight_element_count(shape), block_size_of(problem), type(),
                                 problem.nested != 0};
    return op == "quantize4" ? explain_quantize4(codec, arch) : explain_dequantize4(codec, arch);
  }
  if (op == "cast_transpose") {
    const FloatMatrices x = as_matrices(shape, type(), 2, "shape");
    return explain_cast_transpose({x.count, x.rows, x.columns, x.type, 16, 16}, arch);
  }
  if (op == "quantize8") {
    const Scaling scaling =
        checked_scaling(problem.scaling == 0 ? WAVEFIT_PER_ROW : problem.scaling);
    const FloatMatrices a = as_matrices(shape, type(), least_rank(scaling), "shape");
    return explain_quantize8({a.count, a.rows, a.columns, a.type, scaling}, arch);
  }
  refuse("op is '", op,
         "', but must be gemm, grouped, scaled, gemm4, quantize4,"
         " dequantize4, transpose, cast_transpose "
         "or quantize8");
}

}  // namespace

bool is_switched_on(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && *value != '\0' && std::string_view(value) != "0";
}

bool logging_plans() {
  static const bool enabled = is_switched_on("WAVEFIT_LOG");
  return enabled;
}

void log_plan(const char* op, Shape shape, int32_t dtype, const Arch& arch,
              const Explanation& text) {
  const OwnedPlan plan(text, arch);
  std::string line = concat("wavefit: ", op, " ", shape, " ", dtype_name(dtype), " on ", arch.name,
                            ": ", plan.kernel, " workgroups=", plan.workgroups,
                            " workspace_bytes=", plan.workspace_bytes);
  for (const wavefit_parameter& parameter : text.parameters)
    line += concat(" ", parameter.name, "=", parameter.value);
  for (const std::string& reason : text.reasons) line += "; " + reason;
  std::fprintf(stderr, "%s\n", line.c_str());
}

}  // namespace wavefit

using namespace wavefit;

wavefit_status wavefit_plan_create(const wavefit_problem* problem, const char* arch,
                                   const wavefit_plan** plan) {
  return guarded([&] {
    const wavefit_plan*& result = required(plan, "plan");
    const Arch& target = arch == nullptr ? default_arch() : find_arch(arch, "arch");
    result = new OwnedPlan(explain(read_sized(problem, "problem"), target), target);
  });
}

void wavefit_plan_destroy(const wavefit_plan* plan) { delete static_cast<const OwnedPlan*>(plan); }
