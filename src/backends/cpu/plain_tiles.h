#pragma once

#include "backends/cpu/inner_loops.h"

namespace wavefit::cpu {

// For a processor with no SIMD loops. A vector is one float, so split order is the columns' own.
TileLoops plain_tile_loops();

}  // namespace wavefit::cpu
