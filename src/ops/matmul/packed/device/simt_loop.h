// A warp's share of a small-M GEMM in plain multiply-adds, for any format and any activations. A
// row's four lanes take its octets in turn.
#pragma once

#include "ops/common/device/packed_dequant.h"
#include "ops/matmul/packed/device/kernel.h"

namespace wavefit {

template <class T>
struct PackedSimtLoop : WarpLoop<StripTile::kSimtTokens> {
  WF_DEVICE static void run(const PackedParams& p, const PackedWork& work, int accumulators) {
    isa::pdl_wait();
    const int lane = isa::thread_x();
    WF_NO_UNROLL
    for (int row = lane / 4; row < StripTile::kRows; row += 8) {
      const bool is_first = row < packed::kStripRows;
      const PackedWeight& weight = *(is_first ? work.weights[0] : work.weights[1]);
      const int64_t strip = is_first ? work.strips[0] : work.strips[1];
      float acc[kTokens] = {};
      WF_NO_UNROLL
      for (int block = work.first_block; block < work.end_block; block += p.slices) {
        add_block(acc, p, work, weight,
                  (strip * packed::kStripRows + row % packed::kStripRows) << kPackedRowShift,
                  block * packed::kBlockK + lane % 4 * packed::kOctet);
      }
      WF_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        acc[t] += isa::shuffle_xor(acc[t], 1);
        acc[t] += isa::shuffle_xor(acc[t], 2);
        if (lane % 4 == 0)
          isa::store_shared(accumulators + t * StripTile::kTokenBytes + 4 * row, acc[t]);
      }
    }
  }

 private:
  static constexpr int kStep = 4 * packed::kOctet;
  static constexpr int kOctets = packed::kBlockK / kStep;  // of a lane in a K block

  // Each K block is accumulated apart, which keeps the error of a long K small.
  WF_DEVICE static void add_block(float (&acc)[kTokens], const PackedParams& p,
                                  const PackedWork& work, const PackedWeight& weight, int64_t row,
                                  int first) {
    // Rows are padded to whole K blocks, so all the loads can be in flight at once.
    PackedDequant::Fetched fetched[kOctets];
    WF_UNROLL
    for (int octet = 0; octet < kOctets; ++octet)
      fetched[octet] = PackedDequant::fetch(weight, row + first + octet * kStep);
    float sums[kTokens] = {};
    WF_UNROLL
    for (int octet = 0; octet < kOctets; ++octet) {
      const int k = first + octet * kStep;
      if (k >= p.matmul.k) break;
      float values[packed::kOctet];
      PackedDequant::decode(values, fetched[octet], weight, row + k);
      WF_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        if (t >= work.tokens) break;
        const T* tokens = p.matmul.mma_b.at<const T>(work.batch, work.first_token + t, 0) + k;
        WF_UNROLL
        for (int i = 0; i < packed::kOctet; i += kVectorElements<T>) {
          const auto vector = isa::load<Words<4>>(tokens + i);
          WF_UNROLL
          for (int j = 0; j < kVectorElements<T>; ++j)
            sums[t] = isa::fma(values[i + j], element_of<T>(vector, j), sums[t]);
        }
      }
    }
    WF_UNROLL
    for (int t = 0; t < kTokens; ++t) acc[t] += sums[t];
  }
};

template <class T>
using PackedSimtKernel = PackedGemm<PackedSimtLoop<T>>;

}  // namespace wavefit
