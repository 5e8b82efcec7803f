// The loaders of the portable tensor-core 4-bit GEMM.
#pragma once

#include "ops/common/device/dequant.h"
#include "ops/common/device/elements.h"
#include "ops/common/device/unaligned.h"
#include "ops/matmul/gemm4/device/tile.h"
#include "ops/matmul/gemm4/mma_config.h"

namespace wavefit {

// A warp's own weights and their scales.
template <MmaTile Tile>
class MmaWeightLoader {
 public:
  static constexpr int kChunks = Tile.block_k / kChunkElements;
  static constexpr int kGroups = Tile.block_k / Tile.group_k();
  static_assert(kGroups == 4,
                "each of the four lanes that accumulate a row loads one of its scales");
  static constexpr int kLaneRows = Tile.rows / 8;

  WF_DEVICE MmaWeightLoader(const Weight4bit& weight, const Gemm4Tile& tile,
                            const WarpCoords& coords)
      : weight_(weight), tile_(tile), lane_(coords.lane), first_row_(coords.row_warp * Tile.rows) {
    WF_UNROLL
    for (int i = 0; i < kCopies; ++i) copied_rows_[i] = held(kCopyRows * i + lane_ / kChunks);
    WF_UNROLL
    for (int i = 0; i < kLaneRows; ++i) scaled_rows_[i] = held(8 * i + lane_ / 4);
  }

  WF_DEVICE void copy(int destination, int k) const {
    const unsigned chunk = lane_ % kChunks;
    const uint8_t* column = chunk_address(tile_.chunk_in_row(k + chunk * kChunkElements));
    if constexpr (Tile.is_wide()) column = isa::opaque_address(column);
    const ByteRange whole = {weight_.packed, weight_.packed + weight_.bytes()};
    WF_UNROLL
    for (int i = 0; i < kCopies; ++i) {
      const int first = kCopyRows * i;
      const uint8_t* source = column + uint64_t{copied_rows_[i]} * kChunkBytes;
      const int address = destination + staged_weight(Tile.block_k, first / 8 * 8, 0) +
                          staged_weight(Tile.block_k, first % 8 + lane_ / kChunks, chunk);
      if (Tile.ragged && source + kChunkBytes > whole.end) {  // the tensor ends inside the chunk
        isa::store_shared(address, load_clipped(source, whole));
      } else {
        isa::copy_async(address, source);
      }
    }
  }

  WF_DEVICE void load_scales(GroupScales::Stored (&scales)[kLaneRows], int k) const {
    const uint32_t column = tile_.chunk_in_row(k + lane_ % 4 * Tile.group_k());
    GroupScales::load(scales, weight_, [&](int i) { return scaled_rows_[i] + column; });
  }

  // Prefetches one K block into L2.
  WF_DEVICE void prefetch(int k) const {
    static_assert(Tile.rows == kWarpSize);
    isa::prefetch_line(
        chunk_address(tile_.first_chunk(first_row_ + lane_) + tile_.chunk_in_row(k)));
  }

 private:
  static constexpr int kCopyRows = kWarpSize / kChunks;
  static constexpr int kCopies = Tile.rows / kCopyRows;

  // A row's first chunk, which the compiler would otherwise work out again in every K block.
  [[nodiscard]] WF_DEVICE uint32_t held(int row) const {
    const uint32_t chunk = tile_.first_chunk(first_row_ + row);
    return Tile.is_wide() ? isa::opaque(chunk) : chunk;
  }

  [[nodiscard]] WF_DEVICE const uint8_t* chunk_address(uint32_t chunk) const {
    return weight_.packed + uint64_t{chunk} * kChunkBytes;
  }

  const Weight4bit& weight_;
  const Gemm4Tile& tile_;
  unsigned lane_;
  int first_row_;
  uint32_t copied_rows_[kCopies];
  uint32_t scaled_rows_[kLaneRows];
};

// A slice's activations, which its warps load together.
template <class T, MmaTile Tile>
class MmaActivationLoader {
 public:
  WF_DEVICE MmaActivationLoader(const Gemm4TileParams& p, const Gemm4Tile& tile,
                                const WarpCoords& coords)
      : p_(p),
        tile_(tile),
        vector_(coords.lane % kVectors),
        first_token_(coords.row_warp * kWarpTokens + coords.lane / kVectors),
        token_step_(p.schedule.warps.row_warps * kWarpTokens),
        first_row_(p.a.at<T>(tile.first_token + first_token_, 0)),
        row_step_(token_step_ * p.a.row_stride) {}

  WF_DEVICE void copy(int destination, int k) const {
    const int column = k + vector_ * 8 - tile_.row_class.offset();
    const bool aligned =
        !Tile.ragged || (p_.vector_activations && tile_.row_class.offset() % 8 == 0);
    if constexpr (Tile.is_wide()) {
      copy_whole_tile(destination, first_row_ + column, column < p_.k ? tile_.tokens : 0);
    } else if (aligned && column >= 0 && column + 8 <= p_.k) {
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
  static constexpr int kVectors = Tile.block_k / 8;
  static constexpr int kWarpTokens = kWarpSize / kVectors;

  // Zeros follow the `present` tokens. A turn takes several, since a branch costs more than a copy.
  WF_DEVICE void copy_whole_tile(int destination, const T* source, int present) const {
    constexpr int kTogether = min(ceil_div(Tile.tokens, Tile.max_warps - 1), 5);
    WF_NO_UNROLL
    for (int token = first_token_; token < Tile.tokens;) {
      WF_UNROLL
      for (int i = 0; i < kTogether; ++i, token += token_step_, source += row_step_) {
        if (token >= Tile.tokens) continue;
        isa::copy_async_if(token < present,
                           destination + staged_activations(Tile.block_k, token, vector_), source);
      }
    }
  }

  template <class Function>
  WF_DEVICE void for_each_row(int destination, const Function& function) const {
    const T* row = first_row_;
    WF_NO_UNROLL
    for (int token = first_token_; token < tile_.tokens; token += token_step_, row += row_step_) {
      function(destination + staged_activations(Tile.block_k, token, vector_), row);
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
