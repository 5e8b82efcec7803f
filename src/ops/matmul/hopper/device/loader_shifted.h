// Loads a 4-bit weight whose stored rows start at any nibble, as mma_a. The producers shift its
// codes into place. Its blocks then begin anywhere, so each weight picks one of two scales.
#pragma once

#include "ops/matmul/hopper/device/loader_4bit.h"

namespace wavefit {

WF_DEVICE uint32_t stored_row_stride(const HopperParams& p, bool mn_major) {
  return static_cast<uint32_t>(mn_major ? p.matmul.mma_a.column_stride : p.matmul.mma_a.row_stride);
}

// What a stage holds of the flattened weight.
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

  // Rows past K get zero scales, because their codes may be anything.
  WF_DEVICE void store(const HopperParams& p, const GroupScales& decode, const ShiftedPatch& patch,
                       int row, int pass, int stage) const {
    float scales[kLaneRows * kRowScales];
    decode(scales, stored_);
    WF_UNROLL
    for (int i = 0; i < kLaneRows; ++i, row += kWarpSize) {
      const bool odd = chunk_at(p, patch, row, 0) % 2 != 0;
      const int first = stage + Stage::kScales + Stage::scale(row, odd ? -1 : 0);
      WF_UNROLL
      for (int j = 0; j < kRowScales; ++j) {
        const float scale = scales[i * kRowScales + j] * p.scale_factor;
        const uint32_t split = isa::split_in_two<T>(!MnMajor || row < patch.rows ? scale : 0.0F);
        const int address = first + Stage::scale(0, 2 * j);
        if (pass == 0 && (j > 0 || !odd)) isa::store_shared(address, split);
        if (pass == last_pass(p) && (j < kRowScales - 1 || odd))
          isa::store_shared(address + Stage::kScalePitch, split);
      }
    }
  }

 private:
  using Stage = ShiftedStage<MnMajor>;
  static constexpr int kLaneRows = Stage::kRows / 2 / kWarpSize;
  static constexpr int kRowScales = Stage::kChunks / 2 + 1;

  WF_DEVICE static uint32_t chunk_at(const HopperParams& p, const ShiftedPatch& patch, int row,
                                     int element) {
    const uint32_t misalign = patch.first & (kChunkElements - 1);
    return static_cast<uint32_t>(patch.first >> kChunkShift) +
           (misalign + row * stored_row_stride(p, MnMajor) + element) / kChunkElements;
  }

  GroupScales::Stored stored_[kLaneRows * kRowScales];
};

// One of two warps, which each take half of the stored rows. It copies aligned vectors, then shifts
// them in place so that each row starts on a vector.
template <class T, bool MnMajor>
class ShiftedProducer {
 public:
  using Stage = ShiftedStage<MnMajor>;

  WF_DEVICE static void load_tile(const HopperParams& p, const GemmTile& tile,
                                  const GroupScales& decode, Pipeline& pipeline, int warp) {
    const uint32_t stride = stored_row_stride(p, MnMajor);
    int64_t first = p.matmul.mma_a.index(tile.batch, tile.row, tile.k_begin);
    WF_NO_UNROLL
    for (int k = tile.k_begin; k < tile.k_end; k += Stage::kStageK, pipeline.advance()) {
      const int stage_k = min(tile.k_end - k, Stage::kStageK);
      if (tile.rows > 0) {
        fill(p, decode, {first, MnMajor ? stage_k : tile.rows, MnMajor ? tile.rows : stage_k},
             pipeline, warp * kRows);
      } else {
        pipeline.wait_until_empty();
      }
      release(pipeline.full());
      first += MnMajor ? int64_t{Stage::kStageK} * stride : Stage::kStageK;
    }
  }

 private:
  static constexpr int kRows = Stage::kRows / 2;
  static constexpr int kChunks = Stage::kChunks;
  static constexpr int kRowsAtOnce = kWarpSize / (kChunks + 1);

