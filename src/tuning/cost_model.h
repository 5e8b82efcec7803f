// What the cost models share.
#pragma once

#include <cmath>
#include <span>

namespace wavefit {

// A model's constants, which only scripts/fit-costs ever changes. That script finds them, in the
// same order, in the file's `struct Constants`.
struct CostModel {
  const char* file;
  std::span<double> constants;

  template <class Constants>
  static CostModel of(const char* file, Constants& doubles) {
    return {file, {reinterpret_cast<double*>(&doubles), sizeof(Constants) / sizeof(double)}};
  }
};

// Two limits overlap, but not wholly.
inline double overlapped(double a, double b) {
  return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b));
}

}  // namespace wavefit
