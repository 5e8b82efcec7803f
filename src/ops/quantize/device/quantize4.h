// Quantises a contiguous tensor to 4 bits, with exact scales.
#pragma once

#include "ops/common/device/elements.h"
#include "ops/common/device/warp.h"
#include "ops/common/tiles.h"
#include "ops/quantize/params.h"

namespace wavefit {

// Workgroups stride over tiles of the largest block size. A thread takes 16 neighbouring elements.
template <class T>
class Quantize4 {
 public:
  using Params = Quantize4Params;
  static constexpr int kMaxThreads = QuantizeTile::kThreads;
  static constexpr int kMinResident = 4;

  WF_DEVICE static void run(const Params& p) {
    const int thread = isa::thread_x();
    const int base = isa::shared_base();
    if (thread < RoundingTable::kSize) {
      isa::store_shared(base + 4 * thread, p.rounding.thresholds[thread]);
      isa::store_shared(base + kCodesBelow + 4 * thread, p.rounding.codes_below[thread]);
      isa::store_shared(base + kCodesAbove + 4 * thread, p.rounding.codes_above[thread]);
    }
    const int64_t stride = int64_t{isa::grid_x()} * kMaxBlockSize;
    const int block_threads = (1 << p.weight.block_shift) / kElements;
    int64_t tile = int64_t{isa::workgroup_x()} * kMaxBlockSize;
    prefetch(p, tile + thread * kElements);
    prefetch(p, tile + thread * kElements + stride);
    isa::pdl_wait();
    isa::pdl_launch_dependents();

    Elements next = load(p, tile + thread * kElements);
    isa::barrier();
    double absmax_sum = 0.0;
    int finite = 0;
    WF_NO_UNROLL
    for (; tile < p.weight.count; tile += stride) {
      const int64_t first = tile + thread * kElements;
      float values[kElements];
      WF_UNROLL
      for (int i = 0; i < kElements; ++i) {
        values[i] = element_of<T>(next.vectors[i / kVectorElements<T>], i % kVectorElements<T>);
      }
      next = load(p, first + stride);
      prefetch(p, first + 2 * stride);
      const float absmax = block_absmax(values, block_threads, base + kScratch);
      if (first >= p.weight.count) continue;
      if ((thread & (block_threads - 1)) == 0) {
        isa::store(p.exact.absmax + (first >> p.weight.block_shift), absmax);
        absmax_sum += is_finite(absmax) ? absmax : 0.0F;
        finite += is_finite(absmax) ? 1 : 0;
      }
      const float multiplier = prepare_block(values, kElements, absmax);
      store(p.weight, first,
            p.weight.code == Code4::kNf4 ? encode<Code4::kNf4>(values, multiplier, base)
                                         : encode<Code4::kFp4>(values, multiplier, base));
    }
    if (p.exact.sums == nullptr) return;
    const ScaleSum total = {workgroup_sum<kWarps>(absmax_sum, base + kScratch + 4 * kWarps),
                            workgroup_sum<kWarps>(finite, base + kScratch + 12 * kWarps)};
    if (thread == 0) isa::store(p.exact.sums + isa::workgroup_x(), total);
  }

 private:
  static constexpr int kElements = QuantizeTile::kThreadElements;
  static constexpr int kWarps = kMaxThreads / kWarpSize;
  static constexpr int kCodesBelow = 4 * RoundingTable::kSize;
  static constexpr int kCodesAbove = 2 * kCodesBelow;
  static constexpr int kScratch = 3 * kCodesBelow;
  static_assert(kScratch + 20 * kWarps <= QuantizeTile::kSharedBytes);

  struct Elements {
    Words<4> vectors[kElements / kVectorElements<T>];
  };

  // One tile in registers is too little in flight to keep memory busy.
  WF_DEVICE static void prefetch(const Params& p, int64_t first) {
    if (first < p.weight.count) isa::prefetch_line(static_cast<const T*>(p.dense) + first);
  }

  // Elements past the end are zeros, which is also what an odd count's spare nibble must hold.
  WF_DEVICE static Elements load(const Params& p, int64_t first) {
    Elements elements = {};
    if (first >= p.weight.count) return elements;
    const T* source = static_cast<const T*>(p.dense) + first;
    const int length = static_cast<int>(min(p.weight.count - first, kElements));
    if (length == kElements && is_aligned(p.dense, 16)) return isa::load<Elements>(source);
    WF_UNROLL
    for (int i = 0; i < kElements; i += kVectorElements<T>) {
      elements.vectors[i / kVectorElements<T>] = gather_vector(source, 1, i, length);
    }
    return elements;
  }

  WF_DEVICE static float block_absmax(const float (&values)[kElements], int block_threads,
                                      int scratch) {
    uint32_t largest = 0;
    WF_UNROLL
    for (const float value : values) largest = max(largest, magnitude_bits(value));
    largest = warp_max(largest, block_threads);
    if (block_threads > kWarpSize) {
      const int lane = isa::thread_x() % kWarpSize;
      const int warp = isa::thread_x() / kWarpSize;
      const int block_warps = block_threads / kWarpSize;
      if (lane == 0) isa::store_shared(scratch + 4 * warp, largest);
      isa::barrier();
      largest = isa::load_shared<uint32_t>(scratch + 4 * (warp ^ (lane & (block_warps - 1))));
      largest = warp_max(largest, block_warps);
      isa::barrier();
    }
    return bit_cast<float>(largest);
  }

  template <Code4 Code>
  WF_DEVICE static Words<2> encode(const float (&values)[kElements], float multiplier, int table) {
    // Adding 2^23 rounds to an integer and leaves it in the low bits.
    constexpr float kShifter = 8388608.0F;
    Words<2> packed = {};
    WF_UNROLL
    for (int i = 0; i < kElements; ++i) {
      const float scaled = isa::rounded_product(values[i], multiplier);
      const float key = Code == Code4::kFp4 ? bit_cast<float>(magnitude_bits(scaled)) : scaled;
      const float cell =
          isa::fma(isa::saturate(isa::fma(key, 0.5F, 0.5F)), RoundingTable::kLastCell, kShifter);
      const auto entry =
          static_cast<int>(table + 4 * (bit_cast<uint32_t>(cell) - bit_cast<uint32_t>(kShifter)));
      const bool above = key > isa::load_shared<float>(entry);
      auto code = isa::load_shared<uint32_t>(entry + (above ? kCodesAbove : kCodesBelow));
      if (Code == Code4::kFp4 && scaled < 0.0F) code += kFp4SignBit;
      packed[i / 8] += code << nibble_shift(i % 8);
    }
    return packed;
  }

  WF_DEVICE static void store(const Weight4bit& weight, int64_t first, const Words<2>& packed) {
    uint8_t* target = weight.packed + first / 2;
    if (first + kElements <= weight.count && is_aligned(weight.packed, 8)) {
      isa::store(target, packed);
      return;
    }
    WF_UNROLL
    for (int i = 0; i < kElements / 2; ++i) {
      isa::store_if(first + 2 * i < weight.count, target + i,
                    static_cast<uint8_t>(packed[i / 4] >> (i % 4 * 8)));
    }
  }
};

}  // namespace wavefit
