// A short kernel leaves memory idle, so spare workgroups of its launch ask L2 for the weights that
// the next kernel reads.
#pragma once

namespace wavefit {

inline constexpr int kCacheLineBytes = 128;

struct Prefetch {
  const char* data;
  int lines;
  int workgroups;  // the last ones of the grid
};

}  // namespace wavefit
