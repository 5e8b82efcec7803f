// Fills the slots of a 4-bit weight whose stored rows start at any nibble. Aligned vectors come as
// they are, and are then shifted in place so that each row starts its first one.
#pragma once

#include "kernels/gemm/hopper/jobs.h"
#include "kernels/nibbles.h"
#include "kernels/scales.h"

namespace wavefit {

// One of two warps, which each take half of the stored rows.
template <class T, bool ByLines>
class ShiftedFeeder {
 public:
  using Slot = ShiftedSlot<ByLines>;

  WF_DEVICE static uint32_t stride_of(const HopperParams& p) {
    return static_cast<uint32_t>(ByLines ? p.product.left.column_stride
                                         : p.product.left.row_stride);
  }

  WF_DEVICE static void feed(const HopperParams& p, const GemmTile& tile,
                             const ScaleDecoder& decode, Ring& ring, int warp) {
    const int first_row = warp * kRows;
    int64_t first = p.product.left.index(tile.batch, tile.row, tile.depth_begin) +
                    int64_t{first_row} * stride_of(p);
    WF_NO_UNROLL
    for (int k = tile.depth_begin; k < tile.depth_end; k += Slot::kDepth, ring.advance()) {
      const int rows = (ByLines ? tile.depth_end - k : tile.rows) - first_row;
      const int length = ByLines ? tile.rows : tile.depth_end - k;
      const int packed = ring.slot() + first_row * Slot::kPitch;
      const uint64_t nibble = 2 * reinterpret_cast<uintptr_t>(p.weight.packed) + first;
      const int64_t next = first + (ByLines ? int64_t{Slot::kDepth} * stride_of(p) : Slot::kDepth);
      if (tile.rows > 0) prefetch_scales(p, next);
      ring.wait_until_empty();
      if (tile.rows > 0) {
        start_copies(p, nibble, packed);
        store_scales(p, decode, first, rows, length,
                     ring.slot() + Slot::kScales + Slot::scale(first_row, 0));
        isa::commit_copies();
        isa::wait_for_copies<0>();
        isa::warp_barrier();
        shift_rows(static_cast<uint32_t>(nibble), stride_of(p), lesser(rows, kRows), packed);
      }
      release(ring.full());
      first = next;
    }
  }

 private:
  static constexpr int kRows = Slot::kRows / 2;
  static constexpr int kChunks = Slot::kChunks;
  static constexpr int kRowsAtOnce = kWarpSize / kChunks;

  // `nibble` is twice the address of the first row's start. Bytes that are not copied get a scale
  // of zero, or meet zeros of the other operand.
  WF_DEVICE static void start_copies(const HopperParams& p, uint64_t nibble, int packed) {
    const auto* source = reinterpret_cast<const uint8_t*>(nibble / kChunkElements * kChunkBytes);
    const int64_t bytes_left = p.weight.packed + p.weight.bytes() - source;
    const auto whole = static_cast<uint32_t>(clamped(bytes_left / kChunkBytes, 0, INT32_MAX));
    const uint32_t stride = stride_of(p);
    const uint32_t lead = nibble % kChunkElements;
    const uint32_t next_slot = ByLines ? Slot::kDepth / kChunkElements * stride : kChunks;
    const unsigned lane = isa::fresh_lane();
    const auto copy = [&](uint32_t vector, int address) {
      if (vector < whole) isa::copy_reading_ahead(address, source + uint64_t{vector} * kChunkBytes);
    };
    uint32_t start = lead + lane / kChunks * stride + lane % kChunks * kChunkElements;
    const int own = packed + lane / kChunks * Slot::kPitch + lane % kChunks * kChunkBytes;
    WF_UNROLL
    for (int row = 0; row < kRows; row += kRowsAtOnce, start += kRowsAtOnce * stride)
      copy(start / kChunkElements, own + row * Slot::kPitch);
    WF_UNROLL
    for (unsigned row = lane; row < lane + kRows; row += kWarpSize) {
      const uint32_t vector = (lead + row * stride) / kChunkElements;
      copy(vector + kChunks, packed + row * Slot::kPitch + kChunks * kChunkBytes);
      WF_UNROLL
      for (int end = ByLines ? 0 : 1; end < 2; ++end) {
        const uint32_t ahead = vector + next_slot + end * kChunks;
        if (ahead < whole) isa::prefetch_line(source + uint64_t{ahead} * kChunkBytes);
      }
    }
    const bool reaches_end = whole <= (lead + (kRows - 1) * stride) / kChunkElements + kChunks;
    if (reaches_end && bytes_left > 0)
      copy_tail(source + uint64_t{whole} * kChunkBytes, static_cast<int>(bytes_left % kChunkBytes),
                whole, lead, stride, packed);
  }

