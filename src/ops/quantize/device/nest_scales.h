// Compresses a weight's exact scales to one byte each, around their mean.
#pragma once

#include "ops/common/device/warp.h"
#include "ops/common/tiles.h"
#include "ops/quantize/params.h"

namespace wavefit {

struct NestScales {
  using Params = NestScalesParams;
  static constexpr int kMaxThreads = NestScalesTile::kThreads;
  static constexpr int kMinResident = 1;
  static constexpr int kLaneScales = kNestedBlocks / kWarpSize;
  using Scales = Vector<float, kLaneScales>;
  static_assert(kMaxThreads == kNestedCodeSize, "each thread copies one entry of the code");

  WF_DEVICE static void run(const Params& p) {
    const int thread = isa::thread_x();
    const int code = isa::shared_base();
    const float entry = p.code.values[thread];
    isa::store_shared(code + 4 * thread, entry);
    isa::pdl_wait();
    isa::pdl_launch_dependents();

    const int64_t blocks = p.weight.blocks();
    int64_t group = isa::workgroup_x() * NestScalesTile::kWarps + thread / kWarpSize;
    Scales next = load_group(p, group);

    // Every workgroup works the mean out for itself, in the same order.
    double sum = 0.0;
    double finite = 0.0;
    WF_UNROLL_BY(4)
    for (int i = thread; i < p.exact.sum_count; i += kMaxThreads) {
      const auto partial = isa::load<ScaleSum>(p.exact.sums + i);
      sum += partial.sum;
      finite += partial.count;
    }
    const int scratch = code + 4 * kNestedCodeSize;
    sum = workgroup_sum<NestScalesTile::kWarps>(sum, scratch);
    finite = workgroup_sum<NestScalesTile::kWarps>(finite, scratch + 8 * NestScalesTile::kWarps);
    const auto mean = static_cast<float>(sum / max(finite, 1.0));
    const bool has_nan = finite < static_cast<double>(blocks);
    if (isa::workgroup_x() == 0) {
      const bool is_nan = has_nan && thread == kNanNestedCode;
      isa::store(p.weight.nested_code + thread, is_nan ? float{kNan} : entry);
      if (thread == 0) isa::store(p.weight.nested_offset, mean);
    }

    WF_NO_UNROLL
    while (group * kNestedBlocks < blocks) {
      const Scales exact = next;
      const int64_t following = group + isa::grid_x() * NestScalesTile::kWarps;
      next = load_group(p, following);
      compress_group(p, group, exact, mean, has_nan, code);
      group = following;
    }
  }

  // A lane has every 32nd scale of its group. This many blocks are left from its first.
  WF_DEVICE static int blocks_left(const Params& p, int64_t group) {
    return static_cast<int>(clamp(p.weight.blocks() - first_block(group), 0, kNestedBlocks));
  }

  WF_DEVICE static int64_t first_block(int64_t group) {
    return group * kNestedBlocks + isa::thread_x() % kWarpSize;
  }

  WF_DEVICE static Scales load_group(const Params& p, int64_t group) {
    Scales scales;
    WF_UNROLL
    for (int i = 0; i < kLaneScales; ++i) {
      scales[i] = isa::load_if<float>(i * kWarpSize < blocks_left(p, group),
                                      p.exact.absmax + first_block(group) + i * kWarpSize);
    }
    return scales;
  }

  WF_DEVICE static void compress_group(const Params& p, int64_t group, const Scales& exact,
                                       float mean, bool has_nan, int code) {
    const int left = blocks_left(p, group);
    Scales centred;
    uint32_t largest = 0;
    WF_UNROLL
    for (int i = 0; i < kLaneScales; ++i) {
      centred[i] = i * kWarpSize < left && is_finite(exact[i]) ? exact[i] - mean : 0.0F;
      largest = max(largest, magnitude_bits(centred[i]));
    }
    const auto absmax = bit_cast<float>(warp_max(largest));
    if (isa::thread_x() % kWarpSize == 0) isa::store(p.weight.nested_absmax + group, absmax);
    const float multiplier = prepare_block(centred, kLaneScales, absmax);
    const auto entry_at = [code](int j) { return isa::load_shared<float>(code + 4 * j); };
    uint8_t indices[kLaneScales];  // all before any store, so that the searches overlap
    WF_UNROLL
    for (int i = 0; i < kLaneScales; ++i)
      indices[i] = nearest_nested_code(isa::rounded_product(centred[i], multiplier), entry_at);
    if (has_nan) {
      WF_UNROLL
      for (int i = 0; i < kLaneScales; ++i)
        indices[i] = nested_code_beside_nan(exact[i], indices[i]);
    }
    auto* target = static_cast<uint8_t*>(p.weight.absmax) + first_block(group);
    WF_UNROLL
    for (int i = 0; i < kLaneScales; ++i)
      isa::store_if(i * kWarpSize < left, target + i * kWarpSize, indices[i]);
  }
};

}  // namespace wavefit
