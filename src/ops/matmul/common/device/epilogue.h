// The last step of every main loop: adds the bias and what the output held, rounds once and stores.
#pragma once

#include "ops/common/device/elements.h"
#include "ops/matmul/common/device/tile.h"

namespace wavefit {

using Run = Vector<float, kRunLength>;

// A tile's part of the output or the bias, as lines that go the way the output's memory does.
struct TileLines {
  char* data;
  int64_t line_stride;  // in bytes
  int64_t element_stride;
  FloatType type;

  [[nodiscard]] WF_DEVICE char* at(int line, int element) const {
    return data + line * line_stride + element * element_stride;
  }

  // Whether each line's elements can move `bytes` at a time.
  [[nodiscard]] WF_DEVICE bool has_vectors(int bytes) const {
    return element_stride == size_of(type) &&
           ((reinterpret_cast<uintptr_t>(data) | line_stride) & (bytes - 1)) == 0;
  }
};

// Where a tile's sums go.
struct TileTarget {
  TileLines out;
  TileLines bias;  // null data if there is none
  int lines;
  int length;
  bool row_major;  // lines are the tile's rows, not its columns
  bool accumulate;

  // At most `count` of the tile's rows, from `first` on.
  [[nodiscard]] WF_DEVICE TileTarget rows(int first, int count) const {
    TileTarget part = *this;
    const int line = row_major ? first : 0;
    part.out.data = out.at(line, first - line);
    if (bias.data != nullptr) part.bias.data = bias.at(line, first - line);
    part.lines = row_major ? lesser(lines - first, count) : lines;
    part.length = row_major ? length : lesser(length - first, count);
    return part;
  }
};

WF_DEVICE TileLines lines_of(const MatrixStack& stack, FloatType type, const GemmTile& tile,
                             bool row_major) {
  const int bytes = size_of(type);
  return {static_cast<char*>(stack.data) + bytes * stack.index(tile.batch, tile.row, tile.column),
          bytes * (row_major ? stack.row_stride : stack.column_stride),
          bytes * (row_major ? stack.column_stride : stack.row_stride), type};
}

// A part of a split tile goes to the workspace as it is.
WF_DEVICE TileTarget target_of(const GemmParams& p, const Product& product, const GemmTile& tile) {
  const bool row_major = product.out_is_row_major();
  TileTarget target = {.out = {},
                       .bias = {},
                       .lines = row_major ? tile.rows : tile.columns,
                       .length = row_major ? tile.columns : tile.rows,
                       .row_major = row_major,
                       .accumulate = false};
  if (tile.part == GemmTile::kWhole) {
    target.out = lines_of(product.out, product.out_type, tile, row_major);
    if (tile.biased && product.bias.data != nullptr)
      target.bias = lines_of(product.bias, product.bias_type, tile, row_major);
    target.accumulate = product.accumulate;
  } else {
    const GemmSchedule& schedule = p.schedule;
    float* part = p.partial_sums + int64_t{tile.part} * schedule.tile_elements();
    target.out = {reinterpret_cast<char*>(part),
                  int64_t{4} * (row_major ? schedule.tile_columns : schedule.tile_rows), 4,
                  FloatType::kFp32};
  }
  return target;
}

// The scales go together first, so that the result does not depend on which operand is the left.
WF_DEVICE float scaled_sum(float sum, float left_scale, float right_scale) {
  return sum * (left_scale * right_scale);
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
struct RunPlaces {
  int line;
  int element;
  int line_step;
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
WF_DEVICE void visit_runs(const TileTarget& target, const TileLines& lines, const RunPlaces& places,
                          const Visit& visit) {
  char* address = lines.at(places.line, places.element);
  WF_UNROLL
  for (int r = 0; r < Runs; ++r, address += places.line_step * lines.line_stride) {
    WF_UNROLL
    for (int i = 0; i < kRunLength; i += Width) {
      visit(r, i,
            places.line + r * places.line_step < target.lines && places.element + i < target.length,
            address + i * lines.element_stride);
    }
  }
}

WF_DEVICE bool moves_whole_runs(const TileTarget& target, const TileLines& lines) {
  return target.length % kRunLength == 0 && lines.has_vectors(kRunLength * size_of(lines.type));
}

template <bool Checked, int Runs>
WF_DEVICE void add(Run (&sums)[Runs], const TileTarget& target, const TileLines& lines,
                   const RunPlaces& places) {
  const bool wide = lines.type == FloatType::kFp32;
  if (!moves_whole_runs(target, lines)) {
    visit_runs<Runs, 1>(target, lines, places, [&](int r, int i, bool inside, const char* from) {
      sums[r][i] += wide ? read<Checked, float>(inside, from)
                         : widen(read<Checked, uint16_t>(inside, from), lines.type);
    });
  } else if (wide) {
    visit_runs<Runs, kRunLength>(target, lines, places,
                                 [&](int r, int, bool inside, const char* from) {
                                   const Run values = read<Checked, Run>(inside, from);
                                   WF_UNROLL
                                   for (int i = 0; i < kRunLength; ++i) sums[r][i] += values[i];
                                 });
  } else {
    visit_runs<Runs, kRunLength>(target, lines, places,
                                 [&](int r, int, bool inside, const char* from) {
                                   const auto pairs = read<Checked, Words<2>>(inside, from);
                                   WF_UNROLL
                                   for (int i = 0; i < kRunLength; ++i)
                                     sums[r][i] += widen(pairs[i / 2] >> i % 2 * 16, lines.type);
                                 });
  }
}

}  // namespace epilogue

// Finishes runs that start at the same element of several lines. That element is a multiple of
// kRunLength. Unless `Checked`, all of every run lies inside the tile.
template <bool Checked, int Runs>
WF_DEVICE void finish_runs(Run (&sums)[Runs], const TileTarget& target,
                           const epilogue::RunPlaces& places) {
  using namespace epilogue;
  const TileLines& out = target.out;
  if (target.bias.data != nullptr) add<Checked>(sums, target, target.bias, places);
  if (target.accumulate) add<Checked>(sums, target, out, places);
  const bool wide = out.type == FloatType::kFp32;
  if (!moves_whole_runs(target, out)) {
    visit_runs<Runs, 1>(target, out, places, [&](int r, int i, bool inside, char* to) {
      if (wide) {
        write<Checked>(inside, to, sums[r][i]);
      } else {
        write<Checked>(inside, to, static_cast<uint16_t>(narrow(sums[r][i], 0.0F, out.type)));
      }
    });
  } else if (wide) {
    visit_runs<Runs, kRunLength>(target, out, places, [&](int r, int, bool inside, char* to) {
      write<Checked>(inside, to, sums[r]);
    });
  } else {
    visit_runs<Runs, kRunLength>(target, out, places, [&](int r, int, bool inside, char* to) {
      write<Checked>(inside, to,
                     Words<2>{{narrow(sums[r][0], sums[r][1], out.type),
                               narrow(sums[r][2], sums[r][3], out.type)}});
    });
  }
}

}  // namespace wavefit