  // Rows reach new sectors of scales at different times, so every slot would wait for memory.
  WF_DEVICE static void prefetch_scales(const HopperParams& p, int64_t first) {
    const Weight4bit& weight = p.weight;
    int64_t element = first + int64_t{isa::fresh_lane()} * stride_of(p) + kChunks * kChunkElements;
    WF_NO_UNROLL
    for (int row = 0; row < kRows && element < weight.count; row += kWarpSize) {
      const auto block = static_cast<uint32_t>(element >> weight.block_shift);
      isa::prefetch_line(static_cast<const char*>(weight.absmax) +
                         uint64_t{block} * (weight.nested() ? 1 : 4));
      if (weight.nested()) isa::prefetch_line(weight.nested_absmax + (block >> kNestedShift));
      element += int64_t{kWarpSize} * stride_of(p);
    }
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

  // A lane takes an even chunk of the flattened weight and the one after it, which share a scale
  // unless blocks are single chunks.
  WF_DEVICE static void store_scales(const HopperParams& p, const ScaleDecoder& decode,
                                     int64_t first, int rows, int length, int scales) {
    constexpr int kRowLanes = kChunks / 2 + 1;
    constexpr int kCount = ByLines ? 6 : 5;
    const auto first_chunk = static_cast<uint32_t>(first >> kChunkShift);
    const uint32_t lead = first & (kChunkElements - 1);
    const int last_pass = p.weight.block_shift > kChunkShift ? 0 : 1;
    WF_NO_UNROLL
    for (int turn = 0; turn < 2 + 2 * last_pass; ++turn) {
      static_assert(2 * kCount * kWarpSize == kRows * kRowLanes);
      const int pass = turn / 2;
      const unsigned first_item = isa::fresh_lane() + turn % 2 * kCount * kWarpSize;
      uint32_t chunks[kCount];
      uint32_t odd_starts = 0;
      uint32_t existing = 0;
      WF_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const unsigned item = first_item + i * kWarpSize;
        const uint32_t start = lead + item / kRowLanes * stride_of(p);
        const uint32_t own = first_chunk + start / kChunkElements;
        const int place = static_cast<int>(2 * (item % kRowLanes) - own % 2) + pass;
        const bool exists =
            static_cast<int>(item / kRowLanes) < rows &&
            place * kChunkElements - static_cast<int>(start % kChunkElements) < length;
        chunks[i] = exists ? own + place : 0;
        odd_starts |= own % 2 << i;
        existing |= uint32_t{exists} << i;
      }
      StoredScale stored[kCount];
      load_scales(stored, p.weight, [&](int i) { return chunks[i]; });
      float decoded[kCount];
      decode(decoded, stored);
      WF_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const unsigned item = first_item + i * kWarpSize;
        const int place = static_cast<int>(2 * (item % kRowLanes) - (odd_starts >> i) % 2);
        const uint32_t scale =
            isa::split_in_two<T>((existing >> i) % 2 != 0 ? decoded[i] * p.scale_factor : 0.0F);
        const int address = scales + Slot::scale(item / kRowLanes, place);
        if (pass == 0 && place >= 0) isa::store_shared(address, scale);
        if (pass == last_pass && place < kChunks)
          isa::store_shared(address + Slot::kScalePitch, scale);
      }
    }
  }

  // The words come out with their bytes reversed, so that the first nibble is the highest.
  WF_DEVICE static void shift_rows(uint32_t nibble, uint32_t stride, int rows, int packed) {
    constexpr int kBatch = 2;
    const unsigned lane = isa::fresh_lane();
    int address = packed + lane / kChunks * Slot::kPitch + lane % kChunks * kChunkBytes;
    uint32_t lead = nibble + lane / kChunks * stride;
    WF_NO_UNROLL
    for (int row = 0; row < rows; row += kBatch * kRowsAtOnce) {
      Words<4> vectors[kBatch][2];
      WF_UNROLL
      for (int i = 0; i < 2 * kBatch; ++i)
        vectors[i / 2][i % 2] = isa::load_shared<Words<4>>(
            address + i / 2 * kRowsAtOnce * Slot::kPitch + i % 2 * kChunkBytes);
      isa::warp_barrier();
      WF_UNROLL
      for (const auto& pair : vectors) {
        uint32_t words[6];
        WF_UNROLL
        for (int i = 0; i < 6; ++i)
          words[i] = (lead & 16) != 0 ? pair[(i + 2) / 4][(i + 2) % 4] : pair[i / 4][i % 4];
        WF_UNROLL
        for (int i = 0; i < 5; ++i)
          words[i] = isa::permute_bytes(words[i], words[i + 1], (lead & 8) != 0 ? 0x4567 : 0x0123);
        Words<4> shifted;
        WF_UNROLL
        for (int i = 0; i < 4; ++i)
          shifted[i] = isa::funnel_shift_left(words[i + 1], words[i], 4 * lead);
        isa::store_shared(address, shifted);
        address += kRowsAtOnce * Slot::kPitch;
        lead += kRowsAtOnce * stride;
      }
    }
  }
};

}  // namespace wavefit
