// Compresses a weight's exact scales to one byte each, around their mean.
#pragma once

#include "kernels/quantize/params.h"
#include "kernels/warp.h"
#include "layout/simt_tiles.h"

namespace wavefit {

struct NestScales {
  using Params = NestScalesParams;
  static constexpr int kMaxThreads = NestScalesTile::kThreads;
  static constexpr int kMinResident = 1;
  static constexpr int kLaneScales = kNestedBlocks / kWarpSize;
  static_assert(kMaxThreads == kNestedCodeSize, "each thread copies one entry of the code");

  WF_DEVICE static void run(const Params& p) {
    const int thread = isa::thread_x();
    const int code = isa::shared_base();
    const float entry = p.code.values[thread];
    isa::store_shared(code + 4 * thread, entry);
    isa::wait_for_earlier_kernels();
    isa::let_next_kernel_start();

    // Every workgroup works the mean out for itself, in the same order.
    const int64_t blocks = p.weight.blocks();
    double sum = 0.0;
    for (int i = thread; i < p.exact.sum_count; i += kMaxThreads)
      sum += isa::load<double>(p.exact.sums + i);
    sum = workgroup_sum<NestScalesTile::kWarps>(sum, code + 4 * kNestedCodeSize);
    const auto mean = static_cast<float>(sum / static_cast<double>(greater(blocks, 1)));
    if (isa::workgroup_x() == 0) {
      isa::store(p.weight.nested_code + thread, entry);
      if (thread == 0) isa::store(p.weight.nested_offset, mean);
    }

    for (int64_t group = isa::workgroup_x() * NestScalesTile::kWarps + thread / kWarpSize;
         group * kNestedBlocks < blocks; group += isa::grid_x() * NestScalesTile::kWarps) {
      compress_group(p, group, mean, code);
    }
  }

  WF_DEVICE static void compress_group(const Params& p, int64_t group, float mean, int code) {
    const int lane = isa::thread_x() % kWarpSize;
    const int64_t first = group * kNestedBlocks + lane;
    const auto remaining = static_cast<int>(lesser(p.weight.blocks() - first, kNestedBlocks));
    float centred[kLaneScales] = {};
    uint32_t largest = 0;
    WF_UNROLL
    for (int i = 0; i < kLaneScales; ++i) {
      if (i * kWarpSize < remaining)
        centred[i] = isa::load<float>(p.exact.absmax + first + i * kWarpSize) - mean;
      largest = greater(largest, magnitude_bits(centred[i]));
    }
    const auto absmax = bit_cast<float>(warp_max(largest));
    if (lane == 0) isa::store(p.weight.nested_absmax + group, absmax);
    const float multiplier = block_multiplier(absmax);
    WF_UNROLL
    for (int i = 0; i < kLaneScales; ++i) {
      const int index =
          nearest_nested_code(isa::rounded_product(centred[i], multiplier),
                              [code](int j) { return isa::load_shared<float>(code + 4 * j); });
      if (i * kWarpSize < remaining) {
        isa::store(static_cast<uint8_t*>(p.weight.absmax) + first + i * kWarpSize,
                   static_cast<uint8_t>(index));
      }
    }
  }
};

}  // namespace wavefit
