// The wrappers that only sm_90a has: transaction barriers, tensor copies and warpgroup MMA.
#pragma once

#include "core/tensor_map.h"
#include "isa/isa.h"

namespace wavefit::isa {

// A barrier is 8 bytes of shared memory. Its phase ends when `arrivals` threads have arrived and
// the bytes that they announced have landed.
WF_DEVICE void init_barrier(int barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Makes this thread's shared-memory writes visible to the copy engine and the tensor cores.
WF_DEVICE void publish_to_async_units() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

WF_DEVICE void arrive(int barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

WF_DEVICE void arrive_expecting(int barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

WF_DEVICE void wait_for_phase(int barrier, int parity) {
  asm volatile(
      "{\n"
      ".reg .pred done;\n"
      "retry:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra retry;\n"
      "}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// Starts a copy of the box whose corner is at (row, byte). What lies outside the tensor is zero.
WF_DEVICE void copy_box(int address, const TensorMap& map, int row, int byte, int barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3}], [%4];" ::"r"(address),
      "l"(&map), "r"(byte), "r"(row), "r"(barrier)
      : "memory");
}

WF_DEVICE void prefetch_box(const TensorMap& map, int row, int byte) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(byte),
               "r"(row));
}

WF_DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Orders earlier register writes before the next wgmma.
WF_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
WF_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for every committed wgmma, and keeps the compiler from reading `sums` sooner.
template <int Tiles>
WF_DEVICE void wgmma_wait(Vector<float, 4> (&sums)[Tiles]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  WF_UNROLL
  for (auto& sum : sums) {
    asm volatile("" : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3]));
  }
}

// Describes a K-contiguous box at `address` to wgmma. Adding n moves it on by 16 n bytes.
WF_DEVICE uint64_t box_descriptor(int address) {
  constexpr uint64_t kEightRowStride = uint64_t{kBoxAlignment / 16} << 32;
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  return kSwizzle128 | kEightRowStride | (static_cast<uint32_t>(address) & 0x3FFFFU) >> 4;
}

// Starts sums[64, 8 * Tiles] = a[64, 16] x b[16, 8 * Tiles] (+ sums, if `accumulate`). Each warp
// holds 16 rows of `a` and of `sums`, in the layout of mma_16x8x16.
template <class T, int Tiles>
WF_DEVICE void wgmma(Vector<float, 4> (&sums)[Tiles], const Words<4>& a, uint64_t b,
                     bool accumulate) {
  // clang-format off
#define WF_SUMS_1(t) "+f"(sums[t][0]), "+f"(sums[t][1]), "+f"(sums[t][2]), "+f"(sums[t][3])
#define WF_SUMS_2(t) WF_SUMS_1(t), WF_SUMS_1((t) + 1)
#define WF_SUMS_4(t) WF_SUMS_2(t), WF_SUMS_2((t) + 2)
#define WF_SUMS_8(t) WF_SUMS_4(t), WF_SUMS_4((t) + 4)
#define WF_LIST_1 "%0, %1, %2, %3"
#define WF_LIST_2 WF_LIST_1 ", %4, %5, %6, %7"
#define WF_LIST_4 WF_LIST_2 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define WF_LIST_8 WF_LIST_4 ", %16, %17, %18, %19, %20, %21, %22, %23, " \
                            "%24, %25, %26, %27, %28, %29, %30, %31"
#define WF_WGMMA_AS(type, tiles, n, operands, flag)                                      \
  asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, " flag ", 0;\n"                     \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type           \
               " {" WF_LIST_##tiles "}, " operands ", add, 1, 1, 0;\n}"                  \
               : WF_SUMS_##tiles(0)                                                      \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{accumulate}))
#define WF_WGMMA(tiles, ...)                                                             \
  if constexpr (Tiles == (tiles) && std::is_same_v<T, Bf16>) {                           \
    WF_WGMMA_AS("bf16", tiles, __VA_ARGS__);                                             \
  } else if constexpr (Tiles == (tiles)) {                                               \
    WF_WGMMA_AS("f16", tiles, __VA_ARGS__);                                              \
  }
  static_assert(Tiles == 1 || Tiles == 2 || Tiles == 4 || Tiles == 8);
  WF_WGMMA(1, 8, "{%4, %5, %6, %7}, %8", "%9")
  WF_WGMMA(2, 16, "{%8, %9, %10, %11}, %12", "%13")
  WF_WGMMA(4, 32, "{%16, %17, %18, %19}, %20", "%21")
  WF_WGMMA(8, 64, "{%32, %33, %34, %35}, %36", "%37")
  // clang-format on
}

}  // namespace wavefit::isa
