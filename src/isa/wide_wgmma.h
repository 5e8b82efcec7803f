// wgmma of any width, on the leading part of one set of accumulators.
#pragma once

#include "core/floats.h"
#include "isa/hopper.h"

namespace wavefit::isa {

// Each warp holds 16 rows. A lane has four values for each 8 columns, as for mma_16x8x16.
template <int MaxWidth, class Acc = float>
struct WideAccumulators {
  static_assert(MaxWidth % 64 == 0 && MaxWidth <= 256);
  static constexpr int kCount = MaxWidth / 2;

  Acc values[kCount];
};

// The types of two 8-bit operands.
template <ElementType TypeA, ElementType TypeB>
struct BytePair {
  static constexpr ElementType kTypeA = TypeA;
  static constexpr ElementType kTypeB = TypeB;
  using Acc = std::conditional_t<TypeA == ElementType::kInt8, int32_t, float>;
};

template <class T>
concept EightBitTypes = requires { T::kTypeA; };

// Tells the compiler that `value` is written here.
WF_DEVICE void touch(float& value) { asm volatile("" : "+f"(value)); }
WF_DEVICE void touch(int32_t& value) { asm volatile("" : "+r"(value)); }

// A plain assignment under a condition would become a select of every value.
template <int MaxWidth, class Acc>
WF_DEVICE void clear(WideAccumulators<MaxWidth, Acc>& acc) {
  WF_UNROLL
  for (Acc& value : acc.values) {
    if constexpr (std::is_same_v<Acc, float>) {
      asm volatile("mov.b32 %0, 0;" : "=f"(value));
    } else {
      asm volatile("mov.b32 %0, 0;" : "=r"(value));
    }
  }
}

// Plain additions in two branches would be merged, with a register for every addend.
WF_DEVICE void add_in_place(float& value, float addend) {
  asm volatile("add.rn.f32 %0, %0, %1;" : "+f"(value) : "f"(addend));
}

WF_DEVICE void add_in_place(int32_t& value, int32_t addend) {
  asm volatile("add.s32 %0, %0, %1;" : "+r"(value) : "r"(addend));
}

WF_DEVICE void add_in_place(float& value, float addend, float scale) {
  asm volatile("fma.rn.f32 %0, %1, %2, %0;" : "+f"(value) : "f"(addend), "f"(scale));
}

WF_DEVICE void multiply_in_place(float& value, float factor) {
  asm volatile("mul.rn.f32 %0, %0, %1;" : "+f"(value) : "f"(factor));
}

// Waits until at most `Pending` committed groups are unfinished.
template <int Pending>
WF_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// The same, and keeps the compiler from reading `acc` sooner.
template <int Pending = 0, int MaxWidth, class Acc>
WF_DEVICE void wgmma_wait(WideAccumulators<MaxWidth, Acc>& acc) {
  wgmma_wait<Pending>();
  WF_UNROLL
  for (Acc& value : acc.values) touch(value);
}

// clang-format off
#define WF_WIDTHS_TO_64(X, ...) \
  X(16, __VA_ARGS__) X(32, __VA_ARGS__) X(48, __VA_ARGS__) X(64, __VA_ARGS__)
#define WF_WIDTHS_TO_128(X, ...) WF_WIDTHS_TO_64(X, __VA_ARGS__) \
  X(80, __VA_ARGS__) X(96, __VA_ARGS__) X(112, __VA_ARGS__) X(128, __VA_ARGS__)
#define WF_WIDTHS_TO_192(X, ...) WF_WIDTHS_TO_128(X, __VA_ARGS__) \
  X(144, __VA_ARGS__) X(160, __VA_ARGS__) X(176, __VA_ARGS__) X(192, __VA_ARGS__)
#define WF_WIDTHS_TO_256(X, ...) WF_WIDTHS_TO_192(X, __VA_ARGS__) \
  X(208, __VA_ARGS__) X(224, __VA_ARGS__) X(240, __VA_ARGS__) X(256, __VA_ARGS__)

#define WF_ACC_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define WF_ACC_32 WF_ACC_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define WF_ACC_48 WF_ACC_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define WF_ACC_64 WF_ACC_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define WF_ACC_80 WF_ACC_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define WF_ACC_96 WF_ACC_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define WF_ACC_112 WF_ACC_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define WF_ACC_128 WF_ACC_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define WF_ACC_144 WF_ACC_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define WF_ACC_160 WF_ACC_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define WF_ACC_176 WF_ACC_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define WF_ACC_192 WF_ACC_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define WF_ACC_208 WF_ACC_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define WF_ACC_224 WF_ACC_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define WF_ACC_240 WF_ACC_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define WF_ACC_256 WF_ACC_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define WF_BIND_2(as, i) as(acc.values[i]), as(acc.values[(i) + 1])
#define WF_BIND_8(as, i) WF_BIND_2(as, i), WF_BIND_2(as, (i) + 2), WF_BIND_2(as, (i) + 4), WF_BIND_2(as, (i) + 6)
#define WF_BIND_32(as, i) WF_BIND_8(as, i), WF_BIND_8(as, (i) + 8), WF_BIND_8(as, (i) + 16), WF_BIND_8(as, (i) + 24)

// Unused constants stand in for absent accumulators, so that later operands keep their numbers.
#define WF_SKIP_8 "n"(0), "n"(0), "n"(0), "n"(0), "n"(0), "n"(0), "n"(0), "n"(0),
#define WF_SKIP_32 WF_SKIP_8 WF_SKIP_8 WF_SKIP_8 WF_SKIP_8
#define WF_BIND_TO_64(as) WF_BIND_32(as, 0) : WF_SKIP_32 WF_SKIP_32 WF_SKIP_32
#define WF_BIND_TO_128(as) WF_BIND_32(as, 0), WF_BIND_32(as, 32) : WF_SKIP_32 WF_SKIP_32
#define WF_BIND_TO_192(as) WF_BIND_32(as, 0), WF_BIND_32(as, 32), WF_BIND_32(as, 64) : WF_SKIP_32
#define WF_BIND_TO_256(as) WF_BIND_32(as, 0), WF_BIND_32(as, 32), WF_BIND_32(as, 64), WF_BIND_32(as, 96) :

// The choice of width is inside the one statement, so that the loop around it is compiled once.
#define WF_WGMMA_LABEL(width, ...) ", width" #width
#define WF_WGMMA_CASE(width, types, group)                                          \
  "width" #width ":\n"                                                              \
  "wgmma.fence.sync.aligned;\n"                                                     \
  group("wgmma.mma_async.sync.aligned.m64n" #width types " {" WF_ACC_##width "}, ") \
  "wgmma.commit_group.sync.aligned;\n"                                              \
  "bra.uni done;\n"
#define WF_WGMMA_GROUP(most, as, types, group, ...)                                       \
  asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %129, 0;\n"                          \
               "widths: .branchtargets done" WF_WIDTHS_TO_##most(WF_WGMMA_LABEL, 0) ";\n" \
               "brx.idx.uni %128, widths;\n"                                              \
               WF_WIDTHS_TO_##most(WF_WGMMA_CASE, types, group) "done:\n}"                \
               : WF_BIND_TO_##most(as)                                                    \
                 "r"(num_n16_tiles), "r"(int{accumulate}), "n"(int{BMnMajor}), __VA_ARGS__)
#define WF_WGMMA_FIXED(width, most, as, types, group, ...)                                         \
  if constexpr (Width == (width)) {                                                                \
    asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %129, 0;\n"                                 \
                 "wgmma.fence.sync.aligned;\n"                                                     \
                 group("wgmma.mma_async.sync.aligned.m64n" #width types " {" WF_ACC_##width "}, ") \
                 "wgmma.commit_group.sync.aligned;\n}"                                             \
                 : WF_BIND_TO_##most(as) "n"(0), WF_ADDS, "n"(0), __VA_ARGS__);                    \
  }
#define WF_WGMMA_FIXED_AS(...)                         \
  if constexpr (MaxWidth == 64) {                      \
    WF_WIDTHS_TO_64(WF_WGMMA_FIXED, 64, __VA_ARGS__)   \
  } else if constexpr (MaxWidth == 128) {              \
    WF_WIDTHS_TO_128(WF_WGMMA_FIXED, 128, __VA_ARGS__) \
  } else {                                             \
    WF_WIDTHS_TO_256(WF_WGMMA_FIXED, 256, __VA_ARGS__) \
  }
#define WF_WGMMA_STEP(width, most, as, types, end)                                       \
  if constexpr (Width == (width)) {                                                      \
    asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %128, 0;\n"                       \
                 "wgmma.mma_async.sync.aligned.m64n" #width types " {" WF_ACC_##width    \
                 "}, %129, %130, add" end ";\n}"                                         \
                 : WF_BIND_TO_##most(as) "r"(int{accumulate}), "l"(a), "l"(b),           \
                   "n"(int{AMnMajor}), "n"(int{BMnMajor}));                              \
  }
#define WF_WGMMA_STEP_AS(...)                         \
  if constexpr (MaxWidth == 64) {                     \
    WF_WIDTHS_TO_64(WF_WGMMA_STEP, 64, __VA_ARGS__)   \
  } else if constexpr (MaxWidth == 128) {             \
    WF_WIDTHS_TO_128(WF_WGMMA_STEP, 128, __VA_ARGS__) \
  } else if constexpr (MaxWidth == 192) {             \
    WF_WIDTHS_TO_192(WF_WGMMA_STEP, 192, __VA_ARGS__) \
  } else {                                            \
    WF_WIDTHS_TO_256(WF_WGMMA_STEP, 256, __VA_ARGS__) \
  }
#define WF_WGMMA_GROUP_AS(...)            \
  if constexpr (MaxWidth == 64) {         \
    WF_WGMMA_GROUP(64, __VA_ARGS__);      \
  } else if constexpr (MaxWidth == 128) { \
    WF_WGMMA_GROUP(128, __VA_ARGS__);     \
  } else {                                \
    WF_WGMMA_GROUP(256, __VA_ARGS__);     \
  }
#define WF_WGMMA_GROUP_OF_T(...)                              \
  if constexpr (std::is_same_v<T, Bf16>) {                    \
    WF_WGMMA_GROUP_AS("+f", "k16.f32.bf16.bf16", __VA_ARGS__) \
  } else {                                                    \
    WF_WGMMA_GROUP_AS("+f", "k16.f32.f16.f16", __VA_ARGS__)   \
  }
#define WF_WGMMA_OF_FP8(issue, a_type)                                             \
  if constexpr (T::kTypeB == ElementType::kE4m3fn) {                               \
    issue("+f", "k32.f32." a_type ".e4m3", WF_FP8_FROM_SHARED, WF_SHARED_OPERANDS) \
  } else {                                                                         \
    issue("+f", "k32.f32." a_type ".e5m2", WF_FP8_FROM_SHARED, WF_SHARED_OPERANDS) \
  }
#define WF_WGMMA_OF_BYTES(issue)                                          \
  if constexpr (T::kTypeA == ElementType::kInt8) {                        \
    issue("+r", "k32.s32.s8.s8", WF_INT8_FROM_SHARED, WF_SHARED_OPERANDS) \
  } else if constexpr (T::kTypeA == ElementType::kE4m3fn) {               \
    WF_WGMMA_OF_FP8(issue, "e4m3")                                        \
  } else {                                                                \
    WF_WGMMA_OF_FP8(issue, "e5m2")                                        \
  }
#define WF_FOUR_FROM_SHARED(start, end)                 \
  start "%132, %136, add" end start "%133, %137, 1" end \
  start "%134, %138, 1" end start "%135, %139, 1" end
#define WF_FROM_SHARED(start) WF_FOUR_FROM_SHARED(start, ", 1, 1, %131, %130;\n")
#define WF_FP8_FROM_SHARED(start) WF_FOUR_FROM_SHARED(start, ", 1, 1;\n")
#define WF_INT8_FROM_SHARED(start) WF_FOUR_FROM_SHARED(start, ";\n")
#define WF_WORDS(x) "r"((x)[0]), "r"((x)[1]), "r"((x)[2]), "r"((x)[3])
#define WF_DESCRIPTORS(x) "l"((x)[0].descriptor), "l"((x)[1].descriptor), "l"((x)[2].descriptor), "l"((x)[3].descriptor)
#define WF_SHARED_OPERANDS "n"(int{AMnMajor}), WF_DESCRIPTORS(a), WF_DESCRIPTORS(b)
#define WF_FROM_REGISTERS(start)                             \
  start "{%131, %132, %133, %134}, %139, add, 1, 1, %130;\n" \
  start "{%135, %136, %137, %138}, %140, 1, 1, 1, %130;\n"
// clang-format on

// The descriptor of an operand in shared memory.
template <bool MnMajor>
struct SharedOperand {
  uint64_t descriptor;
};

// Starts and commits acc[64, 16 * num_n16_tiles] = a x b^T (+ acc, if `accumulate`), over K steps
// of 32 bytes. The whole warpgroup gives the same num_n16_tiles, from 0 to MaxWidth / 16.
template <class T, int MaxWidth, class Acc, bool AMnMajor, bool BMnMajor>
WF_DEVICE void wgmma_group(WideAccumulators<MaxWidth, Acc>& acc, int num_n16_tiles,
                           const SharedOperand<AMnMajor> (&a)[4],
                           const SharedOperand<BMnMajor> (&b)[4], bool accumulate) {
  if constexpr (EightBitTypes<T>) {
    WF_WGMMA_OF_BYTES(WF_WGMMA_GROUP_AS)
  } else {
    WF_WGMMA_GROUP_OF_T(WF_FROM_SHARED, WF_SHARED_OPERANDS)
  }
}

// One such K step of a fixed width, from two descriptors, with no fence and no commit.
template <class T, int Width, bool AMnMajor, bool BMnMajor, int MaxWidth, class Acc>
WF_DEVICE void wgmma_step(WideAccumulators<MaxWidth, Acc>& acc, uint64_t a, uint64_t b,
                          bool accumulate) {
  if constexpr (std::is_same_v<T, Bf16>) {
    WF_WGMMA_STEP_AS("+f", "k16.f32.bf16.bf16", ", 1, 1, %131, %132")
  } else if constexpr (std::is_same_v<T, Fp16>) {
    WF_WGMMA_STEP_AS("+f", "k16.f32.f16.f16", ", 1, 1, %131, %132")
  } else if constexpr (T::kTypeA == ElementType::kInt8) {
    WF_WGMMA_STEP_AS("+r", "k32.s32.s8.s8", "")
  } else if constexpr (T::kTypeA == ElementType::kE5m2) {
    static_assert(T::kTypeB == ElementType::kE4m3fn);
    WF_WGMMA_STEP_AS("+f", "k32.f32.e5m2.e4m3", ", 1, 1")
  } else if constexpr (T::kTypeB == ElementType::kE5m2) {
    WF_WGMMA_STEP_AS("+f", "k32.f32.e4m3.e5m2", ", 1, 1")
  } else {
    WF_WGMMA_STEP_AS("+f", "k32.f32.e4m3.e4m3", ", 1, 1")
  }
}

// As wgmma_group, for 8-bit operands and a fixed width, without accumulating.
template <class T, int Width, int MaxWidth, class Acc, bool AMnMajor>
WF_DEVICE void wgmma_overwrite(WideAccumulators<MaxWidth, Acc>& acc,
                               const SharedOperand<AMnMajor> (&a)[4],
                               const SharedOperand<false> (&b)[4]) {
  static_assert(Width % 16 == 0 && Width <= MaxWidth && MaxWidth <= 128);
#define WF_ADDS "n"(0)
  WF_WGMMA_OF_BYTES(WF_WGMMA_FIXED_AS)
#undef WF_ADDS
}

// As wgmma_group above, with `a` in registers, laid out as for mma_16x8x16.
template <class T, int MaxWidth, bool BMnMajor>
WF_DEVICE void wgmma_group(WideAccumulators<MaxWidth>& acc, int num_n16_tiles,
                           const Words<4> (&a)[2], const SharedOperand<BMnMajor> (&b)[2],
                           bool accumulate) {
  WF_WGMMA_GROUP_OF_T(WF_FROM_REGISTERS, WF_WORDS(a[0]), WF_WORDS(a[1]), "l"(b[0].descriptor),
                      "l"(b[1].descriptor))
}

// The same for a fixed width and a K-major `b`.
template <class T, int Width, int MaxWidth>
WF_DEVICE void wgmma_fixed(WideAccumulators<MaxWidth>& acc, const Words<4> (&a)[2],
                           const SharedOperand<false> (&b)[2], bool accumulate) {
#define WF_ADDS "r"(int{accumulate})
#define WF_FIXED_OF(types)                                                          \
  WF_WGMMA_FIXED_AS("+f", types, WF_FROM_REGISTERS, WF_WORDS(a[0]), WF_WORDS(a[1]), \
                    "l"(b[0].descriptor), "l"(b[1].descriptor))
  if constexpr (std::is_same_v<T, Bf16>) {
    WF_FIXED_OF("k16.f32.bf16.bf16")
  } else {
    WF_FIXED_OF("k16.f32.f16.f16")
  }
#undef WF_FIXED_OF
#undef WF_ADDS
}

}  // namespace wavefit::isa
