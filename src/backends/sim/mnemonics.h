// Names simulated operations as each target's disassembler does.
#pragma once

#include <string>

#include "backends/sim/lane.h"

namespace wavefit::sim {

// `detail` is an access's bytes, a wait's count, or a matrix instruction's matrix_detail().
std::string mnemonic(const Target& target, Op op, int detail);

// Negative if the target lacks the instruction.
int matrix_detail(const Target& target, MatrixInstruction instruction);

}  // namespace wavefit::sim
