// A left operand whose stored rows start anywhere, which the copy engine cannot read. Aligned
// vectors come into shared memory as they are, and the consumers shift them into registers.
#pragma once

#include "kernels/elements.h"
#include "kernels/gemm/hopper/jobs.h"

namespace wavefit {

// Stored rows run along the depth, or along the lines if `ByLines`. Rows eight apart start at the
// same place in a vector, so each lane has one shift.
template <class T, bool ByLines>
class RealignedLeft {
 public:
  static constexpr int kFeederWarps = 2;
  static constexpr int kSlotSteps = 1;
  static constexpr bool kHasMap = false;
  using Slice = Words<4>;

  WF_DEVICE static int arrivals(const HopperParams& /*p*/) { return kFeederWarps * kWarpSize; }

  WF_DEVICE static void feed(const HopperParams& p, int base, const GemmTile& foreseen,
                             int thread) {
    Ring ring = left_ring(p.shape, base);
    for_each_job(base, foreseen, [&](const GemmTile& tile) {
      WF_NO_UNROLL
      for (int k = tile.depth_begin; k < tile.depth_end; k += HopperTile::kDepth, ring.advance()) {
        ring.wait_until_empty();
        if (tile.rows > 0) start_copies(p, tile, k, ring.slot(), thread);
        isa::arrive_after_copies(ring.full());
      }
    });
    isa::commit_copies();
    isa::wait_for_copies<0>();
  }

  WF_DEVICE RealignedLeft(const HopperParams& /*p*/, int /*base*/, int warp) : warp_(warp) {}

  WF_DEVICE void start(const HopperParams& p, const GemmTile& tile) {
    const unsigned lane = static_cast<unsigned>(isa::thread_x()) % kWarpSize;
    const unsigned shift =
        reinterpret_cast<uintptr_t>(stored_row(p, tile, tile.depth_begin, lane / 4)) % 16;
    offset_ =
        lane / 4 * kPitch + warp_ * (ByLines ? 32 : 16 * kPitch) + lane % 4 * 4 + shift / 4 * 4;
    shift_bits_ = shift % 4 * 8;
  }

  template <int Count>
  WF_DEVICE void read(Slice (&slices)[Count], int slot, int /*step*/, int first_slice) const {
    WF_UNROLL
    for (int i = 0; i < 4 * Count; ++i) {
      const int line_octet = i % 2;
      const int depth_octet = 2 * first_slice + i / 2;
      const int address = slot + offset_ +
                          (ByLines ? depth_octet * 8 * kPitch + line_octet * 16
                                   : line_octet * 8 * kPitch + depth_octet * 16);
      const uint32_t pair = isa::funnel_shift(isa::load_shared<uint32_t>(address),
                                              isa::load_shared<uint32_t>(address + 4), shift_bits_);
      slices[i / 4][i % 4] = ByLines ? isa::transpose_matrix(pair) : pair;
    }
  }

 private:
  static constexpr int kRows = ByLines ? HopperTile::kDepth : HopperTile::kRows;
  static constexpr int kLength = ByLines ? HopperTile::kRows : HopperTile::kDepth;
  static constexpr int kRowLanes = kLength / 8;
  static constexpr int kPitch = 2 * kLength + 16;
  static_assert(kRows * kPitch <= RealignedSlot::kBytes);

  WF_DEVICE static int64_t stride_of(const HopperParams& p) {
    return ByLines ? p.product.left.column_stride : p.product.left.row_stride;
  }

  WF_DEVICE static const T* stored_row(const HopperParams& p, const GemmTile& tile, int k,
                                       int row) {
    return p.product.left.at<T>(tile.batch, tile.row, k) + row * stride_of(p);
  }

  // Neighbouring lanes copy a row's leading vectors, and then each lane the last one of some rows.
  WF_DEVICE static void start_copies(const HopperParams& p, const GemmTile& tile, int k, int slot,
                                     unsigned thread) {
    constexpr int kThreads = kFeederWarps * kWarpSize;
    copy_vectors<8>(p, tile, k, slot, thread / kRowLanes, thread % kRowLanes);
    if constexpr (kThreads / kRowLanes < 8)
      copy_vectors<8>(p, tile, k, slot, thread / kRowLanes + 4, thread % kRowLanes);
    copy_vectors<kThreads>(p, tile, k, slot, thread, kRowLanes);
  }

  // Copies one vector of every `RowStep`-th row. Zeros stand for whatever lies past the tile.
  template <int RowStep>
  WF_DEVICE static void copy_vectors(const HopperParams& p, const GemmTile& tile, int k, int slot,
                                     int first_row, int vector) {
    const int rows = (ByLines ? tile.depth_end - k : tile.rows) - first_row;
    const int length = lesser(ByLines ? tile.rows : tile.depth_end - k, kLength);
    const auto* start = reinterpret_cast<const char*>(stored_row(p, tile, k, first_row));
    const int shift = static_cast<int>(reinterpret_cast<uintptr_t>(start) % 16);
    const int bytes = clamped(2 * length + shift - 16 * vector, 0, 16);
    const char* source = start - shift + 16 * vector;
    const int address = slot + first_row * kPitch + 16 * vector;
    // compute-sanitizer takes a partial copy for a whole one, so the operand's last goes by
    // elements.
    const Product& product = p.product;
    const auto* end = reinterpret_cast<const char*>(
        product.left.at<T>(tile.batch, product.rows - 1, product.depth - 1) + 1);
    if (bytes % 16 == 0 || source + 2 * (lesser(rows, kRows) - 1) * stride_of(p) + 16 <= end) {
      WF_UNROLL
      for (int row = 0; row < kRows; row += RowStep, source += 2 * RowStep * stride_of(p))
        isa::copy_start_async(address + row * kPitch, source, row < rows ? bytes : 0);
      return;
    }
    WF_NO_UNROLL
    for (int row = 0; row < kRows; row += RowStep, source += 2 * RowStep * stride_of(p)) {
      const auto* elements = reinterpret_cast<const uint16_t*>(source);
      if (row >= rows || bytes == 0 || source + 16 <= end) {
        isa::copy_start_async(address + row * kPitch, source, row < rows ? bytes : 0);
      } else {
        isa::store_shared(address + row * kPitch, gather_vector(elements, 1, 0, bytes / 2));
        isa::order_before_arrival();
      }
    }
  }

  int warp_;
  int offset_ = 0;
  unsigned shift_bits_ = 0;
};

}  // namespace wavefit
