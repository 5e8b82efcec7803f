// Turns a packed weight's codes into scaled 16-bit values. Both Hopper kernels use it, so they
// round alike, which `batch_invariant` relies on.
#pragma once

#include "ops/common/device/packed_pairs.h"
#include "ops/matmul/hopper/config.h"

namespace wavefit {

template <class T, PackedDecoding Decoding, bool MnMajor>
class PackedDecoder {
 public:
  using Pairs = PackedPairs<T, Decoding.code>;

  // See PackedStage.
  using Entry = Words<PackedStage{Decoding}.entry_words()>;

  // NVFP4's own scales need no ScaleRange, where its global ones wait for the epilogue.
  static constexpr bool kScalesRows = Decoding.code == PackedCode::kNvfp4 && !MnMajor;

  // What the scales are multiplied by, and then the accumulators.
  WF_DEVICE static float factor(ScaleRange range) { return kScalesRows ? 1.0F : range.down(); }
  WF_DEVICE static float gain(ScaleRange range) {
    constexpr float kGain = power_of_two(Pairs::kDeficit - kHeadroom);
    return kScalesRows ? range.checked(kGain) : range.up() * kGain;
  }

  // Of E2M1 codes. ScaleRange sees to NaN. E8M0's least, 2^-127, becomes 0.
  WF_DEVICE static float scale_of(uint32_t byte) {
    return Decoding.code == PackedCode::kMxfp4 ? bit_cast<float>(byte << 23)
                                               : bit_cast<float>(byte << 20) * 0x1p120F;
  }

  // From two rows' scales, which have their factor, and their zero points as halves of a word.
  WF_DEVICE static Entry entry_of(float low, float high, uint32_t zeros) {
    low *= power_of_two(kHeadroom);
    high *= power_of_two(kHeadroom);
    Entry entry = {{isa::round_pair<T>(low, high)}};
    if constexpr (Decoding.splits_scales) {
      entry[1] = isa::round_pair<T>(low - isa::to_float(T{static_cast<uint16_t>(entry[0])}),
                                    high - isa::to_float(T{static_cast<uint16_t>(entry[0] >> 16)}));
    }
    if constexpr (Decoding.subtracts) entry[kZeroWord] = zeros;
    return entry;
  }

  // What a field's pairs are combined with, each for two rows.
  struct Operands {
    uint32_t scales;
    uint32_t second;  // the scales' second parts, or what folds the zero point in
    uint32_t zeros;
  };

  WF_DEVICE static Operands operands_of(const Entry& entry, int field) {
    Operands own = {entry[0], entry[Decoding.splits_scales ? 1 : 0], entry[kZeroWord]};
    if constexpr (Pairs::kIsSubnormal && !Decoding.subtracts)
      own.second = isa::multiply_pairs<T>(entry[0], Pairs::kDefaultZeros | 0x80008000U);
    if constexpr (!Pairs::kIsSubnormal && Decoding.subtracts)
      own.zeros = Pairs::zeros(own.zeros, field);
    if (Pairs::kIsSubnormal && Pairs::is_odd(field)) {
      constexpr uint32_t kSixteenths = 0x3D803D80U;
      own.scales = isa::multiply_pairs<T>(own.scales, kSixteenths);
      if (Decoding.splits_scales) own.second = isa::multiply_pairs<T>(own.second, kSixteenths);
      own.zeros <<= 4;
    }
    return own;
  }

  // Rounds once. `pick` makes an operand into the one for this pair.
  template <class Pick>
  WF_DEVICE static uint32_t decode(uint32_t word, int field, const Operands& own,
                                   const Pick& pick) {
    uint32_t pair = Pairs::raw(word, field);
    if constexpr (Decoding.subtracts) pair = isa::subtract_pairs<T>(pair, pick(own.zeros));
    if constexpr (Decoding.splits_scales) {
      return isa::fma_pairs<T>(pair, pick(own.scales),
                               isa::multiply_pairs<T>(pair, pick(own.second)));
    } else if constexpr (Pairs::kIsSubnormal) {
      return isa::fma_pairs<T>(pair, pick(own.scales), pick(own.second));
    } else {
      return isa::multiply_pairs<T>(pair, pick(own.scales));
    }
  }

  // One of a field's two K steps, from ldmatrix's units of rows r and r + 8.
  WF_DEVICE static void decode_step(Words<4>& frag, const Words<4> (&units)[2], int step, int field,
                                    const Operands& own) {
    WF_UNROLL
    for (int i = 0; i < 4; ++i)
      frag[i] = decode(units[i % 2][2 * step + i / 2], field, own,
                       [i](uint32_t pair) { return isa::repeat_half(pair, i % 2); });
  }

 private:
  static constexpr int kZeroWord = sizeof(Entry) / 8;

  // The largest scale is brought to about 2^kHeadroom.
  static constexpr int kHeadroom = kScalesRows                 ? Pairs::kNvfp4Headroom
                                   : Pairs::kIsBf16            ? 126
                                   : is_integer(Decoding.code) ? 7
                                                               : 14;
};

// Where TMA puts a unit of a cell.
WF_DEVICE int swizzled_unit(unsigned row, unsigned unit) {
  return staged_chunk_offset(static_cast<int>(row * packed::kCellRowBytes + 16 * unit));
}

// NVFP4's, for one of the strips of all batches, or else for the last.
WF_DEVICE const uint8_t* global_scales_of(const PackedWeight& weight, int strip) {
  return weight.strip(min<int64_t>(strip, weight.all_strips() - 1)) + weight.global_scales;
}

}  // namespace wavefit
