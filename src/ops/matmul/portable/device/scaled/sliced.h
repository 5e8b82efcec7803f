// The 8-bit GEMM for few tokens on CDNA. Its tiles are narrow enough to fill the card with no
// split-K, and deep instead: a workgroup's waves take K blocks in turn, and add their sums at the
// end. No two waves need the same tokens, so both operands go straight into registers.
#pragma once

#include "ops/matmul/common/device/epilogue.h"
#include "ops/matmul/portable/device/find_tile.h"
#include "ops/matmul/portable/device/scaled/block_scales.h"
#include "ops/matmul/portable/device/scaled/vector_loader.h"

namespace wavefit {
namespace scaled {

// One wave's K blocks. As in the scaled loop, K is walked from its end, and rows past a tile's edge
// repeat its last one.
template <ScaledShape S>
class Slice {
 public:
  WF_DEVICE static void run(WaveAccumulators<S>& acc, const GemmParams& p, const GemmTile& tile,
                            int wave, int lane) {
    const int left = static_cast<int>(ceil_div<unsigned>(tile.k_end, kBlockK)) - wave;
    if (left <= 0) return;
    int blocks = isa::opaque_uniform(ceil_div<unsigned>(left, S.waves));
    Slice slice(p, tile, lane, (left - 1) * kBlockK);
    WF_NO_UNROLL
    for (; blocks >= 2; blocks -= 2) {
      WF_UNROLL
      for (int i = 0; i < 2; ++i) {
        slice.load(slice.stages_[1 - i], i == 0 || blocks > 2);
        multiply(acc, slice.stages_[i]);
      }
    }
    if (blocks == 1) multiply(acc, slice.stages_[0]);
  }

 private:
  static constexpr int kBlockK = S.block_k();
  static constexpr int kRows = ScaledShape::kFragmentRows;
  static constexpr int kFragmentsM = WaveAccumulators<S>::kFragmentsM;
  static constexpr int kFragmentsN = WaveAccumulators<S>::kFragmentsN;
  static constexpr bool kHasBlocks = S.variant.has_blocks;
  static_assert(kBlockK == kScaleBlock);

  template <int Fragments>
  using Loader = VectorLoader<1, Fragments, S.vectors(), S.access_vectors()>;

  struct Stage {
    Loader<kFragmentsM>::KBlock weights;
    Loader<kFragmentsN>::KBlock tokens;
    float weight_scale;
    float token_scales[kFragmentsN];
  };

  // Loads the K block that starts at `k`.
  WF_DEVICE Slice(const GemmParams& p, const GemmTile& tile, int lane, int k)
      : weights_(p.matmul.mma_a, p.a_encoding.preshuffled, tile.batch, k, lane / kRows,
                 [&](int i) { return tile.row + min(kRows * i + lane % kRows, tile.rows - 1); }),
        tokens_(p.matmul.mma_b, false, tile.batch, k, lane / kRows,
                [&](int i) { return token_of(tile, lane, i); }),
        weight_scale_(p.a_encoding.scale(tile.batch, tile.row, k / kScaleBlock)),
        weight_step_(S.waves * p.a_encoding.scales.column_stride),
        token_step_(S.waves * p.b_encoding.scales.column_stride) {
    WF_UNROLL
    for (int i = 0; i < kFragmentsN; ++i)
      token_scales_[i] = p.b_encoding.scale(tile.batch, token_of(tile, lane, i), k / kScaleBlock);
    const int bytes = min(tile.k_end - k, kBlockK);
    weights_.template load_residue<true>(
        stages_[0].weights,
        p.a_encoding.preshuffled ? round_up(bytes, ScaledShape::kVectorBytes) : bytes);
    tokens_.template load_residue<true>(stages_[0].tokens, bytes);
    load_scales(stages_[0]);
  }

  WF_DEVICE static int token_of(const GemmTile& tile, int lane, int fragment) {
    return tile.column + min(kRows * fragment + lane % kRows, tile.columns - 1);
  }

  WF_DEVICE void load(Stage& stage, bool exists) {
    load_earlier<kFragmentsM>(weights_, stage.weights, exists);
    load_earlier<kFragmentsN>(tokens_, stage.tokens, exists);
    weight_scale_ -= exists ? weight_step_ : 0;
    WF_UNROLL
    for (const float*& scale : token_scales_) scale -= exists ? token_step_ : 0;
    load_scales(stage);
    isa::keep_order();
  }

  template <int Fragments>
  WF_DEVICE static void load_earlier(Loader<Fragments>& loader, auto& to, bool exists) {
    constexpr int kPerRow = Loader<Fragments>::kPerRow;
    loader.move_back(exists, S.waves);
    WF_UNROLL
    for (int i = 0; i < Fragments * kPerRow; ++i) loader.load(to, i / kPerRow, i % kPerRow);
  }

  WF_DEVICE void load_scales(Stage& stage) const {
    if constexpr (kHasBlocks) {
      stage.weight_scale = isa::load<float>(weight_scale_);
      WF_UNROLL
      for (int i = 0; i < kFragmentsN; ++i)
        stage.token_scales[i] = isa::load<float>(token_scales_[i]);
    }
  }

  WF_DEVICE static void multiply(WaveAccumulators<S>& acc, const Stage& stage) {
    WF_UNROLL
    for (int column = 0; column < kFragmentsN; ++column) {
      if constexpr (kHasBlocks) {
        PartialSums<S> partial = {};
        partial.scales[0][0] = stage.weight_scale * stage.token_scales[column];
        multiply(partial.block_acc, stage, column);
        partial.add_to(acc.at[column]);
      } else {
        multiply(acc.at[column], stage, column);
      }
    }
    isa::keep_order();
  }

