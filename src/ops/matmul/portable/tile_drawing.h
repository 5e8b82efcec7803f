// Draws an operand's tile as text, from the maps that the kernels use.
#pragma once

#include <string>

#include "ops/matmul/portable/operand_tile.h"

namespace wavefit {

// Where its rows lie in shared memory, then the banks that a wave's first read takes.
std::string draw_tile(const char* operand, const OperandTile& tile);

}  // namespace wavefit
