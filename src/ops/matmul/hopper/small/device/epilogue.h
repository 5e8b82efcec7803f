// The small kernel's epilogue. The whole tile is staged in shared memory, as the output has it.
#pragma once

#include "ops/matmul/hopper/device/addends.h"
#include "ops/matmul/hopper/device/exact_store.h"
#include "ops/matmul/hopper/small/params.h"

namespace wavefit {

inline constexpr int kConsumerTeam = 1;  // a named barrier; the decoders have the first

static_assert(SmallShape::kOutputTile + sizeof(OutputTile) <= SmallShape::kMaxima);

template <SmallVariant V>
class SmallEpilogue {
  static constexpr int kMaxWidth = V.max_width;
  static constexpr bool kScaled = size_of(V.mma_a) == 1;

 public:
  using Accumulators = isa::WideAccumulators<kMaxWidth>;

  WF_DEVICE SmallEpilogue(const SmallParams& p, int base)
      : p_(p),
        base_(base),
        row_major_(p.matmul.out_is_row_major()),
        pitch_(SmallShape::staged_pitch((row_major_ ? p.shape.mma_b : p.shape.mma_a).tile_rows)) {}

  // In shared memory, since the main loop has no registers for it.
  WF_DEVICE void keep(const OutputTile& own) const {
    if (isa::thread_x() == 0) output() = own;
  }

  // Starts to load the scales, the bias and the old output. If that must wait for the stages'
  // memory, it only goes to L2.
  WF_DEVICE void load_addends(const GemmTile& tile, const OutputTile& own) {
    if (has_bias()) bias_.load(own, isa::thread_x(), consumers());
    if (kScaled) copy_scales(p_, tile, base_ + SmallShape::kAddends, isa::thread_x(), consumers());
    if (adds_output() && p_.shape.stages_apart()) load_output(own);
    if (adds_output() && !p_.shape.stages_apart()) prefetch_output(own);
    isa::commit_copies();
  }

  template <class Acc>
  WF_DEVICE void store(const isa::WideAccumulators<kMaxWidth, Acc>& acc, int warp,
                       bool has_row_scales) const {
    if (has_bias())
      bias_.store(p_.matmul.bias_type, base_ + SmallShape::kAddends, isa::thread_x(), consumers());
    isa::wait_for_copies<0>();
    isa::team_barrier(kConsumerTeam, consumers());
    if (adds_output() && !p_.shape.stages_apart()) {
      load_output(OutputTile(output()));
      isa::commit_copies();
      isa::wait_for_copies<0>();
      isa::team_barrier(kConsumerTeam, consumers());
    }
    const int first_row = 16 * warp;
    const int columns = isa::uniform(row_major_ ? output().inner : output().outer);
    const Addends<kMaxWidth, std::is_same_v<Acc, float> ? 16 : 8> addends(
        base_ + SmallShape::kAddends, first_row, columns);
    Accumulators values = addends.scaled(acc, kScaled);
    if (V.decodes)
      addends.amplify(values, isa::load_shared<float>(base_ + SmallShape::kGain), has_row_scales);
    if (!p_.stores_vectors) return store_unrounded(values, warp, columns);
    if (has_bias()) addends.add_bias(values, bias_is_by_row(output()));
    if (p_.matmul.out_type == FloatType::kBf16) {
      stage_rounded<Bf16>(values, first_row, columns);
    } else {
      stage_rounded<Fp16>(values, first_row, columns);
    }
    isa::team_barrier(kConsumerTeam, consumers());
    for_each_vector(OutputTile(output()), [](int staged, char* stored) {
      isa::store(stored, isa::load_shared<Words<4>>(staged));
    });
  }

 private:
  [[nodiscard]] WF_DEVICE OutputTile& output() const {
    return isa::shared_object<OutputTile>(base_ + SmallShape::kOutputTile);
  }
  [[nodiscard]] WF_DEVICE int consumers() const { return 128 * p_.shape.warpgroups; }
  [[nodiscard]] WF_DEVICE bool has_bias() const {
    return p_.stores_vectors && p_.matmul.bias.data != nullptr;
  }

