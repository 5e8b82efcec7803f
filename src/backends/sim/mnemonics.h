// Names simulated operations as each family's disassembler does.
#pragma once

#include <string>

#include "backends/sim/lane.h"

namespace wavefit::sim {

// `detail` is an access's bytes, a wait's count, or a matrix instruction's matrix_detail().
std::string mnemonic(Family family, Op op, int detail);

// Negative if the family lacks the instruction.
int matrix_detail(Family family, MatrixInstruction instruction);

}  // namespace wavefit::sim
