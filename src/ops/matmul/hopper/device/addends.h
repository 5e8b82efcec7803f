// A tile's bias and per-row scales, as floats in shared memory. Both Hopper kernels load them there
// beside the main loop, so that the epilogue never waits for global memory.
#pragma once

#include "isa/wide_wgmma.h"
#include "ops/matmul/common/device/epilogue.h"
#include "ops/matmul/hopper/addend_map.h"

namespace wavefit {

// One consumer warp's view of them. It does nothing for columns past the tile's last.
// It loads for `AtOnce` accumulators at a time.
template <int MaxWidth, int AtOnce = MaxWidth == 256 ? 32 : 16>
class Addends {
 public:
  using Accumulators = isa::WideAccumulators<MaxWidth>;

  WF_DEVICE Addends(int address, int first_row, int columns)
      : address_(address), first_row_(first_row), columns_(columns) {}

  // Where no scale applies, the accumulators keep their bits.
  template <class Acc>
  [[nodiscard]] WF_DEVICE Accumulators scaled(const isa::WideAccumulators<MaxWidth, Acc>& acc,
                                              bool applies) const {
    Accumulators values;
    WF_UNROLL
    for (int i = 0; i < Accumulators::kCount; ++i)
      values.values[i] = bit_cast<float>(acc.values[i]);
    if (!applies) return values;
    const Vector<float, 2> rows = of_rows(AddendMap::kRowScales);
    with_columns(values, AddendMap::kColumnScales, [&](float& value, int half, float column) {
      value = Epilogue::scale(static_cast<float>(bit_cast<Acc>(value)), rows[half], column);
      isa::touch(value);
    });
    return values;
  }

  // By `gain`, times each row's scale if it has one.
  WF_DEVICE void amplify(Accumulators& acc, float gain, bool has_row_scales) const {
    const Vector<float, 2> rows =
        has_row_scales ? of_rows(AddendMap::kRowScales) : Vector<float, 2>{{1.0F, 1.0F}};
    WF_UNROLL
    for (int i = 0; i < Accumulators::kCount; ++i)
      isa::multiply_in_place(acc.values[i], gain * rows[i / 2 % 2]);
  }

  WF_DEVICE void add_bias(Accumulators& acc, bool by_row) const {
    if (!by_row) {
      return with_columns(acc, AddendMap::kBias,
                          [](float& value, int, float bias) { isa::add_in_place(value, bias); });
    }
    const Vector<float, 2> rows = of_rows(AddendMap::kBias);
    WF_UNROLL
    for (int i = 0; i < Accumulators::kCount; ++i)
      isa::add_in_place(acc.values[i], rows[i / 2 % 2]);
  }

 private:
  [[nodiscard]] WF_DEVICE Vector<float, 2> of_rows(int offset) const {
    const int own = address_ + offset + 4 * (first_row_ + isa::fresh_lane() / 4);
    return {{isa::load_shared<float>(own), isa::load_shared<float>(own + 4 * 8)}};
  }

  // Calls visit(accumulator, half of the warp's rows, its column's value). The branch also keeps
  // the compiler from loading them all at once.
  template <class Visit>
  WF_DEVICE void with_columns(Accumulators& acc, int offset, const Visit& visit) const {
    const int own = address_ + offset + isa::fresh_lane() % 4 * 8;
    WF_UNROLL
    for (int i = 0; i < Accumulators::kCount; i += 4) {
      if (i > 0 && i % AtOnce == 0 && 2 * i >= columns_) break;
      const auto pair = isa::load_shared<Vector<float, 2>>(own + 8 * i);
      WF_UNROLL
      for (int j = 0; j < 4; ++j) visit(acc.values[i + j], j / 2, pair[j % 2]);
    }
  }

  int address_;
  int first_row_;
  int columns_;
};

// `threads` threads start the copies of a tile's scales. Block scales are left to the main loop.
WF_DEVICE void copy_scales(const GemmParams& p, const GemmTile& tile, int address, int thread,
                           int threads) {
  WF_NO_UNROLL
  for (int i = thread; i < max(tile.rows, tile.columns); i += threads) {
    const int of_row = address + AddendMap::kRowScales + 4 * i;
    if (i < tile.rows && p.a_encoding.row_shift != 0) isa::store_shared(of_row, 1.0F);
    isa::copy_word_if(i < tile.rows && p.a_encoding.row_shift == 0, of_row,
                      p.a_encoding.scale(tile.batch, tile.row + i, 0));
    isa::copy_word_if(i < tile.columns, address + AddendMap::kColumnScales + 4 * i,
                      p.b_encoding.scale(tile.batch, tile.column + i, 0));
  }
}

// Whether a bias that is a vector varies along the tile's rows.
WF_DEVICE bool bias_is_by_row(const OutputTile& output) {
  return (output.bias.outer_stride != 0) == output.row_major;
}

// One thread's share of such a bias: `Count` elements, `step` apart. Loading and storing are apart,
// so that work can hide the load.
template <int Count>
class BiasShare {
 public:
  WF_DEVICE void load(const OutputTile& output, int first, int step) {
    const int64_t stride = output.bias.outer_stride + output.bias.inner_stride;
    const int length = output.bias.outer_stride != 0 ? output.outer : output.inner;
    const auto load_as = [&]<class Bits>(Bits) {
      WF_UNROLL
      for (int i = 0; i < Count; ++i)
        bits_[i] = isa::load<Bits>(output.bias.data + min(first + i * step, length - 1) * stride);
    };
    output.bias.type == FloatType::kFp32 ? load_as(uint32_t()) : load_as(uint16_t());
  }

  WF_DEVICE void store(FloatType type, int address, int first, int step) const {
    WF_UNROLL
    for (int i = 0; i < Count; ++i) {
      if (first + i * step >= AddendMap::kLength) break;
      isa::store_shared(
          address + AddendMap::kBias + 4 * (first + i * step),
          type == FloatType::kFp32 ? bit_cast<float>(bits_[i]) : epilogue::widen(bits_[i], type));
    }
  }

 private:
  uint32_t bits_[Count] = {};
};

}  // namespace wavefit
