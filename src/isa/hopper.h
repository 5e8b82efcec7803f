// The instructions that only sm_90a has: transaction barriers, TMA and wgmma.
#pragma once

#include "arch/tensor_map.h"
#include "isa/isa.h"

namespace wavefit::isa {

// A barrier is 8 bytes of shared memory. Its phase ends when `arrivals` threads have arrived and
// the bytes that they announced have landed.
WF_DEVICE void init_barrier(int barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Makes this thread's shared-memory writes visible to TMA and wgmma.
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

// The same for a barrier from address_in(), with no branch.
WF_DEVICE void arrive_expecting_if(bool wanted, int mapped_barrier, int bytes) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.s32 wanted, %2, 0;"
      "@wanted mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1; }" ::"r"(mapped_barrier),
      "r"(bytes), "r"(static_cast<int>(wanted))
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

// Tests without waiting.
WF_DEVICE bool phase_has_ended(int barrier, int parity) {
  int ended;
  asm volatile(
      "{\n"
      ".reg .pred done;\n"
      "mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;\n"
      "selp.b32 %0, 1, 0, done;\n"
      "}"
      : "=r"(ended)
      : "r"(barrier), "r"(parity)
      : "memory");
  return ended != 0;
}

// Arrives at the barrier at this address in workgroup `rank` of the cluster.
WF_DEVICE void arrive_at(int rank, int barrier) {
  asm volatile(
      "{\n"
      ".reg .b32 remote;\n"
      "mapa.shared::cluster.u32 remote, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [remote];\n"
      "}" ::"r"(barrier),
      "r"(rank)
      : "memory");
}

// Starts a copy of an aligned vector, and has L2 fetch those around it.
WF_DEVICE void copy_reading_ahead(int address, const void* source) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(address), "l"(source)
               : "memory");
}

// Starts a copy of four bytes, or does nothing.
WF_DEVICE void copy_word_if(bool wanted, int address, const void* source) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.s32 wanted, %2, 0;"
      "@wanted cp.async.ca.shared.global [%0], [%1], 4; }" ::"r"(address),
      "l"(source), "r"(static_cast<int>(wanted))
      : "memory");
}

// Arrives once the copies that this thread has started have landed. It does not wait for them.
WF_DEVICE void arrive_after_copies(int barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Synchronises the cluster's running threads, and publishes the barriers that they initialised.
WF_DEVICE void arrive_in_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster;\nbarrier.cluster.arrive.relaxed.aligned;" ::
                   : "memory");
}
WF_DEVICE void wait_in_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

WF_DEVICE void cluster_barrier() {
  arrive_in_cluster();
  wait_in_cluster();
}

// Counts towards a team_barrier(), and does not wait.
WF_DEVICE void arrive_at_team_barrier(int team, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(team + 1), "r"(threads) : "memory");
}

WF_DEVICE int rank_in_cluster() { return static_cast<int>(__clusterRelativeBlockRank()); }
WF_DEVICE int x_in_cluster() { return static_cast<int>(__clusterRelativeBlockIdx().x); }
WF_DEVICE int y_in_cluster() { return static_cast<int>(__clusterRelativeBlockIdx().y); }
WF_DEVICE int workgroup_z() { return static_cast<int>(blockIdx.z); }
WF_DEVICE int cluster_index() { return static_cast<int>(__clusterIdx().x); }

// Maps a shared-memory address to workgroup `rank` of the cluster.
WF_DEVICE int address_in(int rank, int address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Stores to another workgroup, and counts the bytes at its barrier when they land.
WF_DEVICE void store_async(int address, const Vector<int32_t, 4>& four, int barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(address),
      "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3]), "r"(barrier)
      : "memory");
}

// A float overload, because casting accumulators to integers would serialise wgmma.
WF_DEVICE void store_async(int address, const Vector<float, 4>& four, int barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(address),
      "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]), "r"(barrier)
      : "memory");
}

