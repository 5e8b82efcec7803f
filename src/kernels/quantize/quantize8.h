// Quantises to 8 bits, with one scale for each region of a matrix.
#pragma once

#include "kernels/eight_bit.h"
#include "kernels/elements.h"
#include "kernels/quantize/params.h"
#include "kernels/unaligned.h"
#include "kernels/warp.h"

namespace wavefit {

// A team of threads reads its region twice: for the largest magnitude, then, from the cache, to
// round it. One scale for a whole tensor takes a launch for each pass, with a region to a
// workgroup.
template <class T>
class Quantize8 {
 public:
  using Params = Quantize8Params;
  static constexpr int kMaxThreads = RegionGrid::kThreads;
  static constexpr int kMinResident = 4;

  WF_DEVICE static void run(const Params& p) {
    isa::wait_for_earlier_kernels();
    isa::let_next_kernel_start();
    const RegionGrid& grid = p.grid;
    const int64_t index = p.first_region + int64_t{isa::workgroup_x()} * grid.teams() +
                          isa::thread_x() / grid.team_threads;
    const Region region = index < grid.count ? grid.region(index) : Region{};
    const uint32_t amax = largest(p, region);
    const bool leads = isa::thread_x() % grid.team_threads == 0 && index < grid.count;
    if (p.pass == Quantize8Pass::kMeasure) {
      if (leads) isa::store(p.maxima + index, amax);
      return;
    }
    const float scale = scale_for(bit_cast<float>(amax), p.format);
    if (leads && (p.pass == Quantize8Pass::kBoth || index == 0))
      isa::store(p.scales + index, scale);
    for_each_piece(p, region, [&](int64_t offset, int length, float (&values)[kPiece]) {
      WF_UNROLL
      for (float& value : values) value /= scale;
      store_anywhere(p.out + offset, round_to_8bit(values, p.format), length);
    });
  }

 private:
  static constexpr int kPiece = RegionGrid::kPiece;

  WF_DEVICE static uint32_t largest(const Params& p, const Region& region) {
    uint32_t amax = 0;
    if (p.pass == Quantize8Pass::kRound) {
      for (int i = isa::thread_x(); i < p.grid.count; i += kMaxThreads)
        amax = greater(amax, isa::load<uint32_t>(p.maxima + i));
    } else {
      for_each_piece(p, region, [&](int64_t /*offset*/, int /*length*/, float (&values)[kPiece]) {
        WF_UNROLL
        for (const float value : values) amax = greater(amax, magnitude_bits(value));
      });
    }
    if (p.grid.team_threads <= kWarpSize) return warp_max(amax, p.grid.team_threads);
    return workgroup_max<kMaxThreads / kWarpSize>(amax, isa::shared_base());
  }

  template <class Function>
  WF_DEVICE static void for_each_piece(const Params& p, const Region& region,
                                       const Function& function) {
    const int member = isa::thread_x() % p.grid.team_threads;
    const int across = p.grid.row_threads;
    WF_NO_UNROLL
    for (int row = member / across; row < region.rows; row += p.grid.team_threads / across) {
      WF_NO_UNROLL
      for (int64_t column = member % across * kPiece; column < region.columns;
           column += across * kPiece) {
        const int64_t offset = region.offset + row * p.grid.columns + column;
        const int length = static_cast<int>(lesser(region.columns - column, kPiece));
        const uint8_t* source = p.in.begin + offset * int{sizeof(T)};
        float values[kPiece];
        if (length == kPiece && is_aligned(source, 16)) {
          load_piece<false>(values, source, length, p.in);
        } else {
          load_piece<true>(values, source, length, p.in);
        }
        function(offset, length, values);
      }
    }
  }

  template <bool Ragged>
  WF_DEVICE static void load_piece(float (&values)[kPiece], const uint8_t* source, int length,
                                   const ByteRange& readable) {
    Window<sizeof(T), Ragged> window;
    window.template load<Ragged>(source, length * sizeof(T), readable);
    WF_UNROLL
    for (int i = 0; i < kPiece; ++i) {
      const float value = element_of<T>(window[i / kVectorElements<T>], i % kVectorElements<T>);
      // Zeros past the end, by a mask: 16 comparisons would spill AMD's scalar registers.
      const uint32_t keep = Ragged ? (i - length) >> 31 : ~0U;
      values[i] = bit_cast<float>(bit_cast<uint32_t>(value) & keep);
    }
  }
};

}  // namespace wavefit
