#include "api/explain.h"

#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "api/boundary.h"
#include "api/eight_bit.h"
#include "api/matmul_checks.h"
#include "api/transpose.h"
#include "api/weight4.h"
#include "backends/devices.h"
#include "ops/matmul/route.h"
#include "ops/quantize/plan4.h"
#include "ops/quantize/plan8.h"
#include "ops/transpose/plan.h"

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
    if (text.main.kernel != nullptr) {
      workgroups = text.main.grid.count();
      threads = text.main.threads.count();
      shared_bytes = text.main.shared_bytes;
    }
    workspace_bytes = text.workspace_bytes;
    parameters = text.parameters.data();
    parameter_count = text.parameters.size();
    reasons = reason_pointers.data();
    reason_count = reason_pointers.size();
  }
};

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
  if (op == "gemm" || op == "gemm4" || op == "grouped" || op == "scaled")
    return explain_matmul(described_problem(problem), arch);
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
