// The 8-bit GEMM for few tokens. The weight goes from global memory straight to mma.sync.
//
// It needs few registers and no pipeline, so under PDL its workgroups start beside the kernel
// before it, and keep memory busy with prefetches until that one ends.
#pragma once

#include "formats/preshuffle.h"
#include "ops/common/prefetch.h"
#include "ops/matmul/common/device/epilogue.h"
#include "ops/matmul/common/device/widen.h"
#include "ops/matmul/gemm8/config.h"

namespace wavefit {

template <ElementType Type>
class Gemm8 {
 public:
  using Params = Gemm8Params;
  using Tile = Gemm8Tile;
  static constexpr int kMaxThreads = Tile::kMaxWarps * kWarpSize;
  static constexpr int kMinResident = 2;

  WF_DEVICE static void run(const Params& p) {
    isa::pdl_launch_dependents();
    const int row = isa::workgroup_x() * Tile::kRows;
    const auto* strip = p.mma_a.at<const uint8_t>(0, row, 0);
    WF_NO_UNROLL
    for (int byte = isa::thread_x() * kCacheLineBytes; byte < p.prefetch_bytes;
         byte += isa::thread_count() * kCacheLineBytes)
      isa::prefetch_line(strip + byte);
    if (isa::thread_x() == 0) isa::prefetch_line(p.a_encoding.scale(0, row, 0));
    isa::pdl_wait();

    // Only the first warp uses these, after the loop that hides their latency.
    const int lane = isa::thread_x() % kWarpSize;
    const int token = lane / 4;
    const int own_row = lane % 4 * kFloat4Size;
    const bool finishes = isa::thread_x() < kWarpSize && token < p.n;
    const auto token_scale = isa::load_if<float>(finishes, p.b_encoding.scale(0, token, 0));
    Float4 row_scales;
    WF_UNROLL
    for (int i = 0; i < kFloat4Size; ++i) {
      row_scales[i] =
          isa::load_if<float>(finishes, p.a_encoding.scale(0, min(row + own_row + i, p.m - 1), 0));
    }

    const Accumulators acc = multiply(p, strip);
    const int base = isa::shared_base();
    WF_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int element = (lane % 4 * 2 + i % 2) * Tile::kRows + lane / 4 + i / 2 * 8;
      isa::store_shared(base + isa::thread_x() / kWarpSize * Tile::kWarpBytes + 4 * element,
                        acc[i]);
    }
    isa::barrier();
    if (!finishes) return;

    Accumulators sums = {};
    WF_UNROLL_BY(4)
    for (int warp = 0; warp < isa::thread_count() / kWarpSize; ++warp) {
      const auto partial =
          isa::load_shared<Accumulators>(base + warp * Tile::kWarpBytes + 16 * lane);
      WF_UNROLL
      for (int i = 0; i < 4; ++i) sums[i] += partial[i];
    }
    Float4 values[1];
    WF_UNROLL
    for (int i = 0; i < kFloat4Size; ++i)
      values[0][i] =
          Epilogue::scale(static_cast<float>(sums[i]) * kFactor, row_scales[i], token_scale);
    finish_vectors<true>(values, output_at(p, row), {token, own_row, 0});
  }

 private:
  static constexpr bool kIsInt8 = Type == ElementType::kInt8;
  static constexpr float kFactor = kIsInt8 || isa::kConvertsToFp8 ? 1.0F : 256.0F * 256.0F;
  static constexpr int kStepK = 4 * preshuffle::kVectorBytes;  // a cell for each lane of a row
  static constexpr int kSteps = Tile::kBlockK / kStepK;
  using Accumulators = Vector<std::conditional_t<kIsInt8, int32_t, float>, 4>;

  // A lane holds 16 neighbours along K where the instruction expects another order. That is
  // harmless, because both operands have it.
  WF_DEVICE static Accumulators multiply(const Params& p, const uint8_t* strip) {
    const int lane = isa::thread_x() % kWarpSize;
    const bool has_token = lane / 4 < p.n;
    const uint8_t* weights = strip + lane / 4 * preshuffle::kVectorBytes;
    const auto* tokens = p.mma_b.at<const uint8_t>(0, lane / 4, 0);
    Accumulators acc = {};
    WF_NO_UNROLL
    for (int first = isa::thread_x() / kWarpSize * Tile::kBlockK; first < p.k;
         first += isa::thread_count() / kWarpSize * Tile::kBlockK) {
      Words<4> upper[kSteps];
      Words<4> lower[kSteps];
      Words<4> b[kSteps];
      WF_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const int k = first + step * kStepK + lane % 4 * preshuffle::kVectorBytes;
        const uint8_t* cell = weights + int64_t{k} * preshuffle::kCellRows;
        upper[step] = isa::load_once(k < p.k, cell);
        lower[step] = isa::load_once(k < p.k, cell + preshuffle::kCellBytes / 2);
        b[step] = isa::load_if<Words<4>>(k < p.k && has_token, tokens + k);
      }
      WF_UNROLL
      for (int step = 0; step < kSteps; ++step) add_step(acc, upper[step], lower[step], b[step]);
    }
    return acc;
  }

  WF_DEVICE static void add_step(Accumulators& acc, const Words<4>& upper, const Words<4>& lower,
                                 const Words<4>& b) {
    WF_UNROLL
    for (int i = 0; i < 4; i += kIsInt8 ? 2 : 1) {
      if constexpr (kIsInt8) {
        isa::mma_16x8x32(acc, {{upper[i], lower[i], upper[i + 1], lower[i + 1]}}, b[i], b[i + 1]);
      } else {
        const Words<2> first = to_fp16(upper[i]);
        const Words<2> second = to_fp16(lower[i]);
        const Words<2> token = to_fp16(b[i]);
        isa::mma_16x8x16<Fp16>(acc, {{first[0], second[0], first[1], second[1]}}, token[0],
                               token[1]);
      }
    }
  }

  WF_DEVICE static Words<2> to_fp16(uint32_t bytes) {
    if constexpr (isa::kConvertsToFp8) {
      return isa::e4m3_to_fp16(bytes);
    } else {
      return widen<MatrixType::kFp8>(bytes);
    }
  }

  WF_DEVICE static OutputTile output_at(const Params& p, int row) {
    GemmTile tile = {};
    tile.row = row;
    return {
        .out = tile_view(p.out, p.out_type, tile, false),
        .bias = p.bias.data == nullptr ? TileView{} : tile_view(p.bias, p.bias_type, tile, false),
        .outer = p.n,
        .inner = min(p.m - row, Tile::kRows),
        .row_major = false,
        .epilogue = p.epilogue};
  }
};

}  // namespace wavefit
