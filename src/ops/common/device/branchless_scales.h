// GroupScales with no branch on the format, for a loop that must be scheduled as one block.
#pragma once

#include "ops/common/device/dequant.h"

namespace wavefit {

// Plain scales count as nested ones whose codes are all 0, and mean 1.
class BranchlessScales {
 public:
  using Stored = GroupScales::Stored;

  // The whole workgroup makes it, and passes a barrier before it decodes.
  WF_DEVICE BranchlessScales(const Weight4bit& weight, int code)
      : codes_(static_cast<const uint8_t*>(weight.absmax)),
        factors_(weight.nested() ? weight.nested_absmax : static_cast<float*>(weight.absmax)),
        shift_(isa::opaque(weight.block_shift - kChunkShift)),
        factor_shift_(weight.nested() ? kNestedShift : 0),
        code_(code),
        mask_(weight.nested() ? 0xFF : 0) {
    const bool nested = weight.nested();
    const auto offset = isa::load<float>(nested ? weight.nested_offset : isa::zeros());
    offset_ = nested ? offset : -0.0F;
    WF_NO_UNROLL
    for (int i = isa::thread_x(); i < kNestedCodeSize; i += isa::thread_count()) {
      const auto entry = isa::load<float>(nested ? weight.nested_code + i : isa::zeros());
      isa::store_shared(code_ + 4 * i, nested ? entry : 1.0F);
    }
  }

  [[nodiscard]] WF_DEVICE Stored load(uint32_t chunk) const {
    const uint32_t block = chunk >> shift_;
    return {isa::load<uint8_t>(codes_ + block),
            isa::load<float>(factors_ + (block >> factor_shift_))};
  }

  [[nodiscard]] WF_DEVICE float decode(const Stored& stored) const {
    const auto code = isa::load_shared<float>(code_ + 4 * static_cast<int>(stored.absmax & mask_));
    return isa::rounded_product(code, stored.nested_absmax) + offset_;
  }

 private:
  const uint8_t* codes_;
  const float* factors_;
  int shift_;
  int factor_shift_;
  int code_;
  uint32_t mask_;
  float offset_;
};

}  // namespace wavefit
