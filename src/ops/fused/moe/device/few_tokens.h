// One product of an expert layer with few tokens. A workgroup finds its expert's slots in the
// indices, and reads their rows in place. Its warps run a small-M `Loop`, as in PackedGemm.
#pragma once

#include "ops/common/device/device_math.h"
#include "ops/fused/moe/device/slot_list.h"
#include "ops/fused/moe/few_tokens_params.h"
#include "ops/matmul/packed/device/kernel.h"

namespace wavefit::moe {

template <class T, class Loop, int MaxThreads = Loop::kMaxThreads>
class FewTokens {
 public:
  using Params = FewTokensParams;
  static constexpr int kMaxThreads = MaxThreads;
  static constexpr int kMinResident = 1;

  WF_DEVICE static void run(const Params& params) {
    const Params& p = isa::reread(params);
    if (!p.waits_late) {
      isa::pdl_wait();
      isa::pdl_launch_dependents();
    }
    const bool sums = p.product == Product::kDownAndSum;
    const Share share = sums ? share_of_token(p) : share_of_expert(p);
    const int row_warp = uniform(isa::thread_z());
    const int accumulators = isa::shared_base() + row_warp * p.slices * p.warp_bytes;
    WF_NO_UNROLL
    for (int first = 0; first < share.slots; first += Loop::kTokens) {
      if (first > 0) isa::barrier();  // the accumulators have been read
      const PackedWork work = work_of(isa::reread(p), share, first);
      if (Loop::kHasBarriers || share.outputs > 0)
        Loop::run(isa::reread(p), work, accumulators + work.first_block * p.warp_bytes);
      isa::pdl_launch_dependents();
      isa::barrier();
      sums ? add_slots(isa::reread(p), share, accumulators)
           : finish(isa::reread(p), share, work, accumulators);
    }
    // Or the kernel could end before the previous one, if no slot has an expert.
    if (isa::workgroup_x() == 0 && isa::workgroup_y() == 0) isa::pdl_wait();
  }

 private:
  // What one warp multiplies.
  struct Share {
    int expert;
    int first_output;
    int outputs;  // none, if it is idle
    int slots;
    int list;  // its entries have a row of mma_b in their low half, and their slot in the high one
  };

  WF_DEVICE static int uniform(int value) { return isa::wave_uniform(value); }

  WF_DEVICE static int entry(const Params& p, int slot) {
    return slot << 16 | (p.product == Product::kUp ? slot / p.routing.top : slot);
  }

  WF_DEVICE static Share share_of_token(const Params& p) {
    const int list = isa::shared_base() + p.list + 4 * uniform(isa::thread_z());
    const int slot = isa::workgroup_x() * p.routing.top + isa::thread_z();
    const int expert = uniform(p.routing.expert<DeviceMath>(slot));
    if (isa::thread_x() == 0 && isa::thread_y() == 0) isa::store_shared(list, entry(p, slot));
    isa::barrier();
    const int first = isa::workgroup_y() * StripTile::kRows;
    return {max(expert, 0), first, expert < 0 ? 0 : min(p.outputs - first, StripTile::kRows), 1,
            list};
  }

  // Of the workgroups whose slots name one expert, only that of the list's first entry works.
  WF_DEVICE static Share share_of_expert(const Params& p) {
    const int y = isa::workgroup_y();
    const int expert = p.by_slots ? uniform(p.routing.expert<DeviceMath>(y)) : y;
    if (expert < 0) return {};
    const int list = isa::shared_base() + p.list;
    if (p.routing.tokens == 1 && p.by_slots) {
      // One token's experts seldom repeat, so each slot goes alone.
      if (isa::thread_index() == 0) {
        isa::store_shared(list, entry(p, y));
        isa::store_shared(list - 4, 1);
      }
    } else if (isa::thread_index() < kWarpSize) {
      const int count = list_slots<FewTokensParams::kMaxSlots, Loop::kLanes>(
          isa::thread_x(), p.routing.slots(), expert,
          [&](int slot) { return p.routing.expert<DeviceMath>(slot); },
          [&](int place, int slot) { isa::store_shared(list + 4 * place, entry(p, slot)); });
      if (isa::thread_x() == kWarpSize - 1) isa::store_shared(list - 4, count);
    }
    isa::barrier();
    if (p.by_slots && isa::load_shared<int>(list) >> 16 != y) return {};
    const int row_warps = isa::thread_count() / (Loop::kLanes * p.slices);
    const int first =
        (isa::workgroup_x() * row_warps + uniform(isa::thread_z())) * p.warp_outputs();
    return {expert, first, min(p.outputs - first, p.warp_outputs()),
            uniform(isa::load_shared<int>(list - 4)), list};
  }

