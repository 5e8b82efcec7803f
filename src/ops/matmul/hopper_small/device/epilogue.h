// The small kernel's epilogue. The whole tile is staged in shared memory, as the output has it.
#pragma once

#include "ops/matmul/hopper/device/exact_store.h"
#include "ops/matmul/hopper_small/params.h"

namespace wavefit {

template <int MaxWidth, bool Scaled>
class SmallEpilogue {
 public:
  using Accumulators = isa::WideAccumulators<MaxWidth>;

  WF_DEVICE SmallEpilogue(const SmallParams& p, const GemmTile& tile, int base)
      : p_(p),
        tile_(tile),
        base_(base),
        row_major_(p.matmul.out_is_row_major()),
        pitch_(SmallShape::staged_pitch((row_major_ ? p.shape.mma_b : p.shape.mma_a).tile_rows)) {}

  // Brings the scales, the bias and the old output to shared memory, while the first stage arrives.
  WF_DEVICE void load_addends() const {
    const Matmul& matmul = p_.matmul;
    const OutputTile own = output_of(p_, matmul, tile_);
    if (isa::thread_x() == 0) output() = own;
    if (p_.stores_vectors && matmul.epilogue.accumulate) {
      for_each_vector(own, [](int staged, const char* stored) { isa::copy_async(staged, stored); });
      isa::commit_copies();
    }
    const bool has_bias = p_.stores_vectors && matmul.bias.data != nullptr;
    if (!Scaled && !has_bias) return;
    const Bias bias = {has_bias ? own.bias.data : nullptr,
                       matmul.bias.row_stride + matmul.bias.column_stride, own.bias.type};
    WF_NO_UNROLL
    for (int i = isa::thread_x(); i < max(tile_.rows, tile_.columns); i += consumers()) {
      const int row = min(i, tile_.rows - 1);
      const int column = min(i, tile_.columns - 1);
      float scales[2] = {};
      if constexpr (Scaled) {
        scales[0] = isa::load<float>(p_.a_encoding.scale(tile_.batch, tile_.row + row, 0));
        scales[1] = isa::load<float>(p_.b_encoding.scale(tile_.batch, tile_.column + column, 0));
      }
      isa::store_shared(base_ + SmallShape::kBias + 4 * i,
                        load_bias(bias, bias_is_by_row() ? row : column));
      isa::store_shared(base_ + SmallShape::kRowScales + 4 * i, scales[0]);
      isa::store_shared(base_ + SmallShape::kColumnScales + 4 * i, scales[1]);
    }
  }

  template <class Acc>
  WF_DEVICE void store(const isa::WideAccumulators<MaxWidth, Acc>& acc, int warp) const {
    isa::wait_for_copies<0>();
    isa::team_barrier(0, consumers());
    Accumulators values;
    WF_UNROLL
    for (int i = 0; i < Accumulators::kCount; ++i)
      values.values[i] = bit_cast<float>(acc.values[i]);
    const int first_row = 16 * warp;
    if constexpr (Scaled) scale<Acc>(values, first_row);
    if (!p_.stores_vectors) return store_unrounded(values, warp);
    if (p_.matmul.bias.data != nullptr) add_bias(values, first_row);
    if (p_.matmul.out_type == FloatType::kBf16) {
      stage_rounded<Bf16>(values, first_row);
    } else {
      stage_rounded<Fp16>(values, first_row);
    }
    isa::team_barrier(0, consumers());
    for_each_vector(OutputTile(output()), [](int staged, char* stored) {
      isa::store(stored, isa::load_shared<Words<4>>(staged));
    });
  }

 private:
  [[nodiscard]] WF_DEVICE OutputTile& output() const {
    return isa::shared_object<OutputTile>(base_ + SmallShape::kOutputTile);
  }
  [[nodiscard]] WF_DEVICE int consumers() const { return 128 * p_.shape.warpgroups; }
  [[nodiscard]] WF_DEVICE bool bias_is_by_row() const { return p_.matmul.bias.row_stride != 0; }