// The same object, read anew, so that a rare path does not share registers with the others.
template <class T>
WF_DEVICE const T& opaque_reference(const T& object) {
  const T* address = &object;
  asm volatile("" : "+l"(address));
  return *address;
}

// Ends a branch that differs from its neighbours only in an index. The compiler would merge them,
// and index registers through memory.
template <int Index>
WF_DEVICE void keep_branch() {
  asm volatile("// %0" ::"n"(Index) : "memory");
}

// One instruction, which the compiler would make four of if it saw that some floats go unused.
WF_DEVICE Vector<float, 4> load_shared_whole(int address) {
  Vector<float, 4> four;
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(four[0]), "=f"(four[1]), "=f"(four[2]), "=f"(four[3])
               : "r"(address)
               : "memory");
  return four;
}

// An object in shared memory, whose fields are read and written one by one.
template <class T>
WF_DEVICE T& shared_object(int address) {
  asm volatile("" : "+r"(address));  // or nvcc 13.0 may never finish tracing where it points
  return *static_cast<T*>(__cvta_shared_to_generic(static_cast<uint32_t>(address)));
}

// The lane, read anew, so that what depends on it is not worked out early and kept in registers.
WF_DEVICE int fresh_lane() {
  unsigned lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return static_cast<int>(lane % kWarpSize);
}

// The opposite: a value that the compiler must keep, and not work out again at each use.
template <class T>
WF_DEVICE T pinned(T value) {
  return shuffle(value, fresh_lane());
}

// True in one lane of the warp.
WF_DEVICE bool elected() {
  int chosen;
  asm volatile("{\n.reg .pred one;\nelect.sync _|one, ~0;\nselp.b32 %0, 1, 0, one;\n}"
               : "=r"(chosen));
  return chosen != 0;
}

WF_DEVICE bool all_agree(bool vote) { return __all_sync(~0U, vote) != 0; }

// Gives the count before.
WF_DEVICE int atomic_increment(int32_t* counter) { return atomicAdd(counter, 1); }

// Atomically, on an int.
WF_DEVICE void increment_shared(int address) {
  asm volatile("red.shared.add.s32 [%0], 1;" ::"r"(address) : "memory");
}

// A whole warpgroup gives up registers, or waits for those that others give up.
template <int Registers>
WF_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
WF_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

// The reverse of load_matrices. `Transposed` stores each matrix's columns as rows.
template <bool Transposed>
WF_DEVICE void store_matrices(int address, const Words<4>& words) {
#define WF_STORE(form)                                                    \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" form                       \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),      \
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) \
               : "memory")
  if constexpr (Transposed) {
    WF_STORE(".trans");
  } else {
    WF_STORE("");
  }
#undef WF_STORE
}

// Transposes an 8 x 8 matrix of which lane l holds pair l % 4 of row l / 4.
WF_DEVICE uint32_t transpose_matrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// A float as the sum of two 16-bit values, the larger in the low half.
template <class T>
WF_DEVICE uint32_t split_in_two(float value) {
  const T rounded = {static_cast<uint16_t>(round_pair<T>(value, 0.0F))};
  return round_pair<T>(value, value - to_float(rounded));
}

// Multiplies a pair of 16-bit values by such a sum, with hardly more error than one rounding.
template <class T>
WF_DEVICE uint32_t scale_pair(uint32_t pair, uint32_t split_scale) {
  uint32_t scaled;
#define WF_SCALE(type)                                             \
  asm("{\n.reg .b16 most, rest;\n.reg .b32 mosts, rests, small;\n" \
      "mov.b32 {most, rest}, %2;\n"                                \
      "mov.b32 mosts, {most, most};\n"                             \
      "mov.b32 rests, {rest, rest};\n"                             \
      "mul.rn." type                                               \
      " small, %1, rests;\n"                                       \
      "fma.rn." type " %0, %1, mosts, small;\n}"                   \
      : "=r"(scaled)                                               \
      : "r"(pair), "r"(split_scale))
  if constexpr (std::is_same_v<T, Bf16>) {
    WF_SCALE("bf16x2");
  } else {
    WF_SCALE("f16x2");
  }
#undef WF_SCALE
  return scaled;
}

