// The Hopper GEMM kernel for small products. A workgroup computes one tile, so it starts and ends
// sooner than the persistent kernel. A cluster multicasts both operands, which lets tiles be small
// enough to fill the card without split-K.
//
//   1 to 4 warpgroups   consumers, which each multiply 64 rows of the tile
//   one warp            the producer of both operands, by TMA
//   one warp            loads what the epilogue needs
#pragma once

#include "ops/matmul/hopper_small/device/epilogue.h"
#include "ops/matmul/hopper_small/device/producer.h"

namespace wavefit {

template <SmallVariant V>
class HopperSmall {
 public:
  using Params = SmallParams;
  static constexpr int kMaxThreads = SmallTile::threads(V.max_warpgroups());
  static constexpr int kMinResident = V.resident_warps() * kWarpSize / kMaxThreads;

  WF_DEVICE static void run(const Params& p) {
    const int base = isa::shared_base();
    const int warp = isa::uniform(isa::thread_x() / kWarpSize);
    const int consumer_warps = static_cast<int>(p.schedule.tile_m / 16U);
    const Pipeline pipeline = small_pipeline(p.shape, base);
    if (warp == 0) {
      // Each consumer warpgroup releases a stage to every workgroup that fills it.
      pipeline.init(1, consumer_warps / 4 * (p.shape.cluster_m + p.shape.cluster_n - 1));
    }
    if (warp == 1 && isa::elected()) {
      isa::prefetch_map(p.a_map);
      isa::prefetch_map(p.b_map);
    }
    isa::warp_barrier();
    isa::arrive_in_cluster();
    isa::pdl_launch_dependents();
    const ClusterCoords own = ClusterCoords::of(p.shape, isa::rank_in_cluster());
    const GemmTile tile = small_tile(p, own);
    const SmallEpilogue<V.max_width, kIsEightBit> epilogue(p, tile, base);

    if (warp == consumer_warps) {
      SmallProducer<V> producer(p, tile, own);
      if (isa::elected()) producer.prefetch();
      isa::warp_barrier();
      isa::wait_in_cluster();
      isa::pdl_wait();
      if (isa::elected()) producer.load(pipeline, p.matmul.k);
      return;
    }
    isa::wait_in_cluster();
    isa::pdl_wait();
    if (warp > consumer_warps) {
      epilogue.load_addends();
      return epilogue.meet();
    }
    Accumulators acc = {};
    Consumer(p, pipeline, own, warp).multiply(acc);
    epilogue.meet();
    epilogue.store(acc, warp);
  }

 private:
  static constexpr bool kIsEightBit = size_of(V.mma_a) == 1;
  using T = std::conditional_t<kIsEightBit, isa::BytePair<V.mma_a, V.mma_b>,
                               std::conditional_t<V.mma_a == ElementType::kBf16, Bf16, Fp16>>;
  using Accumulators =
      isa::WideAccumulators<V.max_width,
                            std::conditional_t<V.mma_a == ElementType::kInt8, int32_t, float>>;

  // An operand's wgmma descriptor in a stage at address 0, and how far it moves with each K step.
  struct Descriptor {
    uint64_t first;
    int k_step_stride;

    WF_DEVICE static Descriptor of(const SmallOperand& operand, bool mn_major, bool in_cells,
                                   int offset, int first_row) {
      if (kIsEightBit && in_cells) {
        const int vector_stride = operand.box_rows * preshuffle::kVectorBytes;
        return {isa::block_descriptor(offset + first_row * preshuffle::kVectorBytes, vector_stride),
                2 * vector_stride / 16};
      }
      offset += first_row * (mn_major ? 2 * operand.box_rows : operand.row_bytes);
      return {isa::swizzled_descriptor(offset, operand.row_bytes, operand.box_bytes()),
              mn_major ? operand.row_bytes : SmallTile::kKStepBytes / 16};
    }
  };

