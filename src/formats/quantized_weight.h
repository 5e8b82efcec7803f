// The weight of a 4-bit GEMM, in either layout.
#pragma once

#include <optional>

#include "core/matrix.h"
#include "formats/bnb4.h"
#include "formats/packed.h"

namespace wavefit {

// A GEMM names an element of a packed weight by its padded row, shifted by this, plus its column.
inline constexpr int kPackedRowShift = 32;

struct QuantizedWeight {
  Weight4bit bnb = {};  // unless it is packed
  std::optional<PackedWeight> packed;

  [[nodiscard]] bool is_empty() const {
    return packed ? packed->batches == 0 || packed->rows == 0 || packed->columns == 0
                  : bnb.count == 0;
  }

  // As a GEMM's operand of [batches, rows, k], with null data. It is stored so if `transpose`, and
  // else as [batches, k, rows].
  [[nodiscard]] MatrixStack stack(int64_t rows, int64_t k, bool transpose) const {
    const bool in_strips = packed && !is_empty();
    const int64_t pitch = in_strips ? int64_t{1} << kPackedRowShift : transpose ? k : rows;
    const int64_t size = in_strips ? pitch * packed->strips * packed::kStripRows : rows * k;
    return {nullptr, size, transpose ? pitch : 1, transpose ? 1 : pitch};
  }
};

}  // namespace wavefit
