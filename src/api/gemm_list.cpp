// A list of GEMMs, each with its own pointers and sizes.
#include "ops/matmul/list.h"

#include <vector>

#include "api/boundary.h"
#include "api/explain.h"
#include "api/matmul_checks.h"
#include "api/workspace_query.h"
#include "backends/devices.h"

namespace wavefit {
namespace {

struct ListArguments {
  size_t count;
  const wavefit_tensor* a;
  const wavefit_tensor* b;
  const wavefit_tensor* bias;
  const wavefit_tensor* out;
};

// One call, checked and planned.
class ListCall {
 public:
  ListCall(const ListArguments& list, const wavefit_gemm_options* options)
      : options_(read_options(options)) {
    if (list.count == 0) return;
    if (list.count > kMaxGroups)
      refuse("the list has ", list.count, " entries, but the limit is ", kMaxGroups);
    dtype_ = required(list.a, "a").dtype;
    required(list.b, "b");
    required(list.out, "out");
    std::vector<Matmul> entries;
    int64_t outputs = 0;
    for (size_t i = 0; i < list.count; ++i) {
      try {
        entries.push_back(take_entry(list, i));
      } catch (const StatusError& error) {
        fail(error.status(), "entry ", i, ": ", error.what());
      }
      outputs += padded_outputs({entries[i].m, entries[i].n, 0});
    }
    if (outputs > kMaxOutputs)
      refuse("the results have ", outputs,
             " elements, with each M and N rounded up to 8, but the limit is 2^35");
    gpu_ = find_gpu(list.a->device);
    plan_ = plan_gemm_list(entries, gemm_options(options_), arch_of(gpu_));
  }

  [[nodiscard]] size_t workspace_bytes() const { return plan_.workspace_bytes(); }

  void run() {
    const CheckedWorkspace workspace = check_workspace(options_.workspace, plan_.workspace_bytes());
    require_outputs_apart();
    require_apart(workspace.footprint, read_);
    require_apart(workspace.footprint, written_);
    written_.push_back(workspace.footprint);
    for (const ListLaunch& launch : plan_.launches) {
      if (logging_plans()) {
        const GemmProblem& problem = launch.problem;
        const int64_t sizes[] = {problem.batches, problem.m, problem.n, problem.k};
        log_plan("gemm_list", {sizes}, dtype_, arch_of(gpu_),
                 explain_main_loop(problem, launch.plan, arch_of(gpu_)));
      }
      run_list_launch(gpu_, launch, workspace.data, {options_.stream, read_, written_});
    }
  }

 private:
  static constexpr size_t kInputs = 3;  // of each entry

  Matmul take_entry(const ListArguments& list, size_t index) {
    const auto checked = [&](const wavefit_tensor* tensors, const char* name) {
      return check_tensor(tensors + index, name, list.a->device, "the first a");
    };
    const CheckedTensor a = checked(list.a, "a");
    const CheckedTensor b = checked(list.b, "b");
    const FloatType type = operand_type(a.view.dtype, "a");
    require_dtype(a, dtype_, " like the first a");
    require_dtype(b, dtype_, " like a");
    for (const CheckedTensor* operand : {&a, &b}) {
      if (operand->view.rank != 2)
        refuse(operand->footprint.name, " has shape ", operand->shape, ", but must have two axes");
    }
    require_k(a.shape, b.shape, "b");
    const int64_t shape[] = {a.view.sizes[0], b.view.sizes[1]};
    const MatmulSizes sizes = {shape[0], shape[1], a.view.sizes[1]};
    check_matmul_sizes(sizes);
    const CheckedTensor out = checked(list.out, "out");
    require_shape(out, {shape});
    require_distinct_elements(out);

    Matmul matmul = sized_matmul(sizes, type);
    matmul.mma_a = as_stack(a);
    matmul.mma_b = as_stack(b).transposed();
    matmul.out = as_stack(out);
    matmul.out_type = out.float_type();
    matmul.epilogue = epilogue_of(options_);
    read_.insert(read_.end(), {a.footprint, b.footprint, {"bias"}});
    written_.push_back(out.footprint);
    if (list.bias != nullptr && list.bias[index].dtype != 0) {
      const CheckedTensor bias = checked(list.bias, "bias");
      require_broadcast(bias, {shape});
      matmul.bias = as_stack(bias);
      matmul.bias_type = bias.float_type();
      read_.back() = bias.footprint;
    }
    return matmul;
  }

  // Sorts the outputs, since trying every pair would take longer than the GEMMs.
  void require_outputs_apart() const {
    std::vector<const Footprint*> sorted;
    for (const Footprint& out : written_) {
      if (out.begin < out.end) sorted.push_back(&out);
    }
    std::ranges::sort(sorted, {}, &Footprint::begin);
    const auto require = [&](const Footprint* out, const Footprint& other, size_t entry) {
      if (max(out->begin, other.begin) >= min(out->end, other.end)) return;
      refuse("out of entry ", out - written_.data(), " overlaps ", other.name, " of entry ", entry,
             " in memory, but must lie apart from it");
    };
    for (size_t i = 1; i < sorted.size(); ++i)
      require(sorted[i], *sorted[i - 1], sorted[i - 1] - written_.data());
    for (size_t i = 0; i < read_.size(); ++i) {
      const auto next = std::ranges::upper_bound(sorted, read_[i].begin, {}, &Footprint::end);
      if (next != sorted.end()) require(*next, read_[i], i / kInputs);
    }
  }

  wavefit_gemm_options options_;
  int32_t dtype_ = 0;
  std::vector<Footprint> read_;
  std::vector<Footprint> written_;
  Gpu* gpu_ = nullptr;
  ListPlan plan_;
};

}  // namespace
}  // namespace wavefit

using namespace wavefit;

wavefit_status wavefit_gemm_list_workspace(size_t count, const wavefit_tensor* a,
                                           const wavefit_tensor* b, const wavefit_tensor* bias,
                                           const wavefit_tensor* out,
                                           const wavefit_gemm_options* options, size_t* bytes) {
  return query_workspace(bytes, [&](Placeholders& shaped) {
    return ListCall(
        {count, shaped(a, count), shaped(b, count), shaped(bias, count), shaped(out, count)},
        options);
  });
}

wavefit_status wavefit_gemm_list(size_t count, const wavefit_tensor* a, const wavefit_tensor* b,
                                 const wavefit_tensor* bias, const wavefit_tensor* out,
                                 const wavefit_gemm_options* options) {
  return guarded([&] { ListCall({count, a, b, bias, out}, options).run(); });
}
