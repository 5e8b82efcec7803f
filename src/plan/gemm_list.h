// Plans a list of products: those whose operands have the same forms share one launch.
#pragma once

#include <span>
#include <vector>

#include "core/arithmetic.h"
#include "plan/gemm.h"

namespace wavefit {

// One run of a main loop. Unless its problem is a list, it has one entry, and is a plain product.
struct ListLaunch {
  std::vector<Product> entries;
  GemmProblem problem;
  GemmPlan plan;

  // The table of entries starts the workspace, and the plan's own memory follows.
  [[nodiscard]] int64_t table_bytes() const {
    return problem.list ? round_up<int64_t>(std::ssize(entries) * sizeof(Product), 128) : 0;
  }
};

// Its launches take turns with the workspace.
struct ListPlan : Plan {
  std::vector<ListLaunch> parts;
};

using GemmPlanner = GemmPlan (*)(const GemmProblem&, const Arch&);

// Entries have one batch each, and one type of operand. `planner` is plan_gemm, or remembers it.
ListPlan plan_gemm_list(std::span<const Product> entries, GemmWishes wishes, const Arch& arch,
                        GemmPlanner planner);

}  // namespace wavefit
