// A TMA descriptor: a view of batches of rows.
#pragma once

#include <cstdint>

namespace wavefit {

// Opaque; the driver fills it in.
struct alignas(64) TensorMap {
  uint64_t words[16];
};

// A box is some rows of this many bytes. In shared memory its 16-byte vectors are swizzled.
inline constexpr int kBoxRowBytes = 128;

// A box starts on a multiple of this, where the swizzle repeats.
inline constexpr int kBoxAlignment = 1024;

}  // namespace wavefit