  // Calls visit(staged, stored) for this thread's share of the tile's 16-byte vectors.
  template <class Visit>
  WF_DEVICE void for_each_vector(const OutputTile& tile, const Visit& visit) const {
    const TileView& out = tile.out;
    const unsigned thread = isa::thread_x();
    const unsigned threads = consumers();
    const unsigned row_vectors = tile.inner / 8U;
    const unsigned rows = tile.outer;
    const unsigned step = threads / row_vectors;
    unsigned row = thread / row_vectors;
    if (row >= step) return;
    const unsigned offset = 16 * (thread - row * row_vectors);
    auto staged = static_cast<int>(base_ + p_.shape.staging + row * pitch_ + offset);
    char* stored = out.data + row * out.outer_stride + offset;
    WF_UNROLL_BY(4)
    for (; row < rows; row += step, staged += step * pitch_, stored += step * out.outer_stride)
      visit(staged, stored);
  }

  [[nodiscard]] WF_DEVICE Vector<float, 2> of_rows(int offset, int first_row) const {
    const int own = base_ + offset + 4 * (first_row + isa::fresh_lane() / 4);
    return {{isa::load_shared<float>(own), isa::load_shared<float>(own + 4 * 8)}};
  }

  // Calls visit(accumulator, half of the warp's rows, its column's value).
  template <class Visit>
  WF_DEVICE void with_columns(Accumulators& acc, int offset, const Visit& visit) const {
    const int own = base_ + offset + isa::fresh_lane() % 4 * 8;
    WF_UNROLL
    for (int i = 0; i < Accumulators::kCount; i += 4) {
      if (i % 8 == 0 && 2 * i >= tile_.columns) break;
      const auto pair = isa::load_shared<Vector<float, 2>>(own + 8 * i);
      WF_UNROLL
      for (int j = 0; j < 4; ++j) visit(acc.values[i + j], j / 2, pair[j % 2]);
    }
  }

  template <class Acc>
  WF_DEVICE void scale(Accumulators& acc, int first_row) const {
    const Vector<float, 2> rows = of_rows(SmallShape::kRowScales, first_row);
    with_columns(acc, SmallShape::kColumnScales, [&](float& value, int half, float column) {
      value = Epilogue::scale(static_cast<float>(bit_cast<Acc>(value)), rows[half], column);
      isa::touch(value);
    });
  }

  WF_DEVICE void add_bias(Accumulators& acc, int first_row) const {
    if (!bias_is_by_row()) {
      return with_columns(acc, SmallShape::kBias,
                          [](float& value, int, float bias) { isa::add_in_place(value, bias); });
    }
    const Vector<float, 2> rows = of_rows(SmallShape::kBias, first_row);
    WF_UNROLL
    for (int i = 0; i < Accumulators::kCount; ++i)
      isa::add_in_place(acc.values[i], rows[i / 2 % 2]);
  }

  template <class T>
  WF_DEVICE void stage_rounded(Accumulators& acc, int first_row) const {
    if (row_major_) {
      stage_rounded<T, true>(acc, first_row);
    } else {
      stage_rounded<T, false>(acc, first_row);
    }
  }

  template <class T, bool RowMajor>
  WF_DEVICE void stage_rounded(Accumulators& acc, int first_row) const {
    const int lane = isa::fresh_lane();
    const int row = first_row + lane / 8 % 2 * 8;
    const int column = lane / 16 * 8;
    const int own = base_ + p_.shape.staging +
                    (RowMajor ? (row + lane % 8) * pitch_ + 2 * column
                              : (column + lane % 8) * pitch_ + 2 * row);
    WF_UNROLL
    for (int first = 0; first < MaxWidth; first += SmallTile::kWidthStep) {
      if (first >= tile_.columns) break;
      const int address = own + first * (RowMajor ? 2 : pitch_);
      float* eight = acc.values + first / 2;
      if (p_.matmul.epilogue.accumulate) add_staged<T, RowMajor>(eight, address);
      Words<4> pairs;
      WF_UNROLL
      for (int i = 0; i < 4; ++i) pairs[i] = isa::round_pair<T>(eight[2 * i], eight[2 * i + 1]);
      isa::store_matrices<!RowMajor>(address, pairs);
    }
  }

  WF_DEVICE void store_unrounded(const Accumulators& acc, int warp) const {
    const int staging = base_ + p_.shape.staging + warp * kExactStagingBytes;
    const auto read = [this]() -> const OutputTile& { return output(); };
    if (16 * warp >= tile_.rows) return;
    if (row_major_) {
      store_exactly<true, 1>(acc, tile_.columns, 16 * warp, staging, read);
    } else {
      store_exactly<false, 1>(acc, tile_.columns, 16 * warp, staging, read);
    }
  }

  const SmallParams& p_;
  const GemmTile& tile_;
  int base_;
  bool row_major_;
  int pitch_;
};

}  // namespace wavefit
