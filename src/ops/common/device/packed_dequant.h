// Decodes a packed weight of any format to fp32, as Dequant does one in bitsandbytes' layout.
#pragma once

#include "formats/packed_reader.h"
#include "formats/quantized_weight.h"
#include "ops/common/device/access.h"

namespace wavefit {

struct PackedDequant {
  using Weight = PackedWeight;
  static constexpr int kVector = packed::kOctet;

  WF_DEVICE PackedDequant(const Weight& /*weight*/, int /*tables*/) {}

  // The first `count` are the weight's from `first` on, which starts an octet. The rest are zeros.
  WF_DEVICE static void vector(float (&values)[kVector], const Weight& weight, int64_t first,
                               int count) {
    PackedRow<DeviceAccess>(weight, first >> kPackedRowShift)
        .octet(values, static_cast<unsigned>(first));
    WF_UNROLL
    for (int i = 0; i < kVector; ++i) values[i] = i < count ? values[i] : 0.0F;
  }
};

}  // namespace wavefit