  WF_DEVICE static void multiply(MmaAccumulators<S> (&acc)[kFragmentsM], const Stage& stage,
                                 int column) {
    WF_UNROLL
    for (int i = 0; i < Fragment<S>::kKSteps * kFragmentsM; ++i) {
      const int row = i % kFragmentsM;
      fragment_mma<S>(acc[row], fragment(stage.weights.vectors[row], i / kFragmentsM),
                      fragment(stage.tokens.vectors[column], i / kFragmentsM));
    }
  }

  WF_DEVICE static Fragment<S> fragment(const Words<4>* vectors, int k_step) {
    Fragment<S> own;
    WF_UNROLL
    for (int i = 0; i < Fragment<S>::kVectors; ++i)
      own.vectors[i] = vectors[Fragment<S>::access_in(k_step, i)];
    return own;
  }

  Loader<kFragmentsM> weights_;
  Loader<kFragmentsN> tokens_;
  const float* weight_scale_;
  const float* token_scales_[kFragmentsN];
  int64_t weight_step_;
  int64_t token_step_;
  Stage stages_[2];
};

template <ScaledShape S>
class Sliced {
 public:
  using Params = GemmParams;
  static constexpr int kMaxThreads = S.threads();
  static constexpr int kMinResident = 1;

  WF_DEVICE static void run(const Params& params) {
    if constexpr (S.is_built()) {
      const Params& p = isa::reread(params);
      isa::pdl_wait();
      const int lane = isa::thread_x() % kLanes;
      const int wave = isa::wave_uniform(isa::thread_x() / kLanes);
      const int own = isa::shared_base() + lane * sizeof(Float4);
      GroupScheduler<> no_groups;
      WF_NO_UNROLL
      for (unsigned work_tile = portable::first_work_tile(p, kMaxThreads);;
           work_tile += isa::grid_x()) {
        GemmTile tile = {};
        if (!portable::find_tile<false>(isa::reread(p), no_groups, work_tile, tile)) break;
        WaveAccumulators<S> acc;
        Slice<S>::run(acc, isa::reread(p), tile, wave, lane);
        WF_UNROLL
        for (int i = 0; i < kFragments; ++i) {
          isa::store_shared(own + (wave * kFragments + i) * kFragmentBytes,
                            bit_cast<Sums>(acc.at[i / kFragmentsM][i % kFragmentsM]));
        }
        isa::barrier();
        if (wave < kFragments) finish(isa::reread(p), tile, wave, lane, own);
        isa::barrier();
      }
    }
  }

 private:
  static constexpr int kLanes = S.lanes();
  static constexpr int kFragmentsM = WaveAccumulators<S>::kFragmentsM;
  static constexpr int kFragments = kFragmentsM * WaveAccumulators<S>::kFragmentsN;
  static constexpr int kFragmentBytes = kLanes * sizeof(Float4);
  static constexpr bool kIntegers = S.variant.type == MatrixType::kInt8 && !S.variant.has_blocks;
  using Sums = Vector<std::conditional_t<kIntegers, int32_t, float>, kFloat4Size>;
  static_assert(kFragments <= S.waves);

  // A wave adds up one fragment, of which a lane has four rows of one token.
  WF_DEVICE static void finish(const Params& p, const GemmTile& tile, int fragment, int lane,
                               int own) {
    constexpr int kRows = ScaledShape::kFragmentRows;
    Sums sums = {};
    WF_UNROLL
    for (int wave = 0; wave < S.waves; ++wave) {
      const auto part =
          isa::load_shared<Sums>(own + (wave * kFragments + fragment) * kFragmentBytes);
      WF_UNROLL
      for (int i = 0; i < kFloat4Size; ++i) sums[i] += part[i];
    }
    const int token = fragment / kFragmentsM * kRows + lane % kRows;
    const int row = fragment % kFragmentsM * kRows + lane / kRows * kFloat4Size;
    if (token >= tile.columns || row >= tile.rows) return;
    Float4 values[1];
    WF_UNROLL
    for (int i = 0; i < kFloat4Size; ++i) {
      values[0][i] = static_cast<float>(sums[i]);
      if constexpr (!S.variant.has_blocks) {
        const int own_row = tile.row + min(row + i, tile.rows - 1);
        values[0][i] = Epilogue::scale(
            values[0][i], isa::load<float>(p.a_encoding.scale(tile.batch, own_row, 0)),
            isa::load<float>(p.b_encoding.scale(tile.batch, tile.column + token, 0)));
      }
    }
    const Matmul& matmul = p.matmul;
    OutputTile output = {tile_view(matmul.out, matmul.out_type, tile, false),
                         {},
                         tile.columns,
                         tile.rows,
                         false,
                         matmul.epilogue};
    if (matmul.bias.data != nullptr)
      output.bias = tile_view(matmul.bias, matmul.bias_type, tile, false);
    finish_vectors<true>(values, output, {token, row, 0});
  }
};

template <ScaledVariant V>
struct SlicedInstances {
  template <Target F>
  using On = Sliced<scaled_shape(F, V)>;
};

}  // namespace scaled

template <ScaledVariant V>
using SlicedGemm = isa::ForTarget<scaled::SlicedInstances<V>::template On>;

}  // namespace wavefit
