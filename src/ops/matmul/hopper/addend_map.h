// Where a tile's bias and per-row scales lie in shared memory.
#pragma once

namespace wavefit {

struct AddendMap {
  static constexpr int kLength = 256;  // floats in each
  static constexpr int kBias = 0;
  static constexpr int kColumnScales = 4 * kLength;
  static constexpr int kRowScales = 2 * kColumnScales;
  static constexpr int kBytes = 3 * kColumnScales;
};

}  // namespace wavefit
