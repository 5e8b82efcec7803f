// Loads a 4-bit weight as mma_a. The consumers dequantize it into registers while the tensor cores
// work on the previous fragments.
#pragma once

#include "ops/common/device/dequant.h"
#include "ops/matmul/hopper/device/fp16_range.h"
#include "ops/matmul/hopper/device/pipeline.h"

namespace wavefit {

inline constexpr int kFourBitProducers = 2;

// All the producers call this together.
WF_DEVICE GroupScales make_scale_decoder(const HopperParams& p, int base, int thread) {
  isa::pdl_wait();
  const GroupScales decode(p.weight, base + p.shape.tables() + PairTables::kScaleTable, thread);
  isa::team_barrier(1, kFourBitProducers * kWarpSize);
  return decode;
}

// All the consumers call this together.
template <class T>
WF_DEVICE PairTable make_pair_table(const HopperParams& p, int base, int warp) {
  const PairTable table(base + p.shape.tables(),
                        static_cast<unsigned>(isa::thread_x()) % kWarpSize);
  table.fill<T>(p.codebook, warp, HopperTile::kConsumerWarps);
  isa::team_barrier(0, HopperTile::kConsumerWarps * kWarpSize);
  return table;
}

// Looks up pairs of codes, in the order of two fragments. The four lanes of a stored row read the
// same words, and each takes one byte of each. Rows eight apart are `octet_bytes` apart.
template <bool MnMajor>
WF_DEVICE void look_up_half_block(uint32_t (&codes)[8], int address, int octet_bytes, uint32_t byte,
                                  uint32_t column) {
  constexpr int kWords = MnMajor ? 2 : 4;
  WF_UNROLL
  for (int octet = 0; octet < 8 / kWords; ++octet) {
    const auto words = isa::load_shared<Words<kWords>>(address + octet * octet_bytes);
    WF_UNROLL
    for (int i = 0; i < kWords; ++i)
      codes[MnMajor ? 2 * octet + i : 2 * i + octet] = PairTable::look_up(words[i], byte, column);
  }
}

// A box holds 128 bytes of 128 stored rows, or 64 bytes of 256 if `MnMajor`. Two warps decode its
// scales, and the first also starts its copy.
template <class T, bool MnMajor, bool Narrow>
class FourBitLoaderA {
 public:
  static constexpr int kProducerWarps = kFourBitProducers;
  static constexpr int kStageKBlocks = FourBitStage::kKBlocks;
  static constexpr bool kHasMap = true;
  static constexpr bool kHasRowScales = Narrow && !MnMajor;
  using Params = HopperParams;
  using Fragment = Words<4>;

  WF_DEVICE static int arrivals(const HopperParams& /*p*/) { return 1 + kProducerWarps; }

  WF_DEVICE static void produce(const HopperParams& p, int base, const GemmTile& first_tile,
                                int thread) {
    prefetch(p, first_tile, thread);
    const GroupScales decode = make_scale_decoder(p, base, thread);
    if (fp16_range(p, base).applies()) isa::team_barrier(kRangeTeam, kRangeThreads);
    const float factor = p.scale_factor * fp16_range(p, base).range().down();
    Pipeline pipeline = a_pipeline(p.shape, base);
    for_each_work_tile(base, first_tile, [&](const GemmTile& tile) {
      load_tile(p, tile, decode, factor, pipeline, thread);
    });
  }

  WF_DEVICE FourBitLoaderA(const HopperParams& p, int base, int warp)
      : odd_scales_(chunks_pair_up(p) ? 0 : kHalfScaleStride) {
    const PairTable table = make_pair_table<T>(p, base, warp);
    if (fp16_range(p, base).applies()) {
      isa::pdl_wait();
      fp16_range(p, base).share(p.weight);
      isa::team_barrier(kRangeTeam, kRangeThreads);
    }
    const unsigned row = lane() / 4;
    if constexpr (MnMajor) {
      packed_ = row * kBoxRowBytes / 2 + (8 * warp ^ row / 2 * kChunkBytes);
      scales_ = scale_offset(row, chunks_pair_up(p) ? warp / 4 * 2 : warp / 2);
    } else {
      packed_ = (16 * warp + row) * kBoxRowBytes + row * kChunkBytes;
      scales_ = scale_offset(16 * warp + row, 0);
    }
    packed_ = isa::pinned(packed_);
    scales_ = isa::pinned(scales_);
    column_ = isa::pinned(table.column());
    selector_ = isa::pinned(PairTable::selector(lane() % 4));
  }

  WF_DEVICE void start(const HopperParams& /*p*/, const GemmTile& /*tile*/) {}

