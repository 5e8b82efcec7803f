// Warpgroup MMA of any width, on the leading part of one set of sums.
#pragma once

#include "core/floats.h"
#include "isa/hopper.h"

namespace wavefit::isa {

// Each warp holds 16 rows. Its sums come in fours for each 8 columns, as those of mma_16x8x16 do.
template <int MostWidth, class Sum = float>
struct WideAccumulators {
  static_assert(MostWidth == 64 || MostWidth == 128 || MostWidth == 256);
  static constexpr int kCount = MostWidth / 2;

  Sum values[kCount];
};

// The types of two 8-bit operands.
template <ElementType Left, ElementType Right>
struct BytePair {
  static constexpr ElementType kLeft = Left;
  static constexpr ElementType kRight = Right;
  using Sum = std::conditional_t<Left == ElementType::kInt8, int32_t, float>;
};

template <class T>
concept EightBitTypes = requires { T::kLeft; };

// Tells the compiler that `sum` is written here.
WF_DEVICE void touch(float& sum) { asm volatile("" : "+f"(sum)); }
WF_DEVICE void touch(int32_t& sum) { asm volatile("" : "+r"(sum)); }

// A plain assignment under a condition would become a select of every sum.
template <int MostWidth, class Sum>
WF_DEVICE void clear(WideAccumulators<MostWidth, Sum>& sums) {
  WF_UNROLL
  for (Sum& sum : sums.values) {
    if constexpr (std::is_same_v<Sum, float>) {
      asm volatile("mov.b32 %0, 0;" : "=f"(sum));
    } else {
      asm volatile("mov.b32 %0, 0;" : "=r"(sum));
    }
  }
}

// Plain additions in two branches would be merged, with a register for every addend.
WF_DEVICE void add_in_place(float& sum, float addend) {
  asm volatile("add.rn.f32 %0, %0, %1;" : "+f"(sum) : "f"(addend));
}

WF_DEVICE void add_in_place(int32_t& sum, int32_t addend) {
  asm volatile("add.s32 %0, %0, %1;" : "+r"(sum) : "r"(addend));
}

WF_DEVICE void add_in_place(float& sum, float addend, float scale) {
  asm volatile("fma.rn.f32 %0, %1, %2, %0;" : "+f"(sum) : "f"(addend), "f"(scale));
}

// Waits until at most `Pending` committed groups are unfinished.
template <int Pending>
WF_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Waits for them all, and keeps the compiler from reading `sums` sooner.
template <int MostWidth, class Sum>
WF_DEVICE void wgmma_wait(WideAccumulators<MostWidth, Sum>& sums) {
  wgmma_wait<0>();
  WF_UNROLL
  for (Sum& sum : sums.values) touch(sum);
}

// clang-format off
#define WF_WIDTHS_TO_64(X, ...) \
  X(16, __VA_ARGS__) X(32, __VA_ARGS__) X(48, __VA_ARGS__) X(64, __VA_ARGS__)
#define WF_WIDTHS_TO_128(X, ...) WF_WIDTHS_TO_64(X, __VA_ARGS__) \
  X(80, __VA_ARGS__) X(96, __VA_ARGS__) X(112, __VA_ARGS__) X(128, __VA_ARGS__)
#define WF_WIDTHS_TO_256(X, ...) WF_WIDTHS_TO_128(X, __VA_ARGS__) \
  X(144, __VA_ARGS__) X(160, __VA_ARGS__) X(176, __VA_ARGS__) X(192, __VA_ARGS__) \
  X(208, __VA_ARGS__) X(224, __VA_ARGS__) X(240, __VA_ARGS__) X(256, __VA_ARGS__)

#define WF_SUMS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define WF_SUMS_32 WF_SUMS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define WF_SUMS_48 WF_SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define WF_SUMS_64 WF_SUMS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define WF_SUMS_80 WF_SUMS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define WF_SUMS_96 WF_SUMS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define WF_SUMS_112 WF_SUMS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define WF_SUMS_128 WF_SUMS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define WF_SUMS_144 WF_SUMS_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define WF_SUMS_160 WF_SUMS_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define WF_SUMS_176 WF_SUMS_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define WF_SUMS_192 WF_SUMS_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define WF_SUMS_208 WF_SUMS_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define WF_SUMS_224 WF_SUMS_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define WF_SUMS_240 WF_SUMS_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define WF_SUMS_256 WF_SUMS_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define WF_BIND_2(as, i) as(sums.values[i]), as(sums.values[(i) + 1])
#define WF_BIND_8(as, i) WF_BIND_2(as, i), WF_BIND_2(as, (i) + 2), WF_BIND_2(as, (i) + 4), WF_BIND_2(as, (i) + 6)
#define WF_BIND_32(as, i) WF_BIND_8(as, i), WF_BIND_8(as, (i) + 8), WF_BIND_8(as, (i) + 16), WF_BIND_8(as, (i) + 24)

// Unused constants take the place of absent sums, so that the later operands keep their numbers.
#define WF_SKIP_8 "n"(0), "n"(0), "n"(0), "n"(0), "n"(0), "n"(0), "n"(0), "n"(0),
#define WF_SKIP_32 WF_SKIP_8 WF_SKIP_8 WF_SKIP_8 WF_SKIP_8
#define WF_BIND_TO_64(as) WF_BIND_32(as, 0) : WF_SKIP_32 WF_SKIP_32 WF_SKIP_32
#define WF_BIND_TO_128(as) WF_BIND_32(as, 0), WF_BIND_32(as, 32) : WF_SKIP_32 WF_SKIP_32
#define WF_BIND_TO_256(as) WF_BIND_32(as, 0), WF_BIND_32(as, 32), WF_BIND_32(as, 64), WF_BIND_32(as, 96) :

// The choice of width is inside the one statement, so that the loop around it is compiled once.
#define WF_WGMMA_LABEL(width, ...) ", width" #width
#define WF_WGMMA_CASE(width, types, group)                                                 \
  "width" #width ":\n"                                                                     \
  "wgmma.fence.sync.aligned;\n"                                                            \
  group("wgmma.mma_async.sync.aligned.m64n" #width types " {" WF_SUMS_##width "}, ")       \
  "wgmma.commit_group.sync.aligned;\n"                                                     \
  "bra.uni done;\n"
#define WF_WGMMA_GROUP(most, as, types, group, ...)                                        \
  asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %129, 0;\n"                           \
               "widths: .branchtargets done" WF_WIDTHS_TO_##most(WF_WGMMA_LABEL, 0) ";\n"  \
               "brx.idx.uni %128, widths;\n"                                               \
               WF_WIDTHS_TO_##most(WF_WGMMA_CASE, types, group) "done:\n}"                 \
               : WF_BIND_TO_##most(as)                                                     \
                 "r"(num_n16_tiles), "r"(int{accumulate}), "n"(int{BMnMajor}), __VA_ARGS__)
#define WF_WGMMA_FIXED(width, most, as, types, group, ...)                                 \
  if constexpr (Width == (width)) {                                                        \
    asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %129, 0;\n"                         \
                 "wgmma.fence.sync.aligned;\n"                                             \
                 group("wgmma.mma_async.sync.aligned.m64n" #width types " {" WF_SUMS_##width "}, ") \
                 "wgmma.commit_group.sync.aligned;\n}"                                     \
                 : WF_BIND_TO_##most(as) "n"(0), "n"(0), "n"(0), __VA_ARGS__);             \
  }
#define WF_WGMMA_FIXED_AS(...)                                                             \
  if constexpr (MostWidth == 64) {                                                         \
    WF_WIDTHS_TO_64(WF_WGMMA_FIXED, 64, __VA_ARGS__)                                       \
  } else {                                                                                 \
    WF_WIDTHS_TO_128(WF_WGMMA_FIXED, 128, __VA_ARGS__)                                     \
  }
#define WF_WGMMA_GROUP_AS(...)                                                             \
  if constexpr (MostWidth == 64) {                                                         \
    WF_WGMMA_GROUP(64, __VA_ARGS__);                                                       \
  } else if constexpr (MostWidth == 128) {                                                 \
    WF_WGMMA_GROUP(128, __VA_ARGS__);                                                      \
  } else {                                                                                 \
    WF_WGMMA_GROUP(256, __VA_ARGS__);                                                      \
  }
#define WF_WGMMA_GROUP_OF_T(...)                                                           \
  if constexpr (std::is_same_v<T, Bf16>) {                                                 \
    WF_WGMMA_GROUP_AS("+f", "k16.f32.bf16.bf16", __VA_ARGS__)                              \
  } else {                                                                                 \
    WF_WGMMA_GROUP_AS("+f", "k16.f32.f16.f16", __VA_ARGS__)                                \
  }
#define WF_WGMMA_OF_FP8(issue, left)                                                       \
  if constexpr (T::kRight == ElementType::kE4m3fn) {                                       \
    issue("+f", "k32.f32." left ".e4m3", WF_FP8_FROM_SHARED, WF_SHARED_SLICES)             \
  } else {                                                                                 \
    issue("+f", "k32.f32." left ".e5m2", WF_FP8_FROM_SHARED, WF_SHARED_SLICES)             \
  }
#define WF_WGMMA_OF_BYTES(issue)                                                           \
  if constexpr (T::kLeft == ElementType::kInt8) {                                          \
    issue("+r", "k32.s32.s8.s8", WF_INT8_FROM_SHARED, WF_SHARED_SLICES)                    \
  } else if constexpr (T::kLeft == ElementType::kE4m3fn) {                                 \
    WF_WGMMA_OF_FP8(issue, "e4m3")                                                         \
  } else {                                                                                 \
    WF_WGMMA_OF_FP8(issue, "e5m2")                                                         \
  }
#define WF_FOUR_FROM_SHARED(start, end)                                                    \
  start "%132, %136, add" end start "%133, %137, 1" end                                    \
  start "%134, %138, 1" end start "%135, %139, 1" end
#define WF_FROM_SHARED(start) WF_FOUR_FROM_SHARED(start, ", 1, 1, %131, %130;\n")
#define WF_FP8_FROM_SHARED(start) WF_FOUR_FROM_SHARED(start, ", 1, 1;\n")
#define WF_INT8_FROM_SHARED(start) WF_FOUR_FROM_SHARED(start, ";\n")
#define WF_WORDS(x) "r"((x)[0]), "r"((x)[1]), "r"((x)[2]), "r"((x)[3])
#define WF_DESCRIPTORS(x) "l"((x)[0].descriptor), "l"((x)[1].descriptor), "l"((x)[2].descriptor), "l"((x)[3].descriptor)
#define WF_SHARED_SLICES "n"(int{AMnMajor}), WF_DESCRIPTORS(a), WF_DESCRIPTORS(b)
#define WF_FROM_REGISTERS(start)                                                           \
  start "{%131, %132, %133, %134}, %139, add, 1, 1, %130;\n"                               \
  start "{%135, %136, %137, %138}, %140, 1, 1, 1, %130;\n"
// clang-format on

// A descriptor of lines in shared memory.
template <bool MnMajor>
struct SharedOperand {
  uint64_t descriptor;
};

// Starts and commits sums[64, 16 * sixteens] = a x b^T (+ sums, if `accumulate`), for slices that
// are each 32 bytes deep. The whole warpgroup gives the same `sixteens`, from 0 to MostWidth / 16.
template <class T, int MostWidth, class Sum, bool AMnMajor, bool BMnMajor>
WF_DEVICE void wgmma_group(WideAccumulators<MostWidth, Sum>& sums, int num_n16_tiles,
                           const SharedOperand<AMnMajor> (&a)[4],
                           const SharedOperand<BMnMajor> (&b)[4], bool accumulate) {
  if constexpr (EightBitTypes<T>) {
    WF_WGMMA_OF_BYTES(WF_WGMMA_GROUP_AS)
  } else {
    WF_WGMMA_GROUP_OF_T(WF_FROM_SHARED, WF_SHARED_SLICES)
  }
}

// The same for 8-bit operands and a fixed width, with nothing added.
template <class T, int Width, int MostWidth, class Sum, bool AMnMajor>
WF_DEVICE void wgmma_afresh(WideAccumulators<MostWidth, Sum>& sums,
                            const SharedOperand<AMnMajor> (&a)[4],
                            const SharedOperand<false> (&b)[4]) {
  static_assert(Width % 16 == 0 && Width <= MostWidth && MostWidth <= 128);
  WF_WGMMA_OF_BYTES(WF_WGMMA_FIXED_AS)
}

// As wgmma_group above, with `a` in registers, laid out as for mma_16x8x16.
template <class T, int MostWidth, bool BMnMajor>
WF_DEVICE void wgmma_group(WideAccumulators<MostWidth>& sums, int num_n16_tiles,
                           const Words<4> (&a)[2], const SharedOperand<BMnMajor> (&b)[2],
                           bool accumulate) {
  WF_WGMMA_GROUP_OF_T(WF_FROM_REGISTERS, WF_WORDS(a[0]), WF_WORDS(a[1]), "l"(b[0].descriptor),
                      "l"(b[1].descriptor))
}

}  // namespace wavefit::isa
