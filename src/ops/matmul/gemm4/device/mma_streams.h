// Brings weights, scales and activations to the warps of the portable tensor-core 4-bit GEMM.
#pragma once

#include "ops/common/device/dequant.h"
#include "ops/common/device/elements.h"
#include "ops/common/device/unaligned.h"
#include "ops/matmul/gemm4/device/tile.h"
#include "ops/matmul/gemm4/mma_config.h"

namespace wavefit {

// A warp's own weights and their scales.
template <MmaTile Tile>
class MmaWeightStream {
 public:
  static constexpr int kChunks = Tile.depth / kChunkElements;
  static constexpr int kSpans = Tile.depth / Tile.span();
  static_assert(kSpans == 4,
                "each of the four lanes that hold a row's sums loads one of its scales");
  static constexpr int kOctets = Tile.rows / 8;

  WF_DEVICE MmaWeightStream(const Weight4bit& weight, const Gemm4Tile& tile, const WarpPlace& place)
      : weight_(weight), tile_(tile), lane_(place.lane), first_row_(place.row_warp * Tile.rows) {}

  WF_DEVICE void copy(int destination, int k) const {
    const unsigned chunk = lane_ % kChunks;
    const uint32_t column = tile_.chunk_in_row(k + chunk * kChunkElements);
    const ByteRange whole = {weight_.packed, weight_.packed + weight_.bytes()};
    WF_UNROLL
    for (int first = 0; first < Tile.rows; first += kWarpSize / kChunks) {
      const unsigned row = first + lane_ / kChunks;
      const uint8_t* source = chunk_address(row, column);
      const int address = destination + staged_weight(Tile.depth, first / 8 * 8, 0) +
                          staged_weight(Tile.depth, first % 8 + lane_ / kChunks, chunk);
      if (Tile.ragged && source + kChunkBytes > whole.end) {  // the tensor ends inside the chunk
        isa::store_shared(address, load_clipped(source, whole));
      } else {
        isa::copy_async(address, source);
      }
    }
  }

  WF_DEVICE void load_scales(GroupScales::Stored (&scales)[kOctets], int k) const {
    const uint32_t column = tile_.chunk_in_row(k + lane_ % 4 * Tile.span());
    GroupScales::load(scales, weight_, [&](int octet) {
      return tile_.first_chunk(first_row_ + 8 * octet + lane_ / 4) + column;
    });
  }

  // Asks L2 for one step.
  WF_DEVICE void prefetch(int k) const {
    static_assert(Tile.rows == kWarpSize);
    isa::prefetch_line(chunk_address(lane_, tile_.chunk_in_row(k)));
  }

 private:
  [[nodiscard]] WF_DEVICE const uint8_t* chunk_address(int row, uint32_t column) const {
    return weight_.packed + uint64_t{tile_.first_chunk(first_row_ + row) + column} * kChunkBytes;
  }

  const Weight4bit& weight_;
  const Gemm4Tile& tile_;
  unsigned lane_;
  int first_row_;
};

// A slice's activations, whose copying its warps share.
template <class T, MmaTile Tile>
class MmaActivationStream {
 public:
  WF_DEVICE MmaActivationStream(const Gemm4TileParams& p, const Gemm4Tile& tile,
                                const WarpPlace& place)
      : p_(p),
        tile_(tile),
        vector_(place.lane % kVectors),
        first_token_(place.row_warp * kWarpTokens + place.lane / kVectors),
        token_step_(p.schedule.warps.row_warps * kWarpTokens),
        first_row_(p.a.at<T>(tile.first_token + first_token_, 0)),
        row_step_(token_step_ * p.a.row_stride) {}

  WF_DEVICE void copy(int destination, int k) const {
    const int column = k + vector_ * 8 - tile_.phase.lead();
    const bool aligned = !Tile.ragged || (p_.vector_activations && tile_.phase.lead() % 8 == 0);
    if (aligned && column >= 0 && column + 8 <= p_.k) {
      for_each_row(destination,
                   [&](int address, const T* row) { isa::copy_async(address, row + column); });
    } else {
      for_each_row(destination, [&](int address, const T* row) {
        isa::store_shared(address, Tile.ragged
                                       ? gather_vector(row, p_.a.column_stride, column, p_.k)
                                       : Words<4>{});
      });
    }
  }

 private:
  static constexpr int kVectors = Tile.depth / 8;
  static constexpr int kWarpTokens = kWarpSize / kVectors;

  template <class Function>
  WF_DEVICE void for_each_row(int destination, const Function& function) const {
    const T* row = first_row_;
    WF_NO_UNROLL
    for (int token = first_token_; token < tile_.tokens; token += token_step_, row += row_step_) {
      function(destination + staged_activations(Tile.depth, token, vector_), row);
    }
  }

  const Gemm4TileParams& p_;
  const Gemm4Tile& tile_;
  int vector_;
  int first_token_;
  int token_step_;
  const T* first_row_;
  int64_t row_step_;
};

}  // namespace wavefit
