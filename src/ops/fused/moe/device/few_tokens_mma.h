// The expert kernel for few tokens, with a loop on mma.sync for each layout.
#pragma once

#include "ops/fused/moe/device/codebook_loop.h"
#include "ops/fused/moe/device/few_tokens.h"
#include "ops/fused/moe/device/vector_loop.h"
#include "ops/matmul/packed/device/mma_loop.h"

namespace wavefit::moe {

template <FewTokensVariant V, class T = Storage<V.type>>
using FewTokensMma =
    FewTokens<T,
              std::conditional_t<V.layout == Layout::kPacked, PackedMmaLoop<T, V.code, V.tokens>,
                                 std::conditional_t<V.layout == Layout::kCodebook, CodebookLoop<T>,
                                                    VectorLoop<T, V.layout>>>,
              V.max_warps() * kWarpSize>;

}  // namespace wavefit::moe
