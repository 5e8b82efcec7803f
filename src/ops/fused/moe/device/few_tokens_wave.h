// The expert kernel for few tokens, with AMD's small-M loop.
#pragma once

#include "ops/fused/moe/device/few_tokens.h"
#include "ops/matmul/packed/device/wave_loop.h"

namespace wavefit::moe {

template <FewTokensVariant V>
struct WaveInstances {
  template <Target F>
  using On = FewTokens<Storage<V.type>, streamed::WaveLoop<F, V.packed()>>;
};

template <FewTokensVariant V>
using FewTokensWave = isa::ForTarget<WaveInstances<V>::template On>;

}  // namespace wavefit::moe
