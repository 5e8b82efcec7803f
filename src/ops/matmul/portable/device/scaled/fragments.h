// A wave's fragments and accumulators.
#pragma once

#include "ops/matmul/common/device/accumulators.h"
#include "ops/matmul/common/device/widen.h"
#include "ops/matmul/portable/scaled_config.h"

namespace wavefit::scaled {

struct ThreadCoords {
  int index;
  int lane;
  int first_row;  // of its wave
};

template <ScaledShape S>
WF_DEVICE ThreadCoords thread_coords() {
  constexpr unsigned kLanes = S.lanes();
  constexpr unsigned kThreads = S.threads();
  const unsigned thread = static_cast<unsigned>(isa::opaque(isa::thread_x())) % kThreads;
  return {static_cast<int>(thread), static_cast<int>(thread % kLanes),
          static_cast<int>(thread / kLanes) * S.wave_rows};
}

// One of the two vectors that widening makes of `vector`, or else `vector` itself.
template <ScaledShape S, MatrixType Type>
WF_DEVICE Words<4> plane_of(const Words<4>& vector, int plane) {
  if constexpr (S.widens()) {
    const Words<2> first = widen<Type>(vector[2 * plane]);
    const Words<2> second = widen<Type>(vector[2 * plane + 1]);
    return {{first[0], first[1], second[0], second[1]}};
  } else {
    return vector;
  }
}

// Undoes the scaling from widening both operands.
WF_HOST_DEVICE constexpr float widening_factor(const ScaledShape& shape) {
  const auto of = [&](MatrixType type) {
    return shape.widens() && type == MatrixType::kFp8 ? 256.0F : 1.0F;
  };
  return of(type_of_a(shape.variant.type)) * of(type_of_b(shape.variant.type));
}

// Sixteen rows over one K step. Vector i has the rows of access i % kHalves, the plane of
// plane_in(), and the K of access_in().
template <ScaledShape S>
struct Fragment {
  static constexpr int kHalves = ScaledShape::kFragmentRows / S.access_rows();
  static constexpr int kPlanes = S.planes();
  static constexpr int kVectors = S.fragment_reads();
  static constexpr int kKSteps = S.k_steps();
  static constexpr int kAccesses = S.k_step_accesses();

  WF_DEVICE static int plane_in(int vector) { return vector / kHalves % kPlanes; }

  // Among a K block's accesses. K steps count from its end.
  WF_DEVICE static int access_in(int k_step, int vector) {
    return (kKSteps - 1 - k_step) * kAccesses + vector / (kHalves * kPlanes);
  }

  Words<4> vectors[kVectors];
};

template <ScaledShape S>
using MmaAccumulators =
    FragmentAccumulators<FragmentShape{S.target},
                         std::conditional_t<S.variant.type == MatrixType::kInt8, int32_t, float>>;

template <ScaledShape S>
WF_DEVICE void fragment_mma(MmaAccumulators<S>& acc, const Fragment<S>& weight,
                            const Fragment<S>& tokens) {
  constexpr MatrixType kType = S.widens() ? MatrixType::kFp16 : S.variant.type;
  constexpr int kVectors = Fragment<S>::kVectors;
  if constexpr (S.target.has_mma()) {
    WF_UNROLL
    for (int v = 0; v < kVectors; v += 2) {
      const Words<4>* w = weight.vectors + v;
      const Words<4>* t = tokens.vectors + v;
      WF_UNROLL
      for (int i = 0; i < 4; i += 2) {
        acc.template mma<kType>(Words<4>{{w[0][i], w[1][i], w[0][i + 1], w[1][i + 1]}},
                                Words<4>{{t[0][i], t[0][i + 1], t[1][i], t[1][i + 1]}});
      }
    }
  } else {
    using All = Words<4 * kVectors>;
    acc.template mma<kType>(bit_cast<All>(weight), bit_cast<All>(tokens));
  }
}

// With block scales, these are floats even for int8.
template <ScaledShape S>
struct WaveAccumulators {
  static constexpr int kFragmentsM = S.wave_rows / ScaledShape::kFragmentRows;
  static constexpr int kFragmentsN = S.variant.tokens / ScaledShape::kFragmentRows;

  using Acc = std::conditional_t<S.variant.has_blocks,
                                 FragmentAccumulators<FragmentShape{S.target}>, MmaAccumulators<S>>;

  Acc at[kFragmentsN][kFragmentsM];
};

}  // namespace wavefit::scaled
