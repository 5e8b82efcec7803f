// The CPU GEMMs' blocks of outputs, and their epilogue.
#pragma once

#include "backends/cpu/access.h"
#include "backends/cpu/inner_loops.h"
#include "formats/packed_reader.h"
#include "ops/matmul/common/matmul.h"

namespace wavefit::cpu {

struct Span {
  int64_t begin;
  int64_t end;

  [[nodiscard]] int length() const { return static_cast<int>(end - begin); }

  // Tile `index`, of tiles that are `size` long.
  [[nodiscard]] Span tile(int64_t index, int size) const {
    return {begin + index * size, min(begin + (index + 1) * size, end)};
  }
};

struct Block {
  int batch;
  Span rows;
  Span columns;
};

class Output {
 public:
  // With an `order`, the block's row i is the output's row order[i].
  Output(const Matmul& matmul, const Block& block, const int32_t* order = nullptr)
      : matmul_(matmul), block_(block), order_(order) {}

  // `acc` is indexed by column, then by row.
  template <class Accumulators>
  void store(Accumulators& acc) const {
    const auto add = [](float& sum, auto value) { sum += to_float(value); };
    matmul_.epilogue.apply(
        acc,
        [&](Accumulators& values) {
          if (matmul_.bias.data != nullptr) visit(matmul_.bias, matmul_.bias_type, values, add);
        },
        [&](Accumulators& values) { visit(matmul_.out, matmul_.out_type, values, add); });
    if (order_ != nullptr || matmul_.out.row_stride != 1) {
      return visit(matmul_.out, matmul_.out_type, acc,
                   []<class T>(float sum, T& out) { out = round_to<T>(sum); });
    }
    for (int c = 0; c < block_.columns.length(); ++c) {
      const int64_t first =
          matmul_.out.index(block_.batch, block_.rows.begin, block_.columns.begin + c);
      inner_loops().narrow(
          acc[c], matmul_.out_type, block_.rows.length(),
          static_cast<char*>(matmul_.out.data) + first * size_of(matmul_.out_type));
    }
  }

 private:
  // Pairs each accumulator with its element of `stack`, in the order of the output's memory.
  template <class Accumulators, class Visitor>
  void visit(const MatrixStack& stack, FloatType type, Accumulators& acc,
             const Visitor& visitor) const {
    const int rows = block_.rows.length();
    const int columns = block_.columns.length();
    with_type(type, [&]<class T>(T) {
      const auto pair = [&](int r, int c) {
        const auto row = static_cast<int>(block_.rows.begin + r);
        visitor(acc[c][r],
                *stack.at<T>(block_.batch,
                             order_ == nullptr ? row : column_at<Access>(order_, row, matmul_.m),
                             block_.columns.begin + c));
      };
      if (matmul_.out_is_row_major()) {
        for (int r = 0; r < rows; ++r) {
          for (int c = 0; c < columns; ++c) pair(r, c);
        }
      } else {
        for (int c = 0; c < columns; ++c) {
          for (int r = 0; r < rows; ++r) pair(r, c);
        }
      }
    });
  }

  const Matmul& matmul_;
  Block block_;
  const int32_t* order_;
};

}  // namespace wavefit::cpu
