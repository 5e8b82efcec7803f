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

  WF_DEVICE static bool has_whole_vectors(const Weight& /*weight*/, int length) {
    return length % kVector == 0;
  }

  using Fetched = StoredOctet;

  WF_DEVICE static Fetched fetch(const Weight& weight, int64_t first) {
    return PackedRow<DeviceAccess>(weight, first >> kPackedRowShift)
        .stored_octet(static_cast<unsigned>(first));
  }

  WF_DEVICE static void decode(float (&values)[kVector], const Fetched& fetched,
                               const Weight& weight, int64_t first) {
    fetched.decode<DeviceAccess>(values, weight.format, static_cast<unsigned>(first));
  }

  // The first `count` are the weight's from `first` on, which starts an octet. The rest are zeros.
  WF_DEVICE static void vector(float (&values)[kVector], const Weight& weight, int64_t first,
                               int count) {
    decode(values, fetch(weight, first), weight, first);
    WF_UNROLL
    for (int i = 0; i < kVector; ++i) values[i] = i < count ? values[i] : 0.0F;
  }
};

}  // namespace wavefit
