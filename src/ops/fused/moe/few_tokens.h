// The forward pass for few tokens: two launches, or three, and no sort.
#pragma once

#include "ops/fused/moe/steps.h"

namespace wavefit::moe {

// Gives false, and takes no step, if the layer is not for these kernels. It never needs more
// workspace than the other pass.
bool forward_few_tokens(Steps& steps, const Layer& layer, void* out);

}  // namespace wavefit::moe