  template <class Accumulators>
  WF_DEVICE static void rescale(Accumulators& acc, const HopperParams& p, int base) {
    if (!fp16_range(p, base).applies()) return;
    const float gain = fp16_range(p, base).range().up();
    WF_UNROLL
    for (float& value : acc.values) isa::multiply_in_place(value, gain);
  }

  template <int Count>
  WF_DEVICE void read(Fragment (&frags)[Count], int stage, int k_block, int first_k_step) const {
    HalfBlock halves[Count / 2];
    WF_UNROLL
    for (int i = 0; i < Count / 2; ++i) halves[i] = look_up(stage, k_block, first_k_step / 2 + i);
    WF_UNROLL
    for (int i = 0; i < 4 * Count; ++i) {
      const HalfBlock& half = halves[i / 8];
      const uint32_t pair =
          isa::scale_pair<T>(half.codes[i % 8], half.scales[MnMajor ? i % 8 / 2 : i % 2]);
      frags[i / 4][i % 4] = MnMajor ? isa::transpose_matrix(pair) : pair;
    }
  }

  // Half a K block of codes, and their rows' scales, which a narrow tile keeps as floats.
  WF_DEVICE Vector<float, 2> read_unscaled(Fragment (&frags)[2], int stage, int k_block,
                                           int odd) const {
    const HalfBlock half = look_up(stage, k_block, odd);
    WF_UNROLL
    for (int i = 0; i < 8; ++i) frags[i / 4][i % 4] = half.codes[i];
    return bit_cast<Vector<float, 2>>(half.scales);
  }

 private:
  // Pairs of codes in the order of two fragments, and the scales of their stored rows.
  struct HalfBlock {
    uint32_t codes[8];
    Words<MnMajor ? 4 : 2> scales;
  };

  [[nodiscard]] WF_DEVICE HalfBlock look_up(int stage, int k_block, int odd) const {
    const int index = 2 * k_block + odd;
    HalfBlock half;
    if constexpr (MnMajor) {
      half.scales = isa::load_shared<Words<4>>(stage + scales_ + index * kHalfScaleStride);
      look_up_half_block<true>(half.codes, stage + packed_ + index * 16 * kBoxRowBytes,
                               4 * kBoxRowBytes, selector_, column_);
    } else {
      half.scales = isa::load_shared<Words<2>>(stage + scales_ + 2 * k_block * kHalfScaleStride +
                                               odd * odd_scales_);
      look_up_half_block<false>(half.codes, stage + (packed_ ^ index * kChunkBytes),
                                8 * kBoxRowBytes, selector_, column_);
    }
    return half;
  }

  static constexpr int kStageK = kStageKBlocks * HopperTile::kBlockK;
  static constexpr int kRowChunks = (MnMajor ? HopperTile::kBlockM : kStageK) / kChunkElements;
  static constexpr int kBoxRows = FourBitStage::kPackedBytes / kChunkBytes / kRowChunks;
  static constexpr int kHalfScaleStride = MnMajor ? 512 : 64;

  static constexpr int kRangeTeam = 3;  // the epilogue has the named barrier before it
  static constexpr int kRangeThreads = (HopperTile::kConsumerWarps + kProducerWarps) * kWarpSize;

  WF_DEVICE static Fp16Range<T> fp16_range(const HopperParams& p, int base) {
    return {p.maxima, base + HopperShape::kMaxima, HopperTile::kConsumerWarps};
  }

  WF_DEVICE static unsigned lane() { return static_cast<unsigned>(isa::thread_x()) % kWarpSize; }

  WF_DEVICE static uint32_t row_chunks(const HopperParams& p) {
    return static_cast<uint32_t>(
        (MnMajor ? p.matmul.mma_a.column_stride : p.matmul.mma_a.row_stride) >> kChunkShift);
  }

  // Whether each odd chunk of a row has the scale of the one before it.
  WF_DEVICE static bool chunks_pair_up(const HopperParams& p) {
    return p.weight.block_shift > kChunkShift && row_chunks(p) % 2 == 0;
  }

  // The scales that a lane needs for 32 of K lie together.
  WF_DEVICE static int scale_offset(unsigned row, unsigned chunk) {
    return FourBitStage::kPackedBytes + chunk * (MnMajor ? 128 : kHalfScaleStride) +
           (MnMajor ? row / 32 * kHalfScaleStride + row % 8 * 16 + row / 8 % 4 * 4
                    : row / 16 * 512 + row % 8 * 8 + row / 8 % 2 * 4);
  }

