// The Hopper GEMM kernel for small products. A workgroup computes one tile, so it starts and ends
// sooner than the persistent kernel. A cluster multicasts both operands, which lets tiles be small
// enough to fill the card without split-K.
//
//   1 to 4 warpgroups   consumers, which each multiply 64 rows of the tile
//   2 warps             the producers of mma_a and mma_b, by TMA
#pragma once

#include "ops/common/device/pipeline_state.h"
#include "ops/matmul/hopper/small/device/epilogue.h"
#include "ops/matmul/hopper/small/device/producer.h"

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
    const int producer = warp - 4 * p.shape.warpgroups;
    if (producer < 0) {
      init_small_barriers(p.shape, base, warp);
    } else if (isa::elected()) {
      isa::prefetch_map(producer == 0 ? p.a_map : p.b_map);
    }
    isa::warp_barrier();
    isa::arrive_in_cluster();
    isa::pdl_launch_dependents();
    if (producer == 0) return produce<true, V.a_mn_major>(p, base);
    if (producer == 1) return produce<false, V.b_mn_major>(p, base);

    const GemmTile tile = own_tile(p);
    SmallEpilogue<V.max_width, kIsEightBit> epilogue(p, tile, base);
    Consumer consumer(p.shape, base, warp);
    isa::wait_in_cluster();
    isa::pdl_wait();
    epilogue.load_addends();
    Accumulators acc = {};
    consumer.multiply(acc);
    epilogue.store(acc, warp);
  }

 private:
  static constexpr bool kIsEightBit = size_of(V.mma_a) == 1;
  using T = std::conditional_t<kIsEightBit, isa::BytePair<V.mma_a, V.mma_b>,
                               std::conditional_t<V.mma_a == ElementType::kBf16, Bf16, Fp16>>;
  using Accumulators =
      isa::WideAccumulators<V.max_width,
                            std::conditional_t<V.mma_a == ElementType::kInt8, int32_t, float>>;

  template <bool IsA, bool MnMajor>
  WF_DEVICE static void produce(const Params& p, int base) {
    SmallProducer<IsA, MnMajor, kIsEightBit> producer(p, base);
    isa::wait_in_cluster();
    isa::pdl_wait();
    if (isa::elected()) producer.run();
  }

  WF_DEVICE static GemmTile own_tile(const Params& p) {
    const int row = isa::workgroup_x() * p.shape.mma_a.tile_rows;
    const int column = isa::workgroup_y() * p.shape.mma_b.tile_rows;
    return {.batch = isa::workgroup_z(),
            .row = row,
            .column = column,
            .rows = min(p.matmul.m - row, p.shape.mma_a.tile_rows),
            .columns = min(p.matmul.n - column, p.shape.mma_b.tile_rows),
            .k_begin = 0,
            .k_end = p.matmul.k,
            .partial = GemmTile::kWhole,
            .biased = true};
  }

  // An operand's wgmma descriptor in the first stage, and how far it moves with each K step.
  struct Descriptor {
    uint64_t first;
    int k_step_stride;

    WF_DEVICE static Descriptor of(const SmallOperand& operand, bool mn_major, int base,
                                   int first_row) {
      int offset = isa::descriptor_address(base) + operand.offset;
      if (kIsEightBit && operand.in_cells) {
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
    WF_DEVICE Consumer(const SmallShape& shape, int base, int warp)
        : shape_(shape),
          base_(base),
          releaser_(shape, base),
          mma_a_(Descriptor::of(shape.mma_a, V.a_mn_major, base,
                                warp / 4 * SmallTile::kWarpgroupRows)),
          mma_b_(Descriptor::of(shape.mma_b, V.b_mn_major, base, 0)) {}

    // Each width has a loop of its own. A narrower one has a kernel with fewer registers.
    template <int Width = (V.max_width > 128 ? V.max_width - 64 : 0) + SmallTile::kWidthStep>
    WF_DEVICE void multiply(Accumulators& acc) {
      if constexpr (Width < V.max_width) {
        if (shape_.mma_b.tile_rows > Width) return multiply<Width + SmallTile::kWidthStep>(acc);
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
      WF_NO_UNROLL
      for (int k_block = 0; k_block < shape_.k_blocks; ++k_block, state_.advance(shape_.stages)) {
        start_k_block<Width>(acc, true);
        isa::wgmma_wait<1>();
        releaser_.release(held, k_block - 1);
        held = state_.stage;
      }
      isa::wgmma_wait(acc);
    }

    // See hopper/device/promotion.h.
    template <int Width>
    WF_DEVICE void promote(Accumulators& acc) {
      Accumulators block_acc = {};
      WF_NO_UNROLL
      for (int k_block = 0; k_block < shape_.k_blocks; ++k_block) {
        start_k_block<Width>(block_acc, false);
        const int held = state_.stage;
        state_.advance(shape_.stages);
        isa::wgmma_wait(block_acc);
        releaser_.release(held, k_block);
        WF_UNROLL
        for (int i = 0; i < Width / 2; ++i) isa::add_in_place(acc.values[i], block_acc.values[i]);
      }
    }

    template <int Width>
    WF_DEVICE void start_k_block(Accumulators& acc, bool accumulates) const {
      const int stage = state_.stage * (shape_.stage_bytes >> 4);
      const auto start_steps = [&](int first, int end) {
        isa::wgmma_fence();
        WF_UNROLL
        for (int i = first; i < end; ++i) {
          isa::wgmma_step<T, Width, V.a_mn_major, V.b_mn_major>(
              acc, isa::moved_descriptor(mma_a_.first, 0, stage + i * mma_a_.k_step_stride),
              isa::moved_descriptor(mma_b_.first, 0, stage + i * mma_b_.k_step_stride),
              accumulates || i > 0);
        }
        isa::wgmma_commit();
      };
      isa::wait_for_phase(full_barrier(base_, state_.stage), state_.parity);
      if (shape_.k_steps == 4) return start_steps(0, 4);
      start_steps(0, 1);
      if (shape_.k_steps == 2) start_steps(1, 2);
    }

    const SmallShape& shape_;
    int base_;
    StageReleaser releaser_;
    Descriptor mma_a_;
    Descriptor mma_b_;
    PipelineState state_;
  };
};

}  // namespace wavefit
