// Plans a list of GEMMs: those whose operands have the same forms share one launch.
#pragma once

#include <span>
#include <vector>

#include "core/arithmetic.h"
#include "ops/matmul/main_loops.h"

namespace wavefit {

// One launch of a main loop. Unless its problem is a list, it has one entry, and is a plain GEMM.
struct ListLaunch {
  std::vector<Matmul> entries;
  GemmProblem problem;
  LoopPlan plan;

  // The table of entries starts the workspace, and the plan's own memory follows.
  [[nodiscard]] int64_t table_bytes() const {
    return problem.list ? round_up<int64_t>(std::ssize(entries) * sizeof(Matmul), 128) : 0;
  }
};

// Its launches take turns with the workspace.
struct ListPlan : Plan {
  std::vector<ListLaunch> launches;
};

// Entries have one batch each, and one type of operand.
ListPlan plan_gemm_list(std::span<const Matmul> entries, GemmOptions options, const Arch& arch);

// A null `gpu` is the CPU.
void run_list_launch(Gpu* gpu, const ListLaunch& launch, void* workspace,
                     const Submission& submission);

}  // namespace wavefit
