// A warp's share of a product with a 16-bit or 8-bit weight, plain or preshuffled. An 8-bit weight
// is widened, so the tokens are not rounded. Other warps hide its loads.
#pragma once

#include "formats/preshuffle.h"
#include "ops/fused/moe/device/direct_loop.h"
#include "ops/fused/moe/few_tokens_params.h"
#include "ops/matmul/common/device/widen.h"

namespace wavefit::moe {

template <class T, Layout L>
class VectorLoop : public WarpLoop<8> {
 public:
  WF_DEVICE static void run(const PackedParams& p, const PackedWork& work, int memory) {
    VectorLoop loop(p, work);
    WF_NO_UNROLL
    for (int k = work.first_block * kBlockK; k < p.matmul.k; k += p.slices * kBlockK)
      loop.add_block(p, work, k);
    loop.store(memory);
  }

 private:
  static constexpr int kElementBytes = L == Layout::kDense ? 2 : 1;
  static constexpr int kVectorK = preshuffle::kVectorBytes / kElementBytes;
  static constexpr int kStepK = 4 * kVectorK;  // a vector for each lane of a row
  static constexpr int kSteps = 4;
  static constexpr int kBlockK = kSteps * kStepK;
  static constexpr int kScaleSteps = kScaleBlock / kStepK;
  static constexpr float kFactor = L == Layout::kE4m3 && !isa::kConvertsToFp8 ? 256.0F : 1.0F;

  WF_DEVICE VectorLoop(const PackedParams& p, const PackedWork& work)
      : lane_(isa::thread_x()),
        k_(p.matmul.k),
        token_(token_at<T>(p, work, lane_ / 4)),
        stride_(p.a_encoding.preshuffled ? preshuffle::kCellBytes : preshuffle::kVectorBytes) {
    WF_UNROLL
    for (int i = 0; i < kLaneRows; ++i) {
      const int row = lane_row(work, i);
      const int in_cell = p.a_encoding.preshuffled ? row % preshuffle::kCellRows : 0;
      rows_[i] = static_cast<const uint8_t*>(p.matmul.mma_a.data) +
                 kElementBytes * p.matmul.mma_a.index(work.batch, row - in_cell, 0) +
                 preshuffle::kVectorBytes * in_cell;
    }
  }

  // Past K, `pairs` must be finite.
  WF_DEVICE void add(StripSums& sums, const Words<4> (&pairs)[kLaneRows], int k) const {
    multiply<T>(sums, pairs, isa::load_if<Words<4>>(k < k_, token_ + k));
  }

  WF_DEVICE void store(int memory) const {
    WF_UNROLL
    for (int strip = 0; strip < StripTile::kStrips; ++strip) {
      const Vector<float, 4> sums[] = {acc_[strip]};
      store_strip(sums, {{1.0F, 1.0F}}, strip, lane_, memory);
    }
  }

  WF_DEVICE void add_block(const PackedParams& p, const PackedWork& work, int first) {
    const int own = first + lane_ % 4 * kVectorK;
    Words<4> vectors[kSteps][kLaneRows];
    WF_UNROLL
    for (int i = 0; i < kSteps * kLaneRows; ++i) {
      const int k = own + i % kSteps * kStepK;
      vectors[i % kSteps][i / kSteps] = isa::load_once_reading_ahead(
          k < p.matmul.k, rows_[i / kSteps] + static_cast<unsigned>(k) / kVectorK * stride_);
    }
    isa::pdl_wait();
    if constexpr (L == Layout::kDense) {
      WF_UNROLL
      for (int step = 0; step < kSteps; ++step) add(acc_, vectors[step], own + step * kStepK);
    } else {
      WF_UNROLL
      for (int step = 0; step < kSteps; step += kScaleSteps) {
        const int block = min(first + step * kStepK, p.matmul.k - 1) / kScaleBlock;
        float scales[kLaneRows];
        WF_UNROLL
        for (int i = 0; i < kLaneRows; ++i)
          scales[i] =
              kFactor * isa::load<float>(p.a_encoding.scale(work.batch, lane_row(work, i), block));
        add_scale_block(vectors + step, scales, own + step * kStepK);
      }
    }
  }

  WF_DEVICE void add_scale_block(const Words<4> (*vectors)[kLaneRows],
                                 const float (&scales)[kLaneRows], int k) {
    StripSums sums = {};
    WF_UNROLL
    for (int octet = 0; octet < 2 * kScaleSteps; ++octet) {
      Words<4> pairs[kLaneRows];
      WF_UNROLL
      for (int i = 0; i < kLaneRows; ++i) {
        const Words<2> low = widened(vectors[octet / 2][i][octet % 2 * 2]);
        const Words<2> high = widened(vectors[octet / 2][i][octet % 2 * 2 + 1]);
        pairs[i] = {{low[0], low[1], high[0], high[1]}};
      }
      add(sums, pairs, k + octet / 2 * kStepK + octet % 2 * 8);
    }
    add_scaled(acc_, sums, scales);
  }

  // Four elements, exactly.
  WF_DEVICE static Words<2> widened(uint32_t bytes) {
    if constexpr (L == Layout::kInt8) {
      // With its sign flipped, a byte goes to the low end of the mantissa of 2^23.
      const auto value = [&](int i) {
        return bit_cast<float>(isa::permute_bytes(bytes ^ 0x80808080U, 0x4B000000U, 0x7650 + i)) -
               (0x1p23F + 128);
      };
      return {{isa::round_pair<T>(value(0), value(1)), isa::round_pair<T>(value(2), value(3))}};
    } else if constexpr (isa::kConvertsToFp8) {
      return from_fp16(isa::e4m3_to_fp16(bytes));
    } else {
      return from_fp16(widen<MatrixType::kFp8>(bytes));
    }
  }

  WF_DEVICE static Words<2> from_fp16(Words<2> pairs) {
    if constexpr (std::is_same_v<T, Bf16>) {
      WF_UNROLL
      for (uint32_t& pair : pairs.items) {
        const float low = isa::to_float(Fp16{static_cast<uint16_t>(pair)});
        const float high = isa::to_float(Fp16{static_cast<uint16_t>(pair >> 16)});
        pair = isa::permute_bytes(bit_cast<uint32_t>(low), bit_cast<uint32_t>(high), 0x7632);
      }
    }
    return pairs;
  }

  int lane_;
  int k_;
  const T* token_;
  unsigned stride_;  // from one vector of a row to the next
  const uint8_t* rows_[kLaneRows];
  StripSums acc_ = {};
};

}  // namespace wavefit::moe