  [[nodiscard]] WF_DEVICE bool adds_output() const {
    return p_.stores_vectors && p_.matmul.epilogue.accumulate;
  }

  WF_DEVICE void prefetch_output(const OutputTile& tile) const {
    for_each_vector(tile, [](int staged, const char* stored) {
      if (staged % 64 == 0) isa::prefetch_line(stored);
    });
  }

  WF_DEVICE void load_output(const OutputTile& tile) const {
    for_each_vector(tile, [](int staged, const char* stored) { isa::copy_async(staged, stored); });
  }

  // Calls visit(staged, stored) for this thread's share of the tile's 16-byte vectors.
  template <class Visit>
  WF_DEVICE void for_each_vector(const OutputTile& tile, const Visit& visit) const {
    const TileView& out = tile.out;
    const unsigned thread = isa::thread_x();
    const unsigned rows = tile.outer;
    const unsigned step = p_.shape.stored_rows;
    unsigned row = thread * p_.shape.row_reciprocal >> 16;
    const unsigned offset = 16 * thread - row * (pitch_ - SmallShape::staged_pitch(0));
    if (row >= step || offset >= 2U * tile.inner) return;
    auto staged = static_cast<int>(base_ + p_.shape.staging + row * pitch_ + offset);
    char* stored = out.data + row * out.outer_stride + offset;
    WF_UNROLL_BY(4)
    for (; row < rows; row += step, staged += step * pitch_, stored += step * out.outer_stride)
      visit(staged, stored);
  }

  template <class T>
  WF_DEVICE void stage_rounded(Accumulators& acc, int first_row, int columns) const {
    if (V.decodes && first_row >= p_.shape.mma_a.tile_rows) return;
    if (row_major_) {
      stage_rounded<T, true>(acc, first_row, columns);
    } else {
      stage_rounded<T, false>(acc, first_row, columns);
    }
  }

  template <class T, bool RowMajor>
  WF_DEVICE void stage_rounded(Accumulators& acc, int first_row, int columns) const {
    const int lane = isa::fresh_lane();
    const int row = first_row + lane / 8 % 2 * 8;
    const int column = lane / 16 * 8;
    const int own = base_ + p_.shape.staging +
                    (RowMajor ? (row + lane % 8) * pitch_ + 2 * column
                              : (column + lane % 8) * pitch_ + 2 * row);
    const auto for_each_16_columns = [&](const auto& visit) {
      WF_UNROLL
      for (int first = 0; first < kMaxWidth; first += SmallTile::kWidthStep) {
        if (first > 0 && first >= columns) break;
        visit(acc.values + first / 2, own + first * (RowMajor ? 2 : pitch_));
      }
    };
    if (p_.matmul.epilogue.accumulate)
      for_each_16_columns(
          [](float* eight, int address) { add_staged<T, RowMajor>(eight, address); });
    for_each_16_columns([](const float* eight, int address) {
      Words<4> pairs;
      WF_UNROLL
      for (int i = 0; i < 4; ++i) pairs[i] = isa::round_pair<T>(eight[2 * i], eight[2 * i + 1]);
      isa::store_matrices<!RowMajor>(address, pairs);
    });
  }

  WF_DEVICE void store_unrounded(const Accumulators& acc, int warp, int columns) const {
    const int staging = base_ + p_.shape.staging + warp * kExactStagingBytes;
    const auto read = [this]() -> const OutputTile& { return output(); };
    if (16 * warp >= (row_major_ ? output().outer : output().inner)) return;
    if (row_major_) {
      store_exactly<true, 1>(acc, columns, 16 * warp, staging, read);
    } else {
      store_exactly<false, 1>(acc, columns, 16 * warp, staging, read);
    }
  }

  const SmallParams& p_;
  int base_;
  bool row_major_;
  int pitch_;
  BiasShare<ceil_div(kMaxWidth, 128)> bias_;
};

}  // namespace wavefit
