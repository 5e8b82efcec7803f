// The tasks that the CPU does a block at a time, since item by item they would not vectorise.
#pragma once

#include "ops/pack/tasks.h"

namespace wavefit::cpu {

void pack_codes(const PackCodes& task);
void dequantize_packed(const DequantizePacked& task);

}  // namespace wavefit::cpu
