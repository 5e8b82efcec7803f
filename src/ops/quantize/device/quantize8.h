// Quantises to 8 bits, with one scale for each region of a matrix.
#pragma once

#include "ops/common/device/eight_bit.h"
#include "ops/common/device/elements.h"
#include "ops/common/device/unaligned.h"
#include "ops/common/device/warp.h"
#include "ops/quantize/params.h"

namespace wavefit {

// A team of threads goes over its region twice: for the largest magnitude, then to round it. A
// short and aligned region waits in registers, and any other in the cache. One scale for a whole
// tensor takes a launch for each pass, with a region to a workgroup. Under static scales the
// largest magnitude only tells whether a row is finite.
template <class T, bool Static>
class Quantize8 {
 public:
  using Params = Quantize8Params;
  static constexpr int kMaxThreads = RegionGrid::kThreads;
  static constexpr int kMinResident = 4;

  WF_DEVICE static void run(const Params& p) {
    const RegionGrid& grid = p.grid;
    const int64_t index = p.first_region + int64_t{isa::workgroup_x()} * grid.teams() +
                          isa::thread_x() / grid.team_threads;
    const Region region = index < grid.count ? grid.region(index) : Region{};
    const bool holds = pass_of(p) == Quantize8Pass::kBoth && grid.region_rows == 1 &&
                       grid.region_columns <= int64_t{kHeld} * kVector * grid.row_threads &&
                       grid.columns % kVector == 0 && is_aligned(p.in.begin, 16) &&
                       is_aligned(p.out, 16);
    isa::pdl_wait();
    isa::pdl_launch_dependents();
    if (holds) return quantize_held(p, region, index);

    const uint32_t amax = largest(p, region);
    if (pass_of(p) == Quantize8Pass::kMeasure) {
      if (leads(p, index)) isa::store(p.maxima + index, amax);
      return;
    }
    const float scale = scale_of(p, amax, index);
    if (leads(p, index) && (pass_of(p) == Quantize8Pass::kBoth || index == 0))
      isa::store(p.scales + index, scale);
    for_each_vector(p, region, [&](int64_t offset, int length, float (&values)[kVector]) {
      store_anywhere(p.out + offset, rounded(values, scale, p.format), length);
    });
  }

 private:
  static constexpr int kVector = RegionGrid::kVector;
  static constexpr int kHeld = sizeof(T) == 2 ? 2 : 1;  // vectors

  WF_DEVICE static Quantize8Pass pass_of(const Params& p) {
    return Static ? Quantize8Pass::kBoth : p.pass;
  }

  WF_DEVICE static float scale_of(const Params& p, uint32_t amax, int64_t index) {
    if constexpr (Static) {
      const int64_t row = index < p.grid.count && p.static_scales.per_row ? index : 0;
      return StaticScales::of_row(isa::load<float>(p.static_scales.data + row),
                                  bit_cast<float>(amax));
    } else {
      return scale_for(bit_cast<float>(amax), p.format);
    }
  }

  WF_DEVICE static bool leads(const Params& p, int64_t index) {
    return isa::thread_x() % p.grid.team_threads == 0 && index < p.grid.count;
  }

  WF_DEVICE static Words<4> rounded(float (&values)[kVector], float scale, const Format8& format) {
    WF_UNROLL
    for (float& value : values) value /= scale;
    return round_to_8bit(values, format);
  }

  WF_DEVICE static float element(const Window<sizeof(T), false>& vector, int i) {
    return element_of<T>(vector[i / kVectorElements<T>], i % kVectorElements<T>);
  }

  WF_DEVICE static void quantize_held(const Params& p, const Region& region, int64_t index) {
    const int first = isa::thread_x() % p.grid.team_threads * kVector;
    const int step = p.grid.row_threads * kVector;
    const auto length = static_cast<int>(region.columns);
    Window<sizeof(T), false> vectors[kHeld];
    WF_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      const int column = first + i * step;
      vectors[i].template load<true>(p.in.begin + (region.offset + column) * int{sizeof(T)},
                                     column < length ? kVector * sizeof(T) : 0, p.in);
    }
    uint32_t amax = 0;
    WF_UNROLL
    for (int i = 0; i < kHeld * kVector; ++i)
      amax = max(amax, magnitude_bits(element(vectors[i / kVector], i % kVector)));
    const float scale = scale_of(p, team_max(p, amax), index);
    if (leads(p, index)) isa::store(p.scales + index, scale);
    WF_NO_UNROLL
    for (int column = first; column < length; column += step, vectors[0] = vectors[kHeld - 1]) {
      float values[kVector];
      WF_UNROLL
      for (int i = 0; i < kVector; ++i) values[i] = element(vectors[0], i);
      isa::store(p.out + region.offset + column, rounded(values, scale, p.format));
    }
  }

  WF_DEVICE static uint32_t largest(const Params& p, const Region& region) {
    uint32_t amax = 0;
    if (pass_of(p) == Quantize8Pass::kRound) {
      for (int i = isa::thread_x(); i < p.grid.count; i += kMaxThreads)
        amax = max(amax, isa::load<uint32_t>(p.maxima + i));
    } else {
      for_each_vector(p, region, [&](int64_t /*offset*/, int /*length*/, float (&values)[kVector]) {
        WF_UNROLL
        for (const float value : values) amax = max(amax, magnitude_bits(value));
      });
    }
    return team_max(p, amax);
  }

  WF_DEVICE static uint32_t team_max(const Params& p, uint32_t own) {
    if (p.grid.team_threads <= kWarpSize) return warp_max(own, p.grid.team_threads);
    return workgroup_max<kMaxThreads / kWarpSize>(own, isa::shared_base());
  }

  template <class Function>
  WF_DEVICE static void for_each_vector(const Params& p, const Region& region,
                                        const Function& function) {
    const int member = isa::thread_x() % p.grid.team_threads;
    const int across = p.grid.row_threads;
    WF_NO_UNROLL
    for (int row = member / across; row < region.rows; row += p.grid.team_threads / across) {
      WF_NO_UNROLL
      for (int64_t column = member % across * kVector; column < region.columns;
           column += across * kVector) {
        const int64_t offset = region.offset + row * p.grid.columns + column;
        const int length = static_cast<int>(min(region.columns - column, kVector));
        const uint8_t* source = p.in.begin + offset * int{sizeof(T)};
        float values[kVector];
        if (length == kVector && is_aligned(source, 16)) {
          load_vector<false>(values, source, length, p.in);
        } else {
          load_vector<true>(values, source, length, p.in);
        }
        function(offset, length, values);
      }
    }
  }

  template <bool Ragged>
  WF_DEVICE static void load_vector(float (&values)[kVector], const uint8_t* source, int length,
                                    const ByteRange& readable) {
    Window<sizeof(T), Ragged> window;
    window.template load<Ragged>(source, length * sizeof(T), readable);
    WF_UNROLL
    for (int i = 0; i < kVector; ++i) {
      const float value = element_of<T>(window[i / kVectorElements<T>], i % kVectorElements<T>);
      // Zeros past the end, by a mask: 16 comparisons would spill AMD's scalar registers.
      const uint32_t keep = Ragged ? (i - length) >> 31 : ~0U;
      values[i] = bit_cast<float>(bit_cast<uint32_t>(value) & keep);
    }
  }
};

template <class T>
using DynamicQuantize8 = Quantize8<T, false>;
template <class T>
using StaticQuantize8 = Quantize8<T, true>;

}  // namespace wavefit