// The same with a scale for each value of the pair.
template <class T>
WF_DEVICE uint32_t scale_pair(uint32_t pair, uint32_t highs, uint32_t lows) {
  uint32_t scaled;
#define WF_SCALE(type)                                                                             \
  asm("{\n.reg .b32 small;\nmul.rn." type " small, %1, %3;\nfma.rn." type " %0, %1, %2, small;\n}" \
      : "=r"(scaled)                                                                               \
      : "r"(pair), "r"(highs), "r"(lows))
  if constexpr (std::is_same_v<T, Bf16>) {
    WF_SCALE("bf16x2");
  } else {
    WF_SCALE("f16x2");
  }
#undef WF_SCALE
  return scaled;
}

// The low four nibbles of `choice`, each below 4, name bytes of the word.
WF_DEVICE uint32_t pick_bytes(uint32_t word, uint32_t choice) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(choice));
  return word;
}

// The high word of the two, after a shift by `bits` % 32.
WF_DEVICE uint32_t funnel_shift_left(uint32_t low, uint32_t high, uint32_t bits) {
  return __funnelshift_l(low, high, bits);
}

// For a copy. Asking for evict_normal is not the default, and is up to 14% slower.
WF_DEVICE uint64_t cache_policy(bool read_once) {
  uint64_t policy;
  if (read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_unchanged.b64 %0;" : "=l"(policy));
  }
  return policy;
}

// A store that L2 need not keep.
WF_DEVICE void store_streaming(void* address, const Words<4>& words) {
  asm volatile("st.global.cs.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3]));
}

struct TmaCoords {
  int element;
  int row;
  int batch = 0;
};

// Starts a copy of a box. What lies outside the tensor is zero.
WF_DEVICE void tma_load(int address, const TensorMap& map, TmaCoords coords, int barrier,
                        uint64_t policy = cache_policy(false)) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(address),
      "l"(&map), "r"(coords.element), "r"(coords.row), "r"(coords.batch), "r"(barrier), "l"(policy)
      : "memory");
}

// The same, to the same address and barrier in the workgroups of a cluster whose bits are set.
WF_DEVICE void tma_load_multicast(int address, const TensorMap& map, TmaCoords coords, int barrier,
                                  uint64_t policy, uint16_t ranks = 3) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(address),
      "l"(&map), "r"(coords.element), "r"(coords.row), "r"(coords.batch), "r"(barrier), "h"(ranks),
      "l"(policy)
      : "memory");
}

WF_DEVICE void tma_prefetch(const TensorMap& map, TmaCoords coords) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
               "r"(coords.element), "r"(coords.row), "r"(coords.batch));
}

// Drops any stale copy of a map that an earlier kernel wrote to global memory.
WF_DEVICE void acquire_map(const TensorMap& map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(&map) : "memory");
}

WF_DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Orders earlier register writes before the next wgmma.
WF_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
WF_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for every committed wgmma, and keeps the compiler from reading `acc` sooner.
template <int Tiles>
WF_DEVICE void wgmma_wait(Vector<float, 4> (&acc)[Tiles]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  WF_UNROLL
  for (auto& tile : acc) {
    asm volatile("" : "+f"(tile[0]), "+f"(tile[1]), "+f"(tile[2]), "+f"(tile[3]));
  }
}

// A shared-memory address without the workgroup's rank in its cluster.
WF_DEVICE int descriptor_address(int address) { return address & 0x3FFFF; }

// The wgmma descriptor of what starts `offset` bytes into a box at `address`. In an MN-major
// operand, further boxes of 64 rows follow it.
WF_DEVICE uint64_t box_descriptor(int address, int offset = 0) {
  constexpr uint32_t kBoxStride = 64 * kBoxRowBytes / 16 << 16;
  constexpr uint64_t kEightRowStride = uint64_t{kBoxAlignment / 16} << 32;
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  return kSwizzle128 | kEightRowStride |
         ((static_cast<uint32_t>(address) & 0x3FFFFU) / 16 + (kBoxStride + offset / 16));
}

