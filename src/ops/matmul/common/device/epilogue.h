// The epilogue of every main loop: adds the bias and what the output held, rounds once and stores.
#pragma once

#include "ops/common/device/elements.h"
#include "ops/matmul/common/device/tile.h"

namespace wavefit {

using Float4 = Vector<float, kFloat4Size>;

// A tile of the output or the bias. `inner` is the axis along which the output's memory runs.
struct TileView {
  char* data;
  int64_t outer_stride;  // in bytes
  int64_t inner_stride;
  FloatType type;

  [[nodiscard]] WF_DEVICE char* at(int outer, int inner) const {
    return data + outer * outer_stride + inner * inner_stride;
  }

  // Whether accesses along `inner` can be `bytes` wide.
  [[nodiscard]] WF_DEVICE bool has_vectors(int bytes) const {
    return inner_stride == size_of(type) &&
           ((reinterpret_cast<uintptr_t>(data) | outer_stride) & (bytes - 1)) == 0;
  }
};

// Where a tile's accumulators go.
struct OutputTile {
  TileView out;
  TileView bias;  // null data if there is none
  int outer;
  int inner;
  bool row_major;  // `outer` counts the tile's rows, not its columns
  Epilogue epilogue;

  // At most `count` of the tile's rows, from `first` on.
  [[nodiscard]] WF_DEVICE OutputTile rows(int first, int count) const {
    OutputTile sub = *this;
    const int skip = row_major ? first : 0;
    sub.out.data = out.at(skip, first - skip);
    if (bias.data != nullptr) sub.bias.data = bias.at(skip, first - skip);
    sub.outer = row_major ? min(outer - first, count) : outer;
    sub.inner = row_major ? inner : min(inner - first, count);
    return sub;
  }
};

WF_DEVICE TileView tile_view(const MatrixStack& stack, FloatType type, const GemmTile& tile,
                             bool row_major) {
  const int bytes = size_of(type);
  return {static_cast<char*>(stack.data) + bytes * stack.index(tile.batch, tile.row, tile.column),
          bytes * (row_major ? stack.row_stride : stack.column_stride),
          bytes * (row_major ? stack.column_stride : stack.row_stride), type};
}

// A partial goes to the workspace with no epilogue.
WF_DEVICE OutputTile output_of(const GemmParams& p, const Matmul& matmul, const GemmTile& tile) {
  const bool row_major = matmul.out_is_row_major();
  OutputTile output = {.out = {},
                       .bias = {},
                       .outer = row_major ? tile.rows : tile.columns,
                       .inner = row_major ? tile.columns : tile.rows,
                       .row_major = row_major,
                       .epilogue = {}};
  if (tile.partial == GemmTile::kWhole) {
    output.out = tile_view(matmul.out, matmul.out_type, tile, row_major);
    if (tile.biased && matmul.bias.data != nullptr)
      output.bias = tile_view(matmul.bias, matmul.bias_type, tile, row_major);
    output.epilogue = matmul.epilogue;
  } else {
    const GemmSchedule& schedule = p.schedule;
    float* partial = p.partials + int64_t{tile.partial} * schedule.tile_elements();
    output.out = {reinterpret_cast<char*>(partial),
                  int64_t{4} * (row_major ? schedule.tile_n : schedule.tile_m), 4,
                  FloatType::kFp32};
  }
  return output;
}

namespace epilogue {

WF_DEVICE float widen(uint32_t bits, FloatType type) {
  const auto half = static_cast<uint16_t>(bits);
  return type == FloatType::kBf16 ? isa::to_float(Bf16{half}) : isa::to_float(Fp16{half});
}

WF_DEVICE uint32_t narrow(float low, float high, FloatType type) {
  return type == FloatType::kBf16 ? isa::round_pair<Bf16>(low, high)
                                  : isa::round_pair<Fp16>(low, high);
}

// Where some Float4 vectors lie in a tile: the first, and the distance between them.
struct VectorCoords {
  int outer;
  int inner;
  int outer_step;
};

template <bool Checked, class T>
WF_DEVICE T read(bool inside, const char* address) {
  if constexpr (Checked) {
    return isa::load_if<T>(inside, address);
  } else {
    return isa::load<T>(address);
  }
}

template <bool Checked, class T>
WF_DEVICE void write(bool inside, char* address, const T& value) {
  if constexpr (Checked) {
    isa::store_if(inside, address, value);
  } else {
    isa::store(address, value);
  }
}

// Calls visit(vector, element, inside, address) for every `Width`-th element of the vectors.
template <int N, int Width, class Visit>
WF_DEVICE void visit_all(const OutputTile& output, const TileView& view, const VectorCoords& coords,
                         const Visit& visit) {
  char* address = view.at(coords.outer, coords.inner);
  WF_UNROLL
  for (int r = 0; r < N; ++r, address += coords.outer_step * view.outer_stride) {
    WF_UNROLL
    for (int i = 0; i < kFloat4Size; i += Width) {
      visit(r, i,
            coords.outer + r * coords.outer_step < output.outer && coords.inner + i < output.inner,
            address + i * view.inner_stride);
    }
  }
}

WF_DEVICE bool is_vectorized(const OutputTile& output, const TileView& view) {
  return output.inner % kFloat4Size == 0 && view.has_vectors(kFloat4Size * size_of(view.type));
}

template <bool Checked, int N>
WF_DEVICE void add(Float4 (&acc)[N], const OutputTile& output, const TileView& view,
                   const VectorCoords& coords) {
  const bool wide = view.type == FloatType::kFp32;
  if (!is_vectorized(output, view)) {
    visit_all<N, 1>(output, view, coords, [&](int r, int i, bool inside, const char* from) {
      acc[r][i] += wide ? read<Checked, float>(inside, from)
                        : widen(read<Checked, uint16_t>(inside, from), view.type);
    });
  } else if (wide) {
    visit_all<N, kFloat4Size>(output, view, coords, [&](int r, int, bool inside, const char* from) {
      const Float4 values = read<Checked, Float4>(inside, from);
      WF_UNROLL
      for (int i = 0; i < kFloat4Size; ++i) acc[r][i] += values[i];
    });
  } else {
    visit_all<N, kFloat4Size>(output, view, coords, [&](int r, int, bool inside, const char* from) {
      const auto pairs = read<Checked, Words<2>>(inside, from);
      WF_UNROLL
      for (int i = 0; i < kFloat4Size; ++i)
        acc[r][i] += widen(pairs[i / 2] >> i % 2 * 16, view.type);
    });
  }
}

}  // namespace epilogue

// Rounds and stores vectors that start at the same `inner`, which is a multiple of kFloat4Size.
// Unless `Checked`, they lie wholly inside the tile.
template <bool Checked, int N>
WF_DEVICE void store_vectors(const Float4 (&acc)[N], const OutputTile& output,
                             const epilogue::VectorCoords& coords) {
  using namespace epilogue;
  const TileView& out = output.out;
  const bool wide = out.type == FloatType::kFp32;
  if (!is_vectorized(output, out)) {
    visit_all<N, 1>(output, out, coords, [&](int r, int i, bool inside, char* to) {
      if (wide) {
        write<Checked>(inside, to, acc[r][i]);
      } else {
        write<Checked>(inside, to, static_cast<uint16_t>(narrow(acc[r][i], 0.0F, out.type)));
      }
    });
  } else if (wide) {
    visit_all<N, kFloat4Size>(output, out, coords, [&](int r, int, bool inside, char* to) {
      write<Checked>(inside, to, acc[r]);
    });
  } else {
    visit_all<N, kFloat4Size>(output, out, coords, [&](int r, int, bool inside, char* to) {
      write<Checked>(inside, to,
                     Words<2>{{narrow(acc[r][0], acc[r][1], out.type),
                               narrow(acc[r][2], acc[r][3], out.type)}});
    });
  }
}

template <bool Checked, int N>
WF_DEVICE void finish_vectors(Float4 (&acc)[N], const OutputTile& output,
                              const epilogue::VectorCoords& coords) {
  using epilogue::add;
  output.epilogue.apply(
      acc,
      [&](auto& values) {
        if (output.bias.data != nullptr) add<Checked>(values, output, output.bias, coords);
      },
      [&](auto& values) { add<Checked>(values, output, output.out, coords); });
  store_vectors<Checked>(acc, output, coords);
}

}  // namespace wavefit
