// Loads an 8-bit mma_a by TMA. A second producer warp ends each stage with its block scales. That
// warp shares a warp scheduler with two consumers, so each of its instructions delays them.
#pragma once

#include "ops/matmul/hopper/device/kernel.h"

namespace wavefit {

// Scales that vary by row go straight to shared memory, and the consumers multiply them.
struct RowScaleProducer {
  static constexpr int kArrivals = kWarpSize;

  WF_DEVICE static void load_tile(const HopperParams& p, const GemmTile& tile, Pipeline& pipeline) {
    const int lane = isa::pinned(isa::fresh_lane());
    const int block = tile.k_begin >> kScaleBlockShift;
    const int column = lane * HopperTile::kWidthStep;
    const float* of_row = p.a_encoding.scale(tile.batch, tile.row + lane, block);
    const float* of_column = p.b_encoding.scale(tile.batch, tile.column + column, block);
    const int own = p.shape.scales_in_stage() + RowScaleStage::row(lane);
    WF_NO_UNROLL
    for (int k_block = k_blocks_of(p.shape, tile); k_block > 0; --k_block, pipeline.advance()) {
      pipeline.wait_until_empty();
      WF_UNROLL
      for (int row = 0; row < HopperTile::kBlockM; row += kWarpSize) {
        isa::copy_word_if(lane + row < tile.rows, pipeline.stage() + own + RowScaleStage::row(row),
                          of_row + row * p.a_encoding.scales.row_stride);
      }
      isa::copy_word_if(
          column < tile.columns,
          pipeline.stage() + p.shape.scales_in_stage() + RowScaleStage::column(column), of_column);
      isa::arrive_after_copies(pipeline.full());
      of_row += p.a_encoding.scales.column_stride;
      of_column += p.b_encoding.scales.column_stride;
    }
  }
};

struct TileScaleProducer {
  static constexpr int kArrivals = 1;

  WF_DEVICE static void load_tile(const HopperParams& p, const GemmTile& tile, Pipeline& pipeline) {
    const bool copies = isa::fresh_lane() == 0;
    const float* scale = p.a_encoding.scale(tile.batch, tile.row, tile.k_begin >> kScaleBlockShift);
    WF_NO_UNROLL
    for (int k_block = k_blocks_of(p.shape, tile); k_block > 0; --k_block, pipeline.advance()) {
      pipeline.wait_until_empty();
      isa::copy_word_if(copies && tile.rows > 0, pipeline.stage() + p.shape.scales_in_stage(),
                        scale);
      if (copies) isa::arrive_after_copies(pipeline.full());
      isa::warp_barrier();
      scale += p.a_encoding.scales.column_stride;
    }
  }
};

// Where they vary by column, the stage gets each column's combined scale.
template <int MaxWidth>
class ColumnScaleProducer {
 public:
  static constexpr int kArrivals = 1;

  // A load takes longer than a K block, so the scales are double-buffered in registers.
  WF_DEVICE static void load_tile(const HopperParams& p, const GemmTile& tile, Pipeline& pipeline) {
    const int lane = isa::pinned(isa::fresh_lane());
    const int block = tile.k_begin >> kScaleBlockShift;
    const float* mma_a = p.a_encoding.scale(tile.batch, tile.row, block);
    const float* mma_b = p.b_encoding.scale(tile.batch, tile.column + lane, block);
    const int k_blocks = k_blocks_of(p.shape, tile);
    const auto load = [&](KBlock(&batch)[kKBlocks], int first) {
      WF_UNROLL
      for (int i = 0; i < kKBlocks; ++i) {
        if (first + i >= k_blocks) break;
        if (tile.rows > 0) batch[i].of_rows = isa::load<float>(mma_a);
        batch[i].load_columns(p, mma_b, tile.columns - lane);
        mma_a += p.a_encoding.scales.column_stride;
        mma_b += p.b_encoding.scales.column_stride;
      }
    };
    const auto store = [&](const KBlock(&batch)[kKBlocks], int first) {
      WF_UNROLL
      for (int i = 0; i < kKBlocks; ++i, pipeline.advance()) {
        if (first + i >= k_blocks) break;
        pipeline.wait_until_empty();
        batch[i].store(pipeline.stage() + p.shape.scales_in_stage() + 4 * lane);
        isa::warp_barrier();
        if (lane == 0) isa::arrive(pipeline.full());
      }
    };
    KBlock even[kKBlocks] = {};
    KBlock odd[kKBlocks] = {};
    load(even, 0);
    WF_NO_UNROLL
    for (int first = 0; first < k_blocks; first += 2 * kKBlocks) {
      load(odd, first + kKBlocks);
      store(even, first);
      load(even, first + 2 * kKBlocks);
      store(odd, first + kKBlocks);
    }
  }