  // These warps set the pace of the whole loop, so each wait for memory overlaps other work.
  WF_DEVICE static void fill(const HopperParams& p, const GroupScales& decode,
                             const ShiftedPatch& patch, const Pipeline& pipeline, int first_row) {
    const uint32_t stride = stored_row_stride(p, MnMajor);
    const uint64_t nibble = 2 * reinterpret_cast<uintptr_t>(p.weight.packed) + patch.first +
                            uint64_t{stride} * first_row;
    ShiftedScales<T, MnMajor> scales;
    WF_NO_UNROLL
    for (int pass = 0; pass <= scales.last_pass(p); ++pass) {
      scales.load(p, patch, first_row + isa::fresh_lane(), pass);
      if (pass == 0) {
        pipeline.wait_until_empty();
        start_copies(p, nibble, pipeline.stage() + first_row * Stage::kPitch);
      }
      scales.store(p, decode, patch, first_row + isa::fresh_lane(), pass, pipeline.stage());
    }
    isa::commit_copies();
    isa::wait_for_copies<0>();
    isa::warp_barrier();
    WF_NO_UNROLL
    for (int row = isa::fresh_lane(); row < min(patch.rows - first_row, kRows); row += kWarpSize)
      shift_row(static_cast<uint32_t>(nibble) + row * stride,
                pipeline.stage() + (first_row + row) * Stage::kPitch);
  }

  // `nibble` is twice the address of the first row's start. Bytes that are not copied get a scale
  // of zero, or meet zeros of the other operand.
  WF_DEVICE static void start_copies(const HopperParams& p, uint64_t nibble, int packed) {
    const auto* source = reinterpret_cast<const uint8_t*>(nibble / kChunkElements * kChunkBytes);
    const int64_t bytes_left = p.weight.packed + p.weight.bytes() - source;
    const auto whole = static_cast<uint32_t>(clamp(bytes_left / kChunkBytes, 0, INT32_MAX));
    const uint32_t stride = stored_row_stride(p, MnMajor);
    const uint32_t misalign = nibble % kChunkElements;
    const unsigned lane = isa::fresh_lane();
    const auto copy = [&](uint32_t vector, int address) {
      if (vector < whole) isa::copy_reading_ahead(address, source + uint64_t{vector} * kChunkBytes);
    };
    // L1 takes about two cycles for each cache line of an instruction, so each copies whole rows.
    const unsigned first_row = lane / (kChunks + 1);
    uint32_t start = misalign + first_row * stride + lane % (kChunks + 1) * kChunkElements;
    if (first_row < kRowsAtOnce) {
      WF_UNROLL
      for (int row = 0; row < kRows; row += kRowsAtOnce, start += kRowsAtOnce * stride) {
        if (row + kRowsAtOnce <= kRows || row + first_row < kRows)
          copy(start / kChunkElements, packed + row * Stage::kPitch + lane * kChunkBytes);
      }
    }
    const bool reaches_end = whole <= (misalign + (kRows - 1) * stride) / kChunkElements + kChunks;
    if (reaches_end && bytes_left > 0)
      copy_tail(source + uint64_t{whole} * kChunkBytes, static_cast<int>(bytes_left % kChunkBytes),
                whole, misalign, stride, packed);
  }

  // The weight's last bytes, which fill no vector, go to each row that reaches them.
  WF_DEVICE static void copy_tail(const uint8_t* tail, int bytes, uint32_t vector,
                                  uint32_t misalign, uint32_t stride, int packed) {
    WF_NO_UNROLL
    for (unsigned item = isa::fresh_lane(); item < 4 * kRows; item += kWarpSize) {
      const uint32_t place = vector - (misalign + item / 4 * stride) / kChunkElements;
      const int byte = static_cast<int>(item % 4 * 4);
      if (place <= kChunks)
        isa::store_shared(packed + item / 4 * Stage::kPitch + place * kChunkBytes + byte,
                          gather_word(tail + byte, bytes - byte));
    }
  }

