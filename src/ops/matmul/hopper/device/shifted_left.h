// A 4-bit weight whose stored rows start at any nibble, as the left operand. The feeders shift its
// codes into place. Its blocks then begin anywhere, so each weight picks one of two scales.
#pragma once

#include "ops/matmul/hopper/device/four_bit_left.h"
#include "ops/matmul/hopper/device/shifted_feeder.h"

namespace wavefit {

template <class T, bool MnMajor, bool Narrow>
class ShiftedLeft {
 public:
  static constexpr int kFeederWarps = kFourBitFeeders;
  static constexpr int kSlotSteps = FourBitSlot::kSteps;
  static constexpr bool kHasMap = false;
  using Params = HopperParams;
  using Slice = Words<4>;

  WF_DEVICE static int arrivals(const HopperParams& /*p*/) { return kFeederWarps; }

  WF_DEVICE static void feed(const HopperParams& p, int base, const GemmTile& /*foreseen*/,
                             int thread) {
    const GroupScales decode = feeders_decoder(p, base, thread);
    const int warp = isa::uniform(thread / kWarpSize);
    Ring ring = left_ring(p.shape, base);
    for_each_job(base, {},
                 [&](const GemmTile& tile) { Feeder::feed(p, tile, decode, ring, warp); });
  }

  WF_DEVICE ShiftedLeft(const HopperParams& p, int base, int warp)
      : column_(isa::pinned(consumers_table<T>(p, base, warp).column())) {
    const unsigned lane = isa::fresh_lane();
    const unsigned row = lane / 4 + (MnMajor ? 0 : 16 * warp);
    packed_ = isa::pinned(static_cast<int>(row * Slot::kPitch + (MnMajor ? 8 * warp : 0)));
    scales_ = isa::pinned(Slot::kScales + Slot::scale(row, MnMajor ? warp / 2 : 0));
    byte_ = isa::pinned(PairTable::selector(3 - lane % 4));
  }

  // Rows 32 apart start at the same place in a chunk, so every half step has the same choices.
  WF_DEVICE void start(const HopperParams& p, const GemmTile& tile) {
    const unsigned lane = isa::fresh_lane();
    const unsigned warp = isa::thread_x() / kWarpSize;
    const auto first =
        static_cast<uint32_t>(p.matmul.mma_a.index(tile.batch, tile.row, tile.k_begin));
    WF_UNROLL
    for (int i = 0; i < 8; ++i) {
      const unsigned row = lane / 4 + (MnMajor ? i / 2 * 8 : 16 * warp + i % 2 * 8);
      const unsigned place = lane % 4 * 2 + (MnMajor ? warp % 2 * 16 + i % 2 * 8 : i / 2 * 8);
      const unsigned element =
          (first + row * stored_row_stride(p, MnMajor)) % kChunkElements + place;
      const uint32_t choice = (element < kChunkElements ? 0x10 : 0x32) |
                              (element + 1 < kChunkElements ? 0x1000 : 0x3200);
      choices_[i / 2] = i % 2 == 0 ? choice : isa::pinned(choices_[i / 2] | choice << 16);
    }
  }

  WF_DEVICE void read(Slice (&slices)[2], int slot, int step, int first_slice) const {
    const int index = 2 * step + first_slice / 2;
    using Scales = Words<MnMajor ? 4 : 2>;
    const int address = slot + scales_ + Slot::scale(MnMajor ? 32 * index : 0, MnMajor ? 0 : index);
    const auto before = isa::load_shared<Scales>(address);
    const auto after = isa::load_shared<Scales>(address + Slot::kScalePitch);
    uint32_t codes[8];
    look_up_half_step<MnMajor>(codes,
                               slot + packed_ + index * (MnMajor ? 32 * Slot::kPitch : kChunkBytes),
                               8 * Slot::kPitch, byte_, column_);
    WF_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int row = MnMajor ? i / 2 : i % 2;
      const uint32_t mosts = isa::permute_bytes(before[row], after[row], 0x5410);
      const uint32_t rests = isa::permute_bytes(before[row], after[row], 0x7632);
      const uint32_t choice = choices_[i / 2] >> i % 2 * 16;
      const uint32_t pair = isa::scale_pair<T>(codes[i], isa::pick_bytes(mosts, choice),
                                               isa::pick_bytes(rests, choice));
      slices[i / 4][i % 4] = MnMajor ? isa::transpose_matrix(pair) : pair;
    }
  }

 private:
  using Feeder = ShiftedFeeder<T, MnMajor>;
  using Slot = ShiftedSlot<MnMajor>;

  uint32_t column_;
  uint32_t byte_;
  int packed_;
  int scales_;
  uint32_t choices_[4] = {};  // for each pair of a half step, the bytes of its two scales
};

}  // namespace wavefit
