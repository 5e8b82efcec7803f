// A wave's priority among those of its SIMD, from 0 to 3. Only AMD has one.
#pragma once

#include "isa/isa.h"

namespace wavefit::isa {

template <int Priority>
WF_DEVICE void set_priority() {
#if defined(__HIP__)
  __builtin_amdgcn_s_setprio(Priority);
#endif
}

}  // namespace wavefit::isa
