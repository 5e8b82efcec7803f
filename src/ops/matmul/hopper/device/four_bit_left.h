// A 4-bit weight as the left operand. The consumers decode it into registers
// while the tensor cores work on the slices before.
#pragma once

#include "ops/common/device/dequant.h"
#include "ops/matmul/hopper/device/jobs.h"

namespace wavefit {

inline constexpr int kFourBitFeeders = 2;

// All the feeders make this together.
WF_DEVICE GroupScales feeders_decoder(const HopperParams& p, int base, int thread) {
  isa::wait_for_earlier_kernels();
  const GroupScales decode(p.weight, base + p.shape.tables() + PairTables::kScaleTable, thread);
  isa::team_barrier(1, kFourBitFeeders * kWarpSize);
  return decode;
}

// And all the consumers this.
template <class T>
WF_DEVICE PairTable consumers_table(const HopperParams& p, int base, int warp) {
  const PairTable table(base + p.shape.tables(),
                        static_cast<unsigned>(isa::thread_x()) % kWarpSize);
  table.fill<T>(p.codebook, warp, HopperTile::kConsumerWarps);
  isa::team_barrier(0, HopperTile::kConsumerWarps * kWarpSize);
  return table;
}

// Gives pairs of codes in the order of two slices. The four lanes of a stored row all read its
// words, and each takes one byte of every word. `octet_bytes` lie between rows that are eight
// apart.
template <bool MnMajor>
WF_DEVICE void look_up_half_step(uint32_t (&codes)[8], int address, int octet_bytes, uint32_t byte,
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

// Stored rows run along the depth, or along the lines if `MnMajor`. A box holds 128 bytes of 128
// such rows, or 64 bytes of 256. Two warps decode its scales, and the first also starts its copy.
template <class T, bool MnMajor, bool Narrow>
class FourBitLeft {
 public:
  static constexpr int kFeederWarps = kFourBitFeeders;
  static constexpr int kSlotSteps = FourBitSlot::kSteps;
  static constexpr bool kHasMap = true;
  static constexpr bool kHasRowScales = Narrow && !MnMajor;
  using Params = HopperParams;
  using Slice = Words<4>;

  WF_DEVICE static int arrivals(const HopperParams& /*p*/) { return 1 + kFeederWarps; }

  WF_DEVICE static void feed(const HopperParams& p, int base, const GemmTile& /*foreseen*/,
                             int thread) {
    const GroupScales decode = feeders_decoder(p, base, thread);
    Ring ring = left_ring(p.shape, base);
    for_each_job(base, {}, [&](const GemmTile& tile) { feed_tile(p, tile, decode, ring, thread); });
  }

  WF_DEVICE FourBitLeft(const HopperParams& p, int base, int warp)
      : odd_scales_(chunks_pair_up(p) ? 0 : kScalePartBytes) {
    const PairTable table = consumers_table<T>(p, base, warp);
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

  template <int Count>
  WF_DEVICE void read(Slice (&slices)[Count], int slot, int step, int first_slice) const {
    Part parts[Count / 2];
    WF_UNROLL
    for (int i = 0; i < Count / 2; ++i) parts[i] = look_up(slot, step, first_slice / 2 + i);
    WF_UNROLL
    for (int i = 0; i < 4 * Count; ++i) {
      const Part& part = parts[i / 8];
      const uint32_t pair =
          isa::scale_pair<T>(part.codes[i % 8], part.scales[MnMajor ? i % 8 / 2 : i % 2]);
      slices[i / 4][i % 4] = MnMajor ? isa::transpose_matrix(pair) : pair;
    }
  }

  // Half a step of codes, and their rows' scales. A narrow tile's feeders leave those as floats.
  WF_DEVICE Vector<float, 2> read_unscaled(Slice (&slices)[2], int slot, int step, int odd) const {
    const Part part = look_up(slot, step, odd);
    WF_UNROLL
    for (int i = 0; i < 8; ++i) slices[i / 4][i % 4] = part.codes[i];
    return bit_cast<Vector<float, 2>>(part.scales);
  }

 private:
  // Half a step: pairs of codes in the order of two slices, and the scales of their stored rows.
  struct Part {
    uint32_t codes[8];
    Words<MnMajor ? 4 : 2> scales;
  };

  [[nodiscard]] WF_DEVICE Part look_up(int slot, int step, int odd) const {
    const int index = 2 * step + odd;
    Part part;
    if constexpr (MnMajor) {
      part.scales = isa::load_shared<Words<4>>(slot + scales_ + index * kScalePartBytes);
      look_up_half_step<true>(part.codes, slot + packed_ + index * 16 * kBoxRowBytes,
                              4 * kBoxRowBytes, selector_, column_);
    } else {
      part.scales = isa::load_shared<Words<2>>(slot + scales_ + 2 * step * kScalePartBytes +
                                               odd * odd_scales_);
      look_up_half_step<false>(part.codes, slot + (packed_ ^ index * kChunkBytes), 8 * kBoxRowBytes,
                               selector_, column_);
    }
    return part;
  }

  static constexpr int kSlotDepth = kSlotSteps * HopperTile::kDepth;
  static constexpr int kRowChunks = (MnMajor ? HopperTile::kRows : kSlotDepth) / kChunkElements;
  static constexpr int kBoxRows = FourBitSlot::kPackedBytes / kChunkBytes / kRowChunks;
  static constexpr int kScalePartBytes = MnMajor ? 512 : 64;

  WF_DEVICE static unsigned lane() { return static_cast<unsigned>(isa::thread_x()) % kWarpSize; }

  WF_DEVICE static uint32_t row_chunks(const HopperParams& p) {
    return static_cast<uint32_t>(
        (MnMajor ? p.matmul.mma_a.column_stride : p.matmul.mma_a.row_stride) >> kChunkShift);
  }

  // Whether each odd chunk of a row has the scale of the one before it.
  WF_DEVICE static bool chunks_pair_up(const HopperParams& p) {
    return p.weight.block_shift > kChunkShift && row_chunks(p) % 2 == 0;
  }

  // The scales that one lane needs for 32 of the depth lie together.
  WF_DEVICE static int scale_offset(unsigned row, unsigned chunk) {
    return FourBitSlot::kPackedBytes + chunk * (MnMajor ? 128 : kScalePartBytes) +
           (MnMajor ? row / 32 * kScalePartBytes + row % 8 * 16 + row / 8 % 4 * 4
                    : row / 16 * 512 + row % 8 * 8 + row / 8 % 2 * 4);
  }

  WF_DEVICE static void start_copy(const HopperParams& p, const GemmTile& tile, int k,
                                   const Ring& ring) {
    isa::arrive_expecting(ring.full(), tile.rows > 0 ? FourBitSlot::kPackedBytes : 0);
    if (tile.rows == 0) return;
    const int batch = p.matmul.mma_a.batch_stride != 0 ? tile.batch : 0;
    isa::tma_load(ring.slot(), p.maps.mma_a,
                  {(MnMajor ? tile.row : k) / 2, MnMajor ? k : tile.row, batch}, ring.full(),
                  isa::cache_policy(p.shape.mma_a.read_once));
  }

  // A thread takes an even chunk of eight rows, and then the odd one if that differs. What lies
  // past the depth gets a scale of zero, because zero bytes do not stand for zeros.
  WF_DEVICE static void feed_tile(const HopperParams& p, const GemmTile& tile,
                                  const GroupScales& decode, Ring& ring, unsigned thread) {
    constexpr int kRowThreads = kRowChunks / 2;
    constexpr int kRowStep = kFeederWarps * kWarpSize / kRowThreads;
    constexpr int kCount = kBoxRows / kRowStep;
    const int first_row = static_cast<int>(thread / kRowThreads);
    const int even_chunk = static_cast<int>(2 * (thread % kRowThreads));
    const int passes = chunks_pair_up(p) ? 1 : 2;
    auto corner = static_cast<uint32_t>(p.matmul.mma_a.index(tile.batch, tile.row, tile.k_begin) >>
                                        kChunkShift);
    WF_NO_UNROLL
    for (int k = tile.k_begin; k < tile.k_end; k += kSlotDepth, ring.advance()) {
      WF_NO_UNROLL
      for (int pass = 0; pass < passes; ++pass) {
        const int chunk = even_chunk + pass;
        const bool exists =
            tile.rows > 0 && chunk * kChunkElements < (MnMajor ? tile.rows : tile.k_end - k);
        const int rows = exists ? (MnMajor ? tile.k_end - k : tile.rows) - first_row : 0;
        const uint32_t first = corner + first_row * row_chunks(p) + chunk;
        const uint32_t row_step =
            isa::opaque(kRowStep * row_chunks(p));  // or its multiples are kept
        GroupScales::Stored stored[kCount];
        GroupScales::load(stored, p.weight,
                          [&](int i) { return i * kRowStep < rows ? first + i * row_step : 0; });
        if (pass == 0) {
          ring.wait_until_empty();
          if (thread == 0) start_copy(p, tile, k, ring);
        }
        float scales[kCount];
        decode(scales, stored);
        const int target = ring.slot() + scale_offset(first_row, chunk) - scale_offset(0, 0);
        WF_UNROLL
        for (int i = 0; i < kCount; ++i)
          scales[i] = i * kRowStep < rows ? scales[i] * p.scale_factor : 0.0F;
        if constexpr (!kHasRowScales) {
          WF_UNROLL
          for (float& scale : scales) scale = bit_cast<float>(isa::split_in_two<T>(scale));
        }
        WF_UNROLL
        for (int i = 0; i < kCount; ++i)
          isa::store_shared(target + scale_offset(i * kRowStep, 0), scales[i]);
      }
      release(ring.full());
      corner += MnMajor ? kBoxRows * row_chunks(p) : kRowChunks;
    }
  }

  int odd_scales_;  // from an even chunk's
  uint32_t column_;
  uint32_t selector_;
  int packed_;
  int scales_;
};

}  // namespace wavefit
