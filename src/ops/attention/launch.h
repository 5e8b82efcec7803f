#pragma once

#include "backends/gpu.h"
#include "ops/attention/params.h"

namespace wavefit {

struct AttentionPlan : Plan {
  int padded_size = 0;
  int head_tiles = 0;
  int splits = 0;
};

// `aligned` is AttentionVariant's.
AttentionPlan plan_attention(const AttentionSizes& sizes, bool aligned, const Arch& arch);

// A null `gpu` is the CPU, where every position must lie in the cache.
void run_attention(Gpu* gpu, const AttentionPlan& plan, const AttentionOperands& operands,
                   void* workspace, wavefit_buffer next_weights, const Submission& submission);

namespace cpu {

void run_attention(const AttentionOperands& operands);

}  // namespace cpu

}  // namespace wavefit