  // The words come out with their bytes reversed, so that the first nibble is the highest.
  WF_DEVICE static void shift_row(uint32_t misalign, int address) {
    constexpr int kAhead = 3;  // vectors
    Words<4> vectors[kChunks + 1];
    const auto word = [&](int i) {
      const uint32_t near = vectors[i / 4][i % 4];
      const uint32_t far = vectors[(i + 2) / 4][(i + 2) % 4];
      return (misalign & 16) != 0 ? far : near;
    };
    const auto reversed = [&](int i) {
      return isa::permute_bytes(word(i), word(i + 1), (misalign & 8) != 0 ? 0x4567 : 0x0123);
    };
    WF_UNROLL
    for (int chunk = -kAhead; chunk < kChunks; ++chunk) {
      if (chunk + kAhead <= kChunks)
        vectors[chunk + kAhead] =
            isa::load_shared<Words<4>>(address + (chunk + kAhead) * kChunkBytes);
      if (chunk < 0) continue;
      Words<4> shifted;
      WF_UNROLL
      for (int i = 4 * chunk; i < 4 * chunk + 4; ++i)
        shifted[i % 4] = isa::funnel_shift_left(reversed(i + 1), reversed(i), 4 * misalign);
      isa::store_shared(address + chunk * kChunkBytes, shifted);
    }
  }
};

template <class T, bool MnMajor, bool Narrow>
class ShiftedLoaderA {
 public:
  static constexpr int kProducerWarps = kFourBitProducers;
  static constexpr int kStageKBlocks = FourBitStage::kKBlocks;
  static constexpr bool kHasMap = false;
  using Params = HopperParams;
  using Fragment = Words<4>;

  WF_DEVICE static int arrivals(const HopperParams& /*p*/) { return kProducerWarps; }

  WF_DEVICE static void produce(const HopperParams& p, int base, const GemmTile& /*first_tile*/,
                                int thread) {
    const GroupScales decode = make_scale_decoder(p, base, thread);
    const int warp = isa::uniform(thread / kWarpSize);
    Pipeline pipeline = a_pipeline(p.shape, base);
    for_each_work_tile(base, {}, [&](const GemmTile& tile) {
      Producer::load_tile(p, tile, decode, pipeline, warp);
    });
  }

  WF_DEVICE ShiftedLoaderA(const HopperParams& p, int base, int warp)
      : column_(isa::pinned(make_pair_table<T>(p, base, warp).column())) {
    const unsigned lane = isa::fresh_lane();
    const unsigned row = lane / 4 + (MnMajor ? 0 : 16 * warp);
    packed_ = isa::pinned(static_cast<int>(row * Stage::kPitch + (MnMajor ? 8 * warp : 0)));
    scales_ = isa::pinned(Stage::kScales + Stage::scale(row, MnMajor ? warp / 2 : 0));
    byte_ = isa::pinned(PairTable::selector(3 - lane % 4));
  }

  // Rows 32 apart have the same offset in a chunk, so every half K block has the same choices.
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

  WF_DEVICE void read(Fragment (&frags)[2], int stage, int k_block, int first_k_step) const {
    const int index = 2 * k_block + first_k_step / 2;
    using Scales = Words<MnMajor ? 4 : 2>;
    const int address =
        stage + scales_ + Stage::scale(MnMajor ? 32 * index : 0, MnMajor ? 0 : index);
    const auto before = isa::load_shared<Scales>(address);
    const auto after = isa::load_shared<Scales>(address + Stage::kScalePitch);
    uint32_t codes[8];
    look_up_half_block<MnMajor>(
        codes, stage + packed_ + index * (MnMajor ? 32 * Stage::kPitch : kChunkBytes),
        8 * Stage::kPitch, byte_, column_);
    WF_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int row = MnMajor ? i / 2 : i % 2;
      const uint32_t highs = isa::permute_bytes(before[row], after[row], 0x5410);
      const uint32_t lows = isa::permute_bytes(before[row], after[row], 0x7632);
      const uint32_t choice = choices_[i / 2] >> i % 2 * 16;
      const uint32_t pair = isa::scale_pair<T>(codes[i], isa::pick_bytes(highs, choice),
                                               isa::pick_bytes(lows, choice));
      frags[i / 4][i % 4] = MnMajor ? isa::transpose_matrix(pair) : pair;
    }
  }

 private:
  using Producer = ShiftedProducer<T, MnMajor>;
  using Stage = ShiftedStage<MnMajor>;

  uint32_t column_;
  uint32_t byte_;
  int packed_;
  int scales_;
  uint32_t choices_[4] = {};  // for each pair, which bytes of its two scales
};

}  // namespace wavefit