  // The weight's row for a warp's first output, and how far from it the second strip starts.
  WF_DEVICE static int first_row(const Params& p, const Share& share) {
    return p.is_gated() && p.activation.interleaved ? 2 * share.first_output : share.first_output;
  }
  WF_DEVICE static int second_strip(const Params& p) {
    return p.is_gated() && !p.activation.interleaved ? p.outputs : packed::kStripRows;
  }

  WF_DEVICE static PackedWork work_of(const Params& p, const Share& share, int first) {
    const PackedPart& part = p.parts[0];
    const bool idle = share.outputs <= 0;
    const int strip =
        share.expert * part.weight.strips + (idle ? 0 : first_row(p, share) / packed::kStripRows);
    return {.weights = {&part.weight, &part.weight},
            .coded = {&part.coded, &part.coded},
            .strips = {strip, strip + second_strip(p) / packed::kStripRows},
            .batch = share.expert,
            .first_token = 0,
            .tokens = min(share.slots - first, Loop::kTokens),
            .first_block = uniform(isa::thread_y()),
            .end_block = idle ? 0 : part.weight.blocks,
            .pair_strips = 0,
            .is_routed = true,
            .token_rows = share.list + 4 * first};
  }

  // The sum over slices for one of the 32 rows of a warp's strips, with its bias.
  WF_DEVICE static float total(const Params& p, const Share& share, int token_sums, int row) {
    const MatrixStack& bias = p.matmul.bias;
    float sum = 0;
    if (bias.data != nullptr) {
      const int own = row / packed::kStripRows * second_strip(p) + row % packed::kStripRows;
      sum = load_float<DeviceMath>(
          bias.data, bias.index(share.expert, first_row(p, share) + own, 0), p.matmul.bias_type);
    }
    WF_UNROLL_BY(4)
    for (int slice = 0; slice < p.slices; ++slice)
      sum += isa::load_shared<float>(token_sums + slice * p.warp_bytes + 4 * row);
    return sum;
  }

  WF_DEVICE static void finish(const Params& p, const Share& share, const PackedWork& work,
                               int accumulators) {
    const int shift = p.is_gated() ? 4 : 5;
    const int thread = isa::thread_y() * Loop::kLanes + isa::thread_x();
    const int own = thread & ((1 << shift) - 1);
    if (own >= share.outputs) return;
    const bool pairs = p.is_gated() && p.activation.interleaved;
    WF_NO_UNROLL
    for (int token = thread >> shift; token < work.tokens;
         token += p.slices * Loop::kLanes >> shift) {
      const int sums = accumulators + token * Loop::kTokenBytes;
      float value = total(p, share, sums, pairs ? 2 * own : own);
      if (p.product == Product::kUp) {
        const int up_row = pairs ? 2 * own + 1 : packed::kStripRows + own;
        const float up = p.is_gated() ? total(p, share, sums, up_row) : 0.0F;
        value = p.activation.of<DeviceMath>(value, up).value;
      }
      const int slot = isa::load_shared<int>(work.token_rows + 4 * token) >> 16;
      isa::store(p.matmul.out.at<T>(0, share.first_output + own, slot), round_to<T>(value));
    }
  }

  // Each slot's first slice weights its outputs, and the first warp adds those in order.
  WF_DEVICE static void add_slots(const Params& p, const Share& share, int accumulators) {
    const int row = isa::thread_x();
    const int token = isa::workgroup_x();
    const bool has_row =
        isa::thread_y() == 0 && row < min(p.outputs - share.first_output, StripTile::kRows);
    if (has_row) {
      const float weight = p.routing.weight<DeviceMath>(token * p.routing.top + isa::thread_z());
      isa::store_shared(accumulators + 4 * row,
                        share.outputs > 0 ? weight * total(p, share, accumulators, row) : 0.0F);
    }
    isa::barrier();
    if (!has_row || isa::thread_z() > 0) return;
    float sum = 0;
    WF_UNROLL_BY(4)
    for (int slot = 0; slot < p.routing.top; ++slot)
      sum += isa::load_shared<float>(accumulators + slot * p.slices * p.warp_bytes + 4 * row);
    isa::store(p.matmul.out.at<T>(0, share.first_output + row, token), round_to<T>(sum));
  }
};

}  // namespace wavefit::moe
