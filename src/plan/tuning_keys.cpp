#include "plan/tuning_keys.h"

#include <algorithm>
#include <numeric>

#include "core/refusal.h"

namespace wavefit {
namespace {

// The words that set a problem apart from the usual one of its operation.
class Detail {
 public:
  template <class... Parts>
  void add_if(bool holds, const Parts&... parts) {
    if (holds) words_.push_back(concat(parts...));
  }

  [[nodiscard]] std::string text() const { return sorted_words(words_); }

 private:
  std::vector<std::string> words_;
};

void describe_operands(Detail& detail, const GemmProblem& given) {
  const OperandForm& a = given.left;
  const OperandForm& b = given.right;
  const bool a_by_lines = a.by_lines();
  const bool b_by_lines = b.by_lines();
  detail.add_if(a_by_lines || (b_by_lines && !given.four_bit), a_by_lines ? "t" : "n",
                b_by_lines && !given.four_bit ? "n" : "t");
  detail.add_if(b_by_lines && given.four_bit, "untransposed");
  detail.add_if(!a.aligned || !b.aligned, "unaligned=", a.aligned ? "" : "a", b.aligned ? "" : "b");
  detail.add_if(a.contiguous == Contiguous::kNeither || b.contiguous == Contiguous::kNeither,
                "strided");
  detail.add_if(!given.out_is_row_major && given.columns > 1, "out=t");
  detail.add_if(a.type != b.type, "b=", name_of(b.type));
  detail.add_if(given.is_8_bit() && !b.preshuffled, "plain");
  detail.add_if(!given.is_8_bit() && b.preshuffled && given.is_grouped(), "preshuffled");
}

}  // namespace

const char* tuning_op(const GemmProblem& problem) {
  if (problem.is_grouped() || (problem.four_bit && problem.batches > 1)) return "grouped";
  if (problem.four_bit) return "gemm4";
  return problem.is_8_bit() || problem.is_preshuffled() ? "scaled" : "gemm";
}

TuningKey tuning_key(const GemmProblem& problem, const Arch& arch) {
  // A 4-bit weight is the caller's right operand, though it comes as the left.
  const GemmProblem given = problem.four_bit ? problem.transposed() : problem;
  TuningKey key = {arch.name, arch.compute_units, tuning_op(problem), name_of(given.left.type), {},
                   {}};
  if (given.list || given.wishes.batch_invariant || given.wishes.always_check) return key;
  key.shape = {given.rows, given.columns, given.depth};
  constexpr const char* kAxes[] = {"none", "m", "n", "k"};
  const bool grouped = key.op == "grouped";
  Detail detail;
  describe_operands(detail, given);
  detail.add_if(grouped || given.batches > 1, grouped ? "groups=" : "batches=", given.batches);
  detail.add_if(grouped && given.ragged != Ragged::kRows,
                "ragged=", kAxes[static_cast<int>(given.ragged)]);
  detail.add_if(grouped && given.four_bit, "4bit");
  detail.add_if(given.scale_kind == ScaleKind::kBlocks, "blockwise");
  detail.add_if(given.wishes.fast_accum, "fast_accum");
  key.detail = detail.text();
  return key;
}

TuningKey tuning_key(const Gemm4Problem& problem, const Arch& arch) {
  TuningKey key = {
      arch.name, arch.compute_units, tuning_op(problem), name_of(element_type(problem.type)), {},
      {}};
  if (problem.batch_invariant) return key;
  key.shape = {problem.m, problem.n, problem.k};
  Detail detail;
  detail.add_if(problem.experts > 0, "4bit");
  detail.add_if(problem.experts > 0, "groups=", problem.experts);
  detail.add_if(problem.experts > 0, "streamed");
  detail.add_if(problem.block_size < 64, "block=", problem.block_size);  // the rest plan alike
  detail.add_if(!problem.vector_activations && problem.k % 8 == 0, "unaligned=a");
  key.detail = detail.text();
  return key;
}

// The shape is the input's, once its axes are joined and folded.
TuningKey tuning_key(const Permutation& problem, const Arch& arch) {
  TuningKey key = {
      arch.name, arch.compute_units, tuning_op(problem), concat("bits", problem.bits), {}, {}};
  std::vector<int> order(problem.rank);  // of the input's axes, innermost first
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int axis) { return problem.axes[axis].in_stride; });
  bool contiguous = true;
  int64_t elements = 1;
  for (const int axis : order) {
    contiguous &= problem.axes[axis].in_stride == elements;
    elements *= problem.axes[axis].size;
    key.shape.insert(key.shape.begin(), problem.axes[axis].size);
  }
  std::string perm;
  for (int axis = problem.rank - 1; axis >= 0; --axis)
    perm += concat(perm.empty() ? "" : ".", order.end() - std::ranges::find(order, axis) - 1);
  Detail detail;
  detail.add_if(true, "perm=", perm);
  detail.add_if(!contiguous, "strided");
  detail.add_if(problem.alignment < 16 || problem.out_alignment < 16, "unaligned=start");
  key.detail = detail.text();
  return key;
}

}  // namespace wavefit
