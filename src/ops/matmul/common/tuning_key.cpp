#include "ops/matmul/common/problem.h"

namespace wavefit {
namespace {

void describe_operands(Detail& detail, const GemmProblem& given) {
  const OperandForm& a = given.mma_a;
  const OperandForm& b = given.mma_b;
  const bool a_mn_major = a.mn_major();
  const bool b_mn_major = b.mn_major();
  detail.add_if(a_mn_major || (b_mn_major && !given.is_4_bit()), a_mn_major ? "t" : "n",
                b_mn_major && !given.is_4_bit() ? "n" : "t");
  detail.add_if(b_mn_major && given.is_4_bit(), "untransposed");
  detail.add_if(!a.aligned || !b.aligned, "unaligned=", a.aligned ? "" : "a", b.aligned ? "" : "b");
  detail.add_if(a.major == Major::kNeither || b.major == Major::kNeither, "strided");
  detail.add_if(!given.out_is_row_major && given.n > 1, "out=t");
  detail.add_if(a.type != b.type, "b=", name_of(b.type));
  detail.add_if(given.is_8_bit() && !b.preshuffled, "plain");
  detail.add_if(!given.is_8_bit() && b.preshuffled && given.is_grouped(), "preshuffled");
}

}  // namespace

const char* tuning_op(const GemmProblem& problem) {
  if (problem.is_grouped() || (problem.is_4_bit() && problem.batches > 1)) return "grouped";
  if (problem.is_4_bit()) return "gemm4";
  return problem.is_8_bit() || problem.is_preshuffled() ? "scaled" : "gemm";
}

TuningKey tuning_key(const GemmProblem& problem, const Arch& arch) {
  // A 4-bit weight is the caller's B, though it comes as mma_a.
  const GemmProblem given = problem.is_4_bit() ? problem.transposed() : problem;
  TuningKey key = {arch.name, arch.compute_units, tuning_op(problem), name_of(given.mma_a.type), {},
                   {}};
  if (given.list || given.options.batch_invariant || given.options.always_check) return key;
  key.shape = {given.m, given.n, given.k};
  constexpr const char* kAxes[] = {"none", "m", "n", "k"};
  const bool grouped = key.op == "grouped";
  Detail detail;
  describe_operands(detail, given);
  detail.add_if(grouped || given.batches > 1, grouped ? "groups=" : "batches=", given.batches);
  detail.add_if(grouped && given.ragged != Ragged::kM,
                "ragged=", kAxes[static_cast<int>(given.ragged)]);
  detail.add_if(grouped && given.is_4_bit(), "4bit");
  if (given.packed) detail.add_if(true, name_of(given.packed->code));
  detail.add_if(given.scale_kind == ScaleKind::kBlocks, "blockwise");
  detail.add_if(given.options.fast_accum, "fast_accum");
  key.detail = detail.text();
  return key;
}

}  // namespace wavefit
