// The last step of every main loop: adds the bias and what the output held, rounds once and stores.
#pragma once

#include "ops/common/device/elements.h"
#include "ops/matmul/common/device/tile.h"

namespace wavefit {

using Float4 = Vector<float, kFloat4Size>;

// A tile's part of the output or the bias, as lines that go the way the output's memory does.
struct TileView {
  char* data;
  int64_t outer_stride;  // in bytes
  int64_t inner_stride;
  FloatType type;

  [[nodiscard]] WF_DEVICE char* at(int line, int element) const {
    return data + line * outer_stride + element * inner_stride;
  }

  // Whether each line's elements can move `bytes` at a time.
  [[nodiscard]] WF_DEVICE bool has_vectors(int bytes) const {
    return inner_stride == size_of(type) &&
           ((reinterpret_cast<uintptr_t>(data) | outer_stride) & (bytes - 1)) == 0;
  }
};

// Where a tile's sums go.
struct OutputTile {
  TileView out;
  TileView bias;  // null data if there is none
  int outer;
  int inner;
  bool row_major;  // lines are the tile's rows, not its columns
  Epilogue epilogue;

  // At most `count` of the tile's rows, from `first` on.
  [[nodiscard]] WF_DEVICE OutputTile rows(int first, int count) const {
    OutputTile part = *this;
    const int line = row_major ? first : 0;
    part.out.data = out.at(line, first - line);
    if (bias.data != nullptr) part.bias.data = bias.at(line, first - line);
    part.outer = row_major ? min(outer - first, count) : outer;
    part.inner = row_major ? inner : min(inner - first, count);
    return part;
  }
};

WF_DEVICE TileView tile_view(const MatrixStack& stack, FloatType type, const GemmTile& tile,
                             bool row_major) {
  const int bytes = size_of(type);
  return {static_cast<char*>(stack.data) + bytes * stack.index(tile.batch, tile.row, tile.column),
          bytes * (row_major ? stack.row_stride : stack.column_stride),
          bytes * (row_major ? stack.column_stride : stack.row_stride), type};
}

// A part of a split tile goes to the workspace as it is.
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
    float* part = p.partials + int64_t{tile.partial} * schedule.tile_elements();
    output.out = {reinterpret_cast<char*>(part),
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

// Where some runs lie in a tile: the first, and the lines from each to the next.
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

// Calls visit(run, element, inside, address) for every `Width`-th element of the runs.
template <int Runs, int Width, class Visit>
WF_DEVICE void visit_runs(const OutputTile& output, const TileView& lines,
                          const VectorCoords& places, const Visit& visit) {
  char* address = lines.at(places.outer, places.inner);
  WF_UNROLL
  for (int r = 0; r < Runs; ++r, address += places.outer_step * lines.outer_stride) {
    WF_UNROLL
    for (int i = 0; i < kFloat4Size; i += Width) {
      visit(r, i,
            places.outer + r * places.outer_step < output.outer && places.inner + i < output.inner,
            address + i * lines.inner_stride);
    }
  }
}

WF_DEVICE bool moves_whole_runs(const OutputTile& output, const TileView& lines) {
  return output.inner % kFloat4Size == 0 && lines.has_vectors(kFloat4Size * size_of(lines.type));
}

template <bool Checked, int Runs>
WF_DEVICE void add(Float4 (&sums)[Runs], const OutputTile& output, const TileView& lines,
                   const VectorCoords& places) {
  const bool wide = lines.type == FloatType::kFp32;
  if (!moves_whole_runs(output, lines)) {
    visit_runs<Runs, 1>(output, lines, places, [&](int r, int i, bool inside, const char* from) {
      sums[r][i] += wide ? read<Checked, float>(inside, from)
                         : widen(read<Checked, uint16_t>(inside, from), lines.type);
    });
  } else if (wide) {
    visit_runs<Runs, kFloat4Size>(output, lines, places,
                                  [&](int r, int, bool inside, const char* from) {
                                    const Float4 values = read<Checked, Float4>(inside, from);
                                    WF_UNROLL
                                    for (int i = 0; i < kFloat4Size; ++i) sums[r][i] += values[i];
                                  });
  } else {
    visit_runs<Runs, kFloat4Size>(output, lines, places,
                                  [&](int r, int, bool inside, const char* from) {
                                    const auto pairs = read<Checked, Words<2>>(inside, from);
                                    WF_UNROLL
                                    for (int i = 0; i < kFloat4Size; ++i)
                                      sums[r][i] += widen(pairs[i / 2] >> i % 2 * 16, lines.type);
                                  });
  }
}

}  // namespace epilogue

// Rounds and stores runs that start at the same element of several lines. That element is a
// multiple of kFloat4Size. Unless `Checked`, all of every run lies inside the tile.
template <bool Checked, int Runs>
WF_DEVICE void store_vectors(const Float4 (&sums)[Runs], const OutputTile& output,
                             const epilogue::VectorCoords& places) {
  using namespace epilogue;
  const TileView& out = output.out;
  const bool wide = out.type == FloatType::kFp32;
  if (!moves_whole_runs(output, out)) {
    visit_runs<Runs, 1>(output, out, places, [&](int r, int i, bool inside, char* to) {
      if (wide) {
        write<Checked>(inside, to, sums[r][i]);
      } else {
        write<Checked>(inside, to, static_cast<uint16_t>(narrow(sums[r][i], 0.0F, out.type)));
      }
    });
  } else if (wide) {
    visit_runs<Runs, kFloat4Size>(output, out, places, [&](int r, int, bool inside, char* to) {
      write<Checked>(inside, to, sums[r]);
    });
  } else {
    visit_runs<Runs, kFloat4Size>(output, out, places, [&](int r, int, bool inside, char* to) {
      write<Checked>(inside, to,
                     Words<2>{{narrow(sums[r][0], sums[r][1], out.type),
                               narrow(sums[r][2], sums[r][3], out.type)}});
    });
  }
}

template <bool Checked, int Runs>
WF_DEVICE void finish_vectors(Float4 (&sums)[Runs], const OutputTile& output,
                              const epilogue::VectorCoords& places) {
  using epilogue::add;
  output.epilogue.apply(
      sums,
      [&](auto& values) {
        if (output.bias.data != nullptr) add<Checked>(values, output, output.bias, places);
      },
      [&](auto& values) { add<Checked>(values, output, output.out, places); });
  store_vectors<Checked>(sums, output, places);
}

}  // namespace wavefit
