// gfx950's conversion from E2M1.
#pragma once

#include "formats/packed_reader.h"
#include "isa/isa.h"

namespace wavefit::isa {

WF_HOST_DEVICE constexpr bool converts_fp4(const Target& target) { return target == kCdna4; }

// The values of a byte of `word`, low nibble first.
WF_DEVICE Vector<float, 2> fp4_to_floats(uint32_t word, int byte) {
#if defined(__gfx950__)
#define WF_CONVERT(constant) __builtin_amdgcn_cvt_scalef32_pk_f32_fp4(word, 1.0F, constant)
  const auto values = byte == 0   ? WF_CONVERT(0)
                      : byte == 1 ? WF_CONVERT(1)
                      : byte == 2 ? WF_CONVERT(2)
                                  : WF_CONVERT(3);
#undef WF_CONVERT
  return {{values[0], values[1]}};
#else
  return {{e2m1_value(word >> 8 * byte & 15), e2m1_value(word >> (8 * byte + 4) & 15)}};
#endif
}

}  // namespace wavefit::isa
