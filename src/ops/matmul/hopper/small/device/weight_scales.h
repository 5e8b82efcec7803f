// Reads the scales of a quantised weight's stored rows, as the persistent kernel's loaders do, bit
// for bit.
#pragma once

#include "ops/matmul/hopper/device/fp16_range.h"
#include "ops/matmul/hopper/device/packed_decoder.h"
#include "ops/matmul/hopper/small/params.h"

namespace wavefit {

inline constexpr int kBoxColumns = kBoxRowBytes / 2;

// A stored row and column of the weight.
struct StoredPlace {
  int row;
  int column;
};

// The warps that take part in setting an NF4 or FP4 weight up, and meet at kTeam.
struct TableTeam {
  static constexpr int kTeam = 0;

  int range_warps;  // see Fp16Range
  int threads;

  template <class T>
  [[nodiscard]] WF_DEVICE Fp16Range<T> fp16_range(const SmallDecodingParams& p, int base) const {
    return {p.maxima, base + SmallShape::kMaxima, range_warps};
  }
};

// For NF4 and FP4: the scales of 64 neighbours in a row, which come straight from global memory.
template <class T, bool MnMajor>
class CodedScales {
 public:
  static constexpr int kChunks = kBoxColumns / kChunkElements;

  struct Loaded {
    GroupScales::Stored scales[kChunks][1];
    int chunks;  // that exist
  };

  // Waits for the team. Callers number themselves from 0 in `thread`.
  WF_DEVICE CodedScales(const SmallDecodingParams& p, int base, const TableTeam& team, int thread)
      : p_(p), decode_(p.weight, base + p.shape.codes.tables + PairTables::kScaleTable, thread) {
    isa::team_barrier(TableTeam::kTeam, team.threads);
    const ScaleRange range = team.fp16_range<T>(p, base).range();
    factor_ = p.scale_factor * range.down();
    gain_ = range.up();
  }

  [[nodiscard]] WF_DEVICE float gain() const { return gain_; }

  // Whether the second chunk has the scale of the first.
  WF_DEVICE static bool chunks_pair_up(const SmallDecodingParams& p) {
    return p.weight.block_shift > kChunkShift && (length(p) & kChunkElements) == 0;
  }

  WF_DEVICE static void prefetch(const SmallDecodingParams& p, StoredPlace place, int thread) {
    const uint32_t first = first_chunk(p, place);
    GroupScales::prefetch(p.weight, first, first, 0, 1);
    GroupScales::prefetch_table(p.weight, thread);
  }

  WF_DEVICE static Loaded load(const SmallDecodingParams& p, StoredPlace place) {
    Loaded loaded = {{}, chunks_from(p, place)};
    const uint32_t first = first_chunk(p, place);
    GroupScales::load(loaded.scales[0], p.weight, [&](int) { return first; });
    if (!chunks_pair_up(p))
      GroupScales::load(loaded.scales[1], p.weight,
                        [&](int) { return first + (loaded.chunks > 1 ? 1 : 0); });
    return loaded;
  }

  // As scale_pair takes them. Those past K are zero, because zero bytes do not decode to zeros.
  [[nodiscard]] WF_DEVICE Words<kChunks> split(const Loaded& loaded) const {
    const auto of_chunk = [&](int chunk) {
      float scale[1];
      decode_(scale, loaded.scales[chunk]);
      return isa::split_in_two<T>(chunk < loaded.chunks ? scale[0] * factor_ : 0.0F);
    };
    const uint32_t first = of_chunk(0);
    return {{first, chunks_pair_up(p_) ? first : of_chunk(1)}};
  }

 private:
  WF_DEVICE static int length(const SmallDecodingParams& p) {
    return MnMajor ? p.matmul.m : p.matmul.k;
  }
  WF_DEVICE static int chunks_from(const SmallDecodingParams& p, StoredPlace place) {
    return place.row < (MnMajor ? p.matmul.k : p.matmul.m)
               ? (length(p) - place.column) >> kChunkShift
               : 0;
  }

  // Or the weight's first, if there is none.
  WF_DEVICE static uint32_t first_chunk(const SmallDecodingParams& p, StoredPlace place) {
    if (chunks_from(p, place) <= 0) return 0;
    return place.row * static_cast<uint32_t>(length(p) >> kChunkShift) +
           (place.column >> kChunkShift);
  }

  const SmallDecodingParams& p_;
  GroupScales decode_;
  float factor_;
  float gain_;
};

// For a packed weight: the entry of `Rows` neighbouring slots of a record in shared memory. One row
// takes both halves.
template <class T, PackedDecoding Decoding, bool MnMajor, int Rows>
WF_DEVICE auto entry_in_record(const PackedFormat& format, int record, int slot, float factor) {
  using Decoder = PackedDecoder<T, Decoding, MnMajor>;
  using Bytes = std::conditional_t<Rows == 1, uint8_t, uint16_t>;
  using Halves = std::conditional_t<Rows == 1, uint16_t, uint32_t>;
  const auto bytes_at = [&](int offset) {
    return widen_bytes(isa::load_shared<Bytes>(record + offset + slot), 0, Rows - 1);
  };
  Vector<float, 2> scales;
  uint32_t zeros = Decoder::Pairs::kDefaultZeros;
  if constexpr (is_integer(Decoding.code)) {
    uint32_t lows = 0;
    if (Decoding.splits_scales && format.scale_type == ScaleType::kFp32)
      lows = isa::load_shared<Halves>(record + 2 * (packed::kStripRows + slot));
    const ScaleType type = Decoding.splits_scales    ? format.scale_type
                           : Decoder::Pairs::kIsBf16 ? ScaleType::kBf16
                                                     : ScaleType::kFp16;
    scales = scales_in(isa::load_shared<Halves>(record + 2 * slot), lows, type);
    if (Decoding.subtracts && format.has_zeros) zeros = bytes_at(format.zeros_in_record());
  } else {
    const uint32_t bytes = bytes_at(0);
    scales = {{Decoder::scale_of(bytes & 0xFF), Decoder::scale_of(bytes >> 16)}};
  }
  return Decoder::entry_of(scales[0] * factor, scales[Rows - 1] * factor, zeros);
}

// Calls visit<Decoding>() for a packed weight's. It is a run-time choice, so that the rest of a
// kernel is compiled once.
template <class T, bool MnMajor, class Visit>
WF_DEVICE void with_decoding(const PackedDecoding& decoding, const Visit& visit) {
  using enum PackedCode;
  constexpr ElementType kType = std::is_same_v<T, Bf16> ? ElementType::kBf16 : ElementType::kFp16;
  const auto with = [&]<PackedCode Code, bool Fits>() {
    if (decoding.code == Code && decoding.splits_scales != Fits)
      visit.template operator()<PackedDecoding::of(Code, kType, Fits)>();
  };
  with.template operator()<kInt4, true>();
  with.template operator()<kInt4, false>();
  with.template operator()<kInt8, true>();
  with.template operator()<kInt8, false>();
  with.template operator()<kMxfp4, true>();
  with.template operator()<kNvfp4, !MnMajor>();
}

}  // namespace wavefit