// The same for boxes of `box_bytes` whose rows have 32, 64 or 128 bytes.
WF_DEVICE uint64_t swizzled_descriptor(int offset, unsigned row_bytes, unsigned box_bytes) {
  const uint64_t swizzle = 3 - row_bytes / 64;
  return swizzle << 62 | uint64_t{8 * row_bytes / 16} << 32 | box_bytes / 16 << 16 | offset / 16U;
}

// Moves a descriptor on by `address` bytes and `offset16` units of 16 bytes.
WF_DEVICE uint64_t moved_descriptor(uint64_t descriptor, int address, int offset16) {
  return (descriptor & ~uint64_t{~0U}) |
         (static_cast<uint32_t>(descriptor) + (static_cast<uint32_t>(address) & 0x3FFFFU) / 16 +
          offset16);
}

// Describes an unswizzled operand: blocks of 8 rows by 16 bytes, which are adjacent along M or N,
// and `k_stride` bytes apart along K.
WF_DEVICE uint64_t block_descriptor(int address, int k_stride) {
  constexpr uint64_t kBlockStride = uint64_t{128 / 16} << 32;
  return kBlockStride | k_stride / 16 << 16 | (static_cast<uint32_t>(address) & 0x3FFFFU) / 16;
}

// Starts acc[64, 8 * Tiles] = a[64, 16] x b[16, 8 * Tiles] (+ acc, if `accumulate`). Each warp
// holds 16 rows of `a` and of `acc`, in the layout of mma_16x8x16.
template <class T, int Tiles>
WF_DEVICE void wgmma(Vector<float, 4> (&acc)[Tiles], const Words<4>& a, uint64_t b,
                     bool accumulate) {
  // clang-format off
#define WF_TILES_1(t) "+f"(acc[t][0]), "+f"(acc[t][1]), "+f"(acc[t][2]), "+f"(acc[t][3])
#define WF_TILES_2(t) WF_TILES_1(t), WF_TILES_1((t) + 1)
#define WF_TILES_4(t) WF_TILES_2(t), WF_TILES_2((t) + 2)
#define WF_TILES_6(t) WF_TILES_4(t), WF_TILES_2((t) + 4)
#define WF_TILES_8(t) WF_TILES_4(t), WF_TILES_4((t) + 4)
#define WF_LIST_1 "%0, %1, %2, %3"
#define WF_LIST_2 WF_LIST_1 ", %4, %5, %6, %7"
#define WF_LIST_4 WF_LIST_2 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define WF_LIST_6 WF_LIST_4 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define WF_LIST_8 WF_LIST_6 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define WF_WGMMA_AS(type, tiles, n, operands, flag)                                      \
  asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, " flag ", 0;\n"                     \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type           \
               " {" WF_LIST_##tiles "}, " operands ", add, 1, 1, 0;\n}"                  \
               : WF_TILES_##tiles(0)                                                      \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{accumulate}))
#define WF_WGMMA(tiles, ...)                                                             \
  if constexpr (Tiles == (tiles) && std::is_same_v<T, Bf16>) {                           \
    WF_WGMMA_AS("bf16", tiles, __VA_ARGS__);                                             \
  } else if constexpr (Tiles == (tiles)) {                                               \
    WF_WGMMA_AS("f16", tiles, __VA_ARGS__);                                              \
  }
  static_assert(Tiles == 1 || Tiles == 2 || Tiles == 4 || Tiles == 6 || Tiles == 8);
  WF_WGMMA(1, 8, "{%4, %5, %6, %7}, %8", "%9")
  WF_WGMMA(2, 16, "{%8, %9, %10, %11}, %12", "%13")
  WF_WGMMA(4, 32, "{%16, %17, %18, %19}, %20", "%21")
  WF_WGMMA(6, 48, "{%24, %25, %26, %27}, %28", "%29")
  WF_WGMMA(8, 64, "{%32, %33, %34, %35}, %36", "%37")
  // clang-format on
}

}  // namespace wavefit::isa
