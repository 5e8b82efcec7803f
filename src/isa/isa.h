// The instruction wrappers. Kernels reach memory and other lanes through these alone.
//
// Shared memory is one block, sized at launch and addressed in bytes from shared_base(). A warp is
// 32 consecutive threads on every target.
#pragma once

#include <cstdint>
#include <type_traits>

#include "arch/matrix_fragments.h"
#include "arch/target.h"
#include "core/annotations.h"

// As X, this compiles a list of ops/common/instances.h.
#define WF_INSTANTIATE(name, Class, ...) WF_DEFINE_KERNEL(name, Class __VA_OPT__(<__VA_ARGS__>))

namespace wavefit {

inline constexpr int kWarpSize = 32;

// N values that move in one access.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T items[N];

  WF_DEVICE T& operator[](int i) { return items[i]; }
  WF_DEVICE const T& operator[](int i) const { return items[i]; }
};

template <int N>
using Words = Vector<uint32_t, N>;

template <MatrixInstruction I>
using MatrixAccumulator = std::conditional_t<I.type == MatrixType::kInt8, int32_t, float>;

template <MatrixInstruction I>
using MatrixAccumulators = Vector<MatrixAccumulator<I>, I.accumulators()>;

}  // namespace wavefit

#if defined(__HIP__)
#include "isa/amd.h"
#elif defined(__CUDACC__)
#include "isa/nvidia.h"
#else
#include "isa/simulated.h"
#endif
