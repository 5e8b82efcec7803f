// Applies the tuning tables to a planner's search, and lets a tuner watch and steer one.
#pragma once

#include "tuning/chooser.h"
#include "tuning/explanation.h"

namespace wavefit {

// While a thread has one selected, rows for shapes are ignored.
struct Trial {
  uint64_t serial;      // never 0
  Selection selection;  // if it is empty, the planner chooses

  // Of the latest search.
  TuningKey key;
  std::vector<OfferedPlan> offers;
  size_t taken = 0;

  int problems = 0;  // how often the key has changed
};

// Gives the one that was selected before.
Trial* select_trial(Trial* trial);

// What a cached plan depends on beside its problem: 0, or the serial of this thread's trial.
uint64_t trial_serial();

// Whether there is a trial, or any row for `op` on `arch`. Most searches can skip the rest.
bool may_be_tuned(std::string_view op, const Arch& arch);

// Whether there is a trial, or a row that might decide for `key`.
bool may_be_tuned(const TuningKey& key);

struct Decision {
  size_t index;
  const TuningRow* row;  // null if none decided
};

// The cheapest of those that `selection` allows.
std::optional<size_t> select(const std::vector<OfferedPlan>& offers, const Selection& selection);
size_t cheapest(const std::vector<OfferedPlan>& offers);
Decision decide(const TuningKey& key, const std::vector<OfferedPlan>& offers);

// `search` takes a Chooser, gives a plan, and offers the same candidates whenever it is run.
//
// A Problem has tuning_op() and tuning_key(), the one place where it becomes a key. A key has no
// shape if rows for shapes do not apply. They were timed for plain calls, so a list,
// batch_invariant and always_check take none.
template <class Problem, class Search>
auto tuned(const Problem& problem, const Arch& arch, const Search& search) {
  std::vector<OfferedPlan> offers;
  const bool records =
      may_be_tuned(tuning_op(problem), arch) && may_be_tuned(tuning_key(problem, arch));
  Chooser first = records ? Chooser::recording(offers) : Chooser();
  auto plan = search(first);
  if (offers.empty()) return plan;
  const Decision decision = decide(tuning_key(problem, arch), offers);
  if (decision.index != cheapest(offers)) {
    Chooser second = Chooser::taking(decision.index);
    plan = search(second);
  }
  plan.tuned_by = decision.row;
  return plan;
}

}  // namespace wavefit