  WF_DEVICE static isa::TmaCoords coords_of(const HopperParams& p, const GemmTile& tile, int k) {
    return {(MnMajor ? tile.row : k) / 2, MnMajor ? k : tile.row,
            p.matmul.mma_a.batch_stride != 0 ? tile.batch : 0};
  }

  WF_DEVICE static void start_copy(const HopperParams& p, const GemmTile& tile, int k,
                                   const Pipeline& pipeline) {
    isa::arrive_expecting(pipeline.full(), tile.rows > 0 ? FourBitStage::kPackedBytes : 0);
    if (tile.rows == 0) return;
    isa::tma_load(pipeline.stage(), p.maps.mma_a, coords_of(p, tile, k), pipeline.full(),
                  isa::cache_policy(p.shape.mma_a.read_once));
  }

  // Or the first stage would wait for memory twice: for the nested code, and then for itself.
  WF_DEVICE static void prefetch(const HopperParams& p, const GemmTile& tile, int thread) {
    if (tile.columns == 0 || tile.rows == 0) return;
    if (thread == 0) isa::tma_prefetch(p.maps.mma_a, coords_of(p, tile, tile.k_begin));
    const auto first = static_cast<uint32_t>(
        p.matmul.mma_a.index(tile.batch, tile.row, tile.k_begin) >> kChunkShift);
    const int rows = MnMajor ? min(tile.k_end - tile.k_begin, kBoxRows) : tile.rows;
    WF_NO_UNROLL
    for (int row = thread; row < rows; row += kProducerWarps * kWarpSize) {
      const uint32_t chunk = first + row * row_chunks(p);
      GroupScales::prefetch(p.weight, chunk, chunk, 0, 1);
    }
  }

  // A thread takes an even chunk of eight rows, then the odd one if its scale differs. Scales past
  // K are zero, because zero bytes do not decode to zeros.
  WF_DEVICE static void load_tile(const HopperParams& p, const GemmTile& tile,
                                  const GroupScales& decode, float factor, Pipeline& pipeline,
                                  unsigned thread) {
    constexpr int kRowThreads = kRowChunks / 2;
    constexpr int kRowStep = kProducerWarps * kWarpSize / kRowThreads;
    constexpr int kCount = kBoxRows / kRowStep;
    const int first_row = static_cast<int>(thread / kRowThreads);
    const int even_chunk = static_cast<int>(2 * (thread % kRowThreads));
    const int passes = chunks_pair_up(p) ? 1 : 2;
    auto first_chunk = static_cast<uint32_t>(
        p.matmul.mma_a.index(tile.batch, tile.row, tile.k_begin) >> kChunkShift);
    WF_NO_UNROLL
    for (int k = tile.k_begin; k < tile.k_end; k += kStageK, pipeline.advance()) {
      WF_NO_UNROLL
      for (int pass = 0; pass < passes; ++pass) {
        const int chunk = even_chunk + pass;
        const bool exists =
            tile.rows > 0 && chunk * kChunkElements < (MnMajor ? tile.rows : tile.k_end - k);
        const int rows = exists ? (MnMajor ? tile.k_end - k : tile.rows) - first_row : 0;
        const uint32_t first = first_chunk + first_row * row_chunks(p) + chunk;
        const uint32_t row_step =
            isa::opaque(kRowStep * row_chunks(p));  // or its multiples are kept
        GroupScales::Stored stored[kCount];
        GroupScales::load(stored, p.weight,
                          [&](int i) { return i * kRowStep < rows ? first + i * row_step : 0; });
        if (pass == 0) {
          pipeline.wait_until_empty();
          if (thread == 0) start_copy(p, tile, k, pipeline);
        }
        float scales[kCount];
        decode(scales, stored);
        const int target = pipeline.stage() + scale_offset(first_row, chunk) - scale_offset(0, 0);
        WF_UNROLL
        for (int i = 0; i < kCount; ++i)
          scales[i] = i * kRowStep < rows ? scales[i] * factor : 0.0F;
        if constexpr (!kHasRowScales) {
          WF_UNROLL
          for (float& scale : scales) scale = bit_cast<float>(isa::split_in_two<T>(scale));
        }
        WF_UNROLL
        for (int i = 0; i < kCount; ++i)
          isa::store_shared(target + scale_offset(i * kRowStep, 0), scales[i]);
      }
      release(pipeline.full());
      first_chunk += MnMajor ? kBoxRows * row_chunks(p) : kRowChunks;
    }
  }

  int odd_scales_;  // from an even chunk's
  uint32_t column_;
  uint32_t selector_;
  int packed_;
  int scales_;
};

}  // namespace wavefit
