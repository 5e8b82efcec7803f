#pragma once

#include "ops/common/instances.h"
#include "ops/transpose/config.h"

namespace wavefit {

struct CastVariant {
  FloatType type;
  bool ragged;

  bool operator==(const CastVariant&) const = default;
};

}  // namespace wavefit

// clang-format off
#define WF_PACKED_BYTES(X, name, ...)                          \
  X(name##_b8, PackedTranspose, packed_tile(8, __VA_ARGS__))   \
  X(name##_b16, PackedTranspose, packed_tile(16, __VA_ARGS__)) \
  X(name##_b32, PackedTranspose, packed_tile(32, __VA_ARGS__)) \
  X(name##_b64, PackedTranspose, packed_tile(64, __VA_ARGS__))

#define WF_PACKED_FORMS(X, name, ragged)                \
  X(name##_b4, PackedTranspose, packed_tile(4, ragged)) \
  WF_PACKED_BYTES(X, name, ragged)                      \
  WF_PACKED_BYTES(X, name##_spanning, ragged, true)

#define WF_PACKED(X)                          \
  WF_PACKED_FORMS(X, transpose_packed, false) \
  WF_PACKED_FORMS(X, transpose_packed_ragged, true)

#define WF_GATHER(X)                           \
  X(transpose_gather_b4, GatherTranspose, 4)   \
  X(transpose_gather_b8, GatherTranspose, 8)   \
  X(transpose_gather_b16, GatherTranspose, 16) \
  X(transpose_gather_b32, GatherTranspose, 32) \
  X(transpose_gather_b64, GatherTranspose, 64) \
  X(transpose_gather_b128, GatherTranspose, 128)

#define WF_CAST(X)                                                 \
  WF_FOR_FLOATS(X, cast_transpose, CastKernel, CastVariant, false) \
  WF_FOR_FLOATS(X, cast_transpose_ragged, CastKernel, CastVariant, true)

#define WF_KERNELS_transpose(X) WF_PACKED(X) WF_GATHER(X)

#define WF_KERNELS_cast(X) WF_CAST(X) X(cast_transpose_clear, ClearWord)
// clang-format on
