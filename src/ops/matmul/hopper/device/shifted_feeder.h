// Fills the slots of a 4-bit weight whose stored rows start at any nibble. Aligned vectors come as
// they are, and are then shifted in place so that each row starts its first one.
#pragma once

#include "ops/common/device/dequant.h"
#include "ops/matmul/hopper/device/jobs.h"
#include "ops/matmul/hopper/device/shifted_scales.h"

namespace wavefit {

// One of two warps, which each take half of the stored rows.
template <class T, bool MnMajor>
class ShiftedFeeder {
 public:
  using Slot = ShiftedSlot<MnMajor>;

  WF_DEVICE static void feed(const HopperParams& p, const GemmTile& tile, const GroupScales& decode,
                             Ring& ring, int warp) {
    const uint32_t stride = stored_row_stride(p, MnMajor);
    int64_t first = p.matmul.mma_a.index(tile.batch, tile.row, tile.k_begin);
    WF_NO_UNROLL
    for (int k = tile.k_begin; k < tile.k_end; k += Slot::kDepth, ring.advance()) {
      const int depth = min(tile.k_end - k, Slot::kDepth);
      if (tile.rows > 0) {
        fill(p, decode, {first, MnMajor ? depth : tile.rows, MnMajor ? tile.rows : depth}, ring,
             warp * kRows);
      } else {
        ring.wait_until_empty();
      }
      release(ring.full());
      first += MnMajor ? int64_t{Slot::kDepth} * stride : Slot::kDepth;
    }
  }

 private:
  static constexpr int kRows = Slot::kRows / 2;
  static constexpr int kChunks = Slot::kChunks;
  static constexpr int kRowsAtOnce = kWarpSize / (kChunks + 1);

  // One warp's instructions set the pace of the whole loop, so each wait for memory has other work.
  WF_DEVICE static void fill(const HopperParams& p, const GroupScales& decode,
                             const ShiftedPatch& patch, const Ring& ring, int first_row) {
    const uint32_t stride = stored_row_stride(p, MnMajor);
    const uint64_t nibble = 2 * reinterpret_cast<uintptr_t>(p.weight.packed) + patch.first +
                            uint64_t{stride} * first_row;
    ShiftedScales<T, MnMajor> scales;
    WF_NO_UNROLL
    for (int pass = 0; pass <= scales.last_pass(p); ++pass) {
      scales.load(p, patch, first_row + isa::fresh_lane(), pass);
      if (pass == 0) {
        ring.wait_until_empty();
        start_copies(p, nibble, ring.slot() + first_row * Slot::kPitch);
      }
      scales.store(p, decode, patch, first_row + isa::fresh_lane(), pass, ring.slot());
    }
    isa::commit_copies();
    isa::wait_for_copies<0>();
    isa::warp_barrier();
    WF_NO_UNROLL
    for (int row = isa::fresh_lane(); row < min(patch.rows - first_row, kRows); row += kWarpSize)
      shift_row(static_cast<uint32_t>(nibble) + row * stride,
                ring.slot() + (first_row + row) * Slot::kPitch);
  }

  // `nibble` is twice the address of the first row's start. Bytes that are not copied get a scale
  // of zero, or meet zeros of the other operand.
  WF_DEVICE static void start_copies(const HopperParams& p, uint64_t nibble, int packed) {
    const auto* source = reinterpret_cast<const uint8_t*>(nibble / kChunkElements * kChunkBytes);
    const int64_t bytes_left = p.weight.packed + p.weight.bytes() - source;
    const auto whole = static_cast<uint32_t>(clamp(bytes_left / kChunkBytes, 0, INT32_MAX));
    const uint32_t stride = stored_row_stride(p, MnMajor);
    const uint32_t lead = nibble % kChunkElements;
    const unsigned lane = isa::fresh_lane();
    const auto copy = [&](uint32_t vector, int address) {
      if (vector < whole) isa::copy_reading_ahead(address, source + uint64_t{vector} * kChunkBytes);
    };
    // Each line that an instruction touches costs L1 about two cycles, so a row goes all at once.
    const unsigned first_row = lane / (kChunks + 1);
    uint32_t start = lead + first_row * stride + lane % (kChunks + 1) * kChunkElements;
    if (first_row < kRowsAtOnce) {
      WF_UNROLL
      for (int row = 0; row < kRows; row += kRowsAtOnce, start += kRowsAtOnce * stride) {
        if (row + kRowsAtOnce <= kRows || row + first_row < kRows)
          copy(start / kChunkElements, packed + row * Slot::kPitch + lane * kChunkBytes);
      }
    }
    const bool reaches_end = whole <= (lead + (kRows - 1) * stride) / kChunkElements + kChunks;
    if (reaches_end && bytes_left > 0)
      copy_tail(source + uint64_t{whole} * kChunkBytes, static_cast<int>(bytes_left % kChunkBytes),
                whole, lead, stride, packed);
  }

  // The weight's last bytes, which fill no vector, go to each row that reaches them.
  WF_DEVICE static void copy_tail(const uint8_t* tail, int bytes, uint32_t vector, uint32_t lead,
                                  uint32_t stride, int packed) {
    WF_NO_UNROLL
    for (unsigned item = isa::fresh_lane(); item < 4 * kRows; item += kWarpSize) {
      const uint32_t place = vector - (lead + item / 4 * stride) / kChunkElements;
      const int byte = static_cast<int>(item % 4 * 4);
      if (place <= kChunks)
        isa::store_shared(packed + item / 4 * Slot::kPitch + place * kChunkBytes + byte,
                          gather_word(tail + byte, bytes - byte));
    }
  }

  // The words come out with their bytes reversed, so that the first nibble is the highest.
  WF_DEVICE static void shift_row(uint32_t lead, int address) {
    constexpr int kAhead = 3;  // vectors
    Words<4> vectors[kChunks + 1];
    const auto word = [&](int i) {
      const uint32_t near = vectors[i / 4][i % 4];
      const uint32_t far = vectors[(i + 2) / 4][(i + 2) % 4];
      return (lead & 16) != 0 ? far : near;
    };
    const auto reversed = [&](int i) {
      return isa::permute_bytes(word(i), word(i + 1), (lead & 8) != 0 ? 0x4567 : 0x0123);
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
        shifted[i % 4] = isa::funnel_shift_left(reversed(i + 1), reversed(i), 4 * lead);
      isa::store_shared(address + chunk * kChunkBytes, shifted);
    }
  }
};

}  // namespace wavefit
