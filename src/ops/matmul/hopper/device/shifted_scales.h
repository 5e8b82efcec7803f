// Brings the scales of a slot of a 4-bit weight whose stored rows start at any nibble.
#pragma once

#include "ops/common/device/dequant.h"
#include "ops/matmul/hopper/params.h"

namespace wavefit {

WF_DEVICE uint32_t stored_row_stride(const HopperParams& p, bool mn_major) {
  return static_cast<uint32_t>(mn_major ? p.matmul.mma_a.column_stride : p.matmul.mma_a.row_stride);
}

// What a slot holds of the flattened weight.
struct ShiftedPatch {
  int64_t first;
  int rows;
  int length;
};

// A lane takes rows 32 apart, from `row` on. It loads a scale for each even chunk of the flattened
// weight, which the next chunk shares. Where blocks are single chunks, a second pass takes the odd.
template <class T, bool MnMajor>
class ShiftedScales {
 public:
  WF_DEVICE static int last_pass(const HopperParams& p) {
    return p.weight.block_shift > kChunkShift ? 0 : 1;
  }

  // Past a row's end its last scale repeats, and meets zeros or is dropped.
  WF_DEVICE void load(const HopperParams& p, const ShiftedPatch& patch, int row, int pass) {
    uint32_t evens[kLaneRows];
    uint32_t lasts[kLaneRows];
    WF_UNROLL
    for (int i = 0; i < kLaneRows; ++i) {
      const int existing = min(row + i * kWarpSize, patch.rows - 1);
      evens[i] = chunk_at(p, patch, existing, 0) & ~1U;
      lasts[i] = chunk_at(p, patch, existing, patch.length - 1);
    }
    GroupScales::load(stored_, p.weight, [&](int i) {
      return min(evens[i / kRowScales] + 2 * (i % kRowScales) + pass, lasts[i / kRowScales]);
    });
  }

  // Rows past the depth get zeros, because the bytes that they meet need not be.
  WF_DEVICE void store(const HopperParams& p, const GroupScales& decode, const ShiftedPatch& patch,
                       int row, int pass, int slot) const {
    float scales[kLaneRows * kRowScales];
    decode(scales, stored_);
    WF_UNROLL
    for (int i = 0; i < kLaneRows; ++i, row += kWarpSize) {
      const bool odd = chunk_at(p, patch, row, 0) % 2 != 0;
      const int first = slot + Slot::kScales + Slot::scale(row, odd ? -1 : 0);
      WF_UNROLL
      for (int j = 0; j < kRowScales; ++j) {
        const float scale = scales[i * kRowScales + j] * p.scale_factor;
        const uint32_t split = isa::split_in_two<T>(!MnMajor || row < patch.rows ? scale : 0.0F);
        const int address = first + Slot::scale(0, 2 * j);
        if (pass == 0 && (j > 0 || !odd)) isa::store_shared(address, split);
        if (pass == last_pass(p) && (j < kRowScales - 1 || odd))
          isa::store_shared(address + Slot::kScalePitch, split);
      }
    }
  }

 private:
  using Slot = ShiftedSlot<MnMajor>;
  static constexpr int kLaneRows = Slot::kRows / 2 / kWarpSize;
  static constexpr int kRowScales = Slot::kChunks / 2 + 1;

  WF_DEVICE static uint32_t chunk_at(const HopperParams& p, const ShiftedPatch& patch, int row,
                                     int element) {
    const uint32_t lead = patch.first & (kChunkElements - 1);
    return static_cast<uint32_t>(patch.first >> kChunkShift) +
           (lead + row * stored_row_stride(p, MnMajor) + element) / kChunkElements;
  }

  GroupScales::Stored stored_[kLaneRows * kRowScales];
};

}  // namespace wavefit
