// A planner's search offers each candidate to a Chooser, which takes the one of least estimated
// time unless a tuning table, or a tuner's trial, selects another.
#pragma once

#include <concepts>
#include <functional>
#include <initializer_list>
#include <limits>
#include <optional>
#include <vector>

#include "backends/plan.h"
#include "tuning/table.h"

namespace wavefit {

struct OfferedPlan {
  const char* kernel;
  std::vector<wavefit_parameter> settings;
  double microseconds;
  std::function<double()> estimate;  // if a fitted model gave it, with the constants of the moment
};

class Chooser {
 public:
  // Whether this candidate replaces the one that the search holds. Of equal estimates the first
  // wins.
  //
  // The kernel and the settings must tell it from every other. A setting has the name that the
  // plan's parameters give it, and rows for a tile need tile_m, tile_n and tile_k. Any candidate
  // may be selected, so each must respect the caller's options and the limits on the workspace.
  bool prefers(const char* kernel, std::initializer_list<wavefit_parameter> settings,
               double microseconds) {
    const size_t index = count_++;
    if (wanted_) return index == *wanted_;
    if (offers_ != nullptr) offers_->push_back({kernel, settings, microseconds, {}});
    if (microseconds >= least_) return false;
    least_ = microseconds;
    return true;
  }

  // The same for a fitted model. `estimate` holds copies of all that it reads.
  template <std::invocable Estimate>
  bool prefers(const char* kernel, std::initializer_list<wavefit_parameter> settings,
               const Estimate& estimate) {
    const bool preferred = prefers(kernel, settings, estimate());
    if (offers_ != nullptr) offers_->back().estimate = estimate;
    return preferred;
  }

  // The estimate of the best candidate so far.
  [[nodiscard]] double least() const { return least_; }

  // Whether the search may skip a candidate whose estimate is at least this.
  [[nodiscard]] bool rules_out(double microseconds) const {
    return microseconds >= least_ && offers_ == nullptr;
  }

  static Chooser recording(std::vector<OfferedPlan>& offers) {
    Chooser chooser;
    chooser.offers_ = &offers;
    return chooser;
  }

  static Chooser taking(size_t index) {
    Chooser chooser;
    chooser.wanted_ = index;
    return chooser;
  }

 private:
  std::vector<OfferedPlan>* offers_ = nullptr;
  std::optional<size_t> wanted_;
  size_t count_ = 0;
  double least_ = std::numeric_limits<double>::infinity();
};

}  // namespace wavefit