 private:
  static constexpr int kKBlocks = MaxWidth == HopperTile::kWide ? 1 : 4;
  static constexpr int kPerLane = MaxWidth / kWarpSize;

  // One lane's part. Its columns lie a warp apart.
  struct KBlock {
    float of_rows;
    float of_columns[kPerLane];

    WF_DEVICE void load_columns(const HopperParams& p, const float* source, int columns) {
      WF_UNROLL
      for (int i = 0; i < kPerLane; ++i, source += kWarpSize * p.b_encoding.scales.row_stride) {
        if (i * kWarpSize < columns) of_columns[i] = isa::load<float>(source);
      }
    }

    WF_DEVICE void store(int address) const {
      WF_UNROLL
      for (int i = 0; i < kPerLane; ++i)
        isa::store_shared(address + 4 * i * kWarpSize, of_columns[i] * of_rows);
    }
  };
};

template <ElementType TypeA, ElementType TypeB, bool Promotes>
struct EightBit : isa::BytePair<TypeA, TypeB> {
  static constexpr bool kPromotes = Promotes;
};

template <class T, bool MnMajor, bool Narrow>
class ScaledLoaderA : public TmaLoaderA<T, MnMajor, Narrow> {
 public:
  static constexpr int kProducerWarps = T::kPromotes ? 2 : 1;
  using TmaLoaderA<T, MnMajor, Narrow>::TmaLoaderA;

  WF_DEVICE static int arrivals(const HopperParams& p) {
    if (p.shape.block_scales == BlockScales::kNone) return 1;
    if (p.shape.block_scales == BlockScales::kByTile) return 1 + TileScaleProducer::kArrivals;
    return 1 + (p.shape.block_scales == BlockScales::kByColumn ? Columns::kArrivals
                                                               : RowScaleProducer::kArrivals);
  }

  WF_DEVICE static void produce(const HopperParams& p, int base, const GemmTile& first_tile,
                                int thread) {
    if (!T::kPromotes || isa::uniform(thread / kWarpSize) == 0)
      return TmaLoaderA<T, MnMajor, Narrow>::produce(p, base, first_tile, thread);
    Pipeline pipeline = a_pipeline(p.shape, base);
    for_each_work_tile(base, first_tile, [&](const GemmTile& tile) {
      if (p.shape.block_scales == BlockScales::kByColumn) {
        Columns::load_tile(p, tile, pipeline);
      } else if (p.shape.block_scales == BlockScales::kByTile) {
        TileScaleProducer::load_tile(p, tile, pipeline);
      } else if (p.shape.block_scales != BlockScales::kNone) {
        RowScaleProducer::load_tile(p, tile, pipeline);
      }
    });
    isa::commit_copies();
    isa::wait_for_copies<0>();
  }

 private:
  using Columns = ColumnScaleProducer<Narrow ? HopperTile::kNarrow : HopperTile::kWide>;
};

template <HopperVariant V>
using Hopper8BitKernel = HopperGemm<EightBit<V.mma_a, V.mma_b, V.promotes>,
                                    V.narrow ? HopperTile::kNarrow : HopperTile::kWide,
                                    ScaledLoaderA, false, false, V.gated>;

}  // namespace wavefit