  class Consumer {
   public:
    WF_DEVICE Consumer(const Params& p, const Pipeline& pipeline, ClusterCoords own, int warp)
        : p_(p),
          pipeline_(pipeline),
          mma_a_(Descriptor::of(p.shape.mma_a, V.a_mn_major, p.a_encoding.preshuffled, 0,
                                warp / 4 * SmallTile::kWarpgroupRows)),
          mma_b_(Descriptor::of(p.shape.mma_b, V.b_mn_major, p.b_encoding.preshuffled,
                                p.shape.mma_a.room(), 0)),
          rank_(2 * isa::fresh_lane() + warp % 2 + (warp % 4 < 2 ? 0 : kWarpSize)) {
      const ClusterCoords other = ClusterCoords::of(p.shape, rank_);
      const bool signals = rank_ < p.shape.cluster() && (other.m == own.m || other.n == own.n);
      // A stage that is not filled again is not released, so no workgroup need outlast another.
      refilled_above_ = signals ? p.shape.stages * p.shape.block_k : INT32_MAX;
    }

    // Each width has a loop of its own. A narrower one has a kernel with fewer registers.
    template <int Width = V.max_width == 256 ? 128 + SmallTile::kWidthStep : SmallTile::kWidthStep>
    WF_DEVICE void multiply(Accumulators& acc) {
      if constexpr (Width < V.max_width) {
        if (p_.schedule.tile_n > Width) return multiply<Width + SmallTile::kWidthStep>(acc);
      }
      if constexpr (V.promotes) {
        promote<Width>(acc);
      } else {
        accumulate<Width>(acc);
      }
    }

   private:
    template <int Width>
    WF_DEVICE void accumulate(Accumulators& acc) {
      int held = 0;
      int held_k = 0;
      WF_NO_UNROLL
      for (int k = p_.matmul.k; k > 0; k -= p_.shape.block_k, pipeline_.advance()) {
        start_k_block<Width>(acc, true);
        isa::wgmma_wait<1>();
        release(held, held_k);
        held = pipeline_.empty();
        held_k = k;
      }
      isa::wgmma_wait(acc);
    }

    // See hopper/device/promotion.h.
    template <int Width>
    WF_DEVICE void promote(Accumulators& acc) {
      Accumulators block_acc = {};
      WF_NO_UNROLL
      for (int k = p_.matmul.k; k > 0; k -= p_.shape.block_k) {
        start_k_block<Width>(block_acc, false);
        const int held = pipeline_.empty();
        pipeline_.advance();
        isa::wgmma_wait(block_acc);
        release(held, k);
        WF_UNROLL
        for (int i = 0; i < Width / 2; ++i) isa::add_in_place(acc.values[i], block_acc.values[i]);
      }
    }

    template <int Width>
    WF_DEVICE void start_k_block(Accumulators& acc, bool accumulates) const {
      uint64_t a = isa::moved_descriptor(mma_a_.first, pipeline_.stage(), 0);
      uint64_t b = isa::moved_descriptor(mma_b_.first, pipeline_.stage(), 0);
      const auto step = [&](bool adds) {
        isa::wgmma_step<T, Width, V.a_mn_major, V.b_mn_major>(acc, a, b, adds);
        a = isa::moved_descriptor(a, 0, mma_a_.k_step_stride);
        b = isa::moved_descriptor(b, 0, mma_b_.k_step_stride);
      };
      pipeline_.wait_until_full();
      if (p_.shape.k_steps == 4) {
        isa::wgmma_fence();
        WF_UNROLL
        for (int i = 0; i < 4; ++i) step(accumulates || i > 0);
        isa::wgmma_commit();
      } else {
        WF_NO_UNROLL
        for (int i = 0; i < p_.shape.k_steps; ++i) {
          isa::wgmma_fence();
          step(accumulates || i > 0);
          isa::wgmma_commit();
        }
      }
    }

    // `k` is what remained of K at the stage's start.
    WF_DEVICE void release(int barrier, int k) const {
      if (k > refilled_above_) isa::arrive_at(rank_, barrier);
    }

    const Params& p_;
    Pipeline pipeline_;
    Descriptor mma_a_;
    Descriptor mma_b_;
    int rank_;  // of the workgroup that this thread may signal
    int refilled_above_;
  };
};

}  // namespace wavefit
