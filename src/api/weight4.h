// Checks the description of a 4-bit weight.
#pragma once

#include <array>

#include "api/tensors.h"
#include "formats/quantized_weight.h"

namespace wavefit {

void check_block_size(int32_t block_size);
int64_t weight_element_count(Shape shape);

struct CheckedWeight4 {
  wavefit_weight_4bit view;
  QuantizedWeight operand;
  std::array<Footprint, 5> footprints;

  [[nodiscard]] Shape shape() const { return {{view.sizes, static_cast<size_t>(view.rank)}}; }
};

CheckedWeight4 check_weight4(const wavefit_weight_4bit* weight);

// Of a problem to plan.
int block_size_of(const wavefit_problem& problem);

// A problem's weight of [batches, rows, columns], with no memory and so as if aligned.
QuantizedWeight described_weight(const wavefit_problem& problem, Shape stored);

int32_t dtype_of(ScaleType type);

}  // namespace wavefit
