// The small kernel's main loops.
#pragma once

#include "isa/wide_wgmma.h"
#include "ops/matmul/hopper/small/device/producer.h"

namespace wavefit {

template <SmallVariant V>
class SmallConsumer {
  static constexpr bool kIsEightBit = size_of(V.mma_a) == 1;
  using T = std::conditional_t<kIsEightBit, isa::BytePair<V.mma_a, V.mma_b>,
                               std::conditional_t<V.mma_a == ElementType::kBf16, Bf16, Fp16>>;
  static constexpr int kLeastWidth =
      (V.max_width > 128 ? V.max_width - 64 : 0) + SmallTile::kWidthStep;

 public:
  using Accumulators =
      isa::WideAccumulators<V.max_width,
                            std::conditional_t<V.mma_a == ElementType::kInt8, int32_t, float>>;

  WF_DEVICE SmallConsumer(const SmallShape& shape, int base, int warp)
      : shape_(shape),
        base_(base),
        releaser_(shape, base),
        mma_a_(
            Descriptor::of(shape.mma_a, V.a_mn_major, base, warp / 4 * SmallTile::kWarpgroupRows)),
        mma_b_(Descriptor::of(shape.mma_b, V.b_mn_major, base, 0)) {}

  // Adds a tile's K. Each width has a loop of its own. A narrower one has a kernel with fewer
  // registers.
  template <int Width = kLeastWidth>
  WF_DEVICE void multiply(Accumulators& acc) {
    if constexpr (Width < V.max_width) {
      if (shape_.mma_b.tile_rows > Width) return multiply<Width + SmallTile::kWidthStep>(acc);
    }
    if (!V.decodes && shape_.k_steps < 4) {
      multiply_short<Width>(acc);
    } else if constexpr (!V.promotes) {
      accumulate<Width>(acc);
    } else if constexpr (V.promotes_in_pairs(Width)) {
      promote_in_pairs<Width>(acc);
    } else {
      promote<Width>(acc);
    }
  }

 private:
  // An operand's wgmma descriptor in the first stage, and how far it moves, in 16 bytes.
  struct Descriptor {
    uint64_t first;
    int k_step_stride;
    int k_block_stride;
    int stride_of_64;  // rows

    WF_DEVICE static Descriptor of(const SmallOperand& operand, bool mn_major, int base,
                                   int first_row) {
      const int offset = isa::descriptor_address(base) + operand.offset;
      if (kIsEightBit && operand.in_cells) {
        const int vector_stride = operand.box_rows * preshuffle::kVectorBytes;
        return {isa::block_descriptor(offset + first_row * preshuffle::kVectorBytes, vector_stride),
                vector_stride >> 3, vector_stride >> 1, 64};
      }
      const int row_stride = mn_major ? 2 * operand.box_rows : operand.row_bytes;
      return {isa::swizzled_descriptor(offset + first_row * row_stride, operand.row_bytes,
                                       operand.box_pitch),
              mn_major ? operand.row_bytes : SmallTile::kKStepBytes / 16,
              mn_major ? 4 * operand.row_bytes : operand.box_pitch >> 4, 4 * row_stride};
    }

    [[nodiscard]] WF_DEVICE uint64_t at(int k_block, int k_step) const {
      return isa::moved_descriptor(first >> 32 << 32, 0, k_block + k_step * k_step_stride);
    }
  };

  // The low words of both descriptors. They are opaque, so that each K step's are one addition
  // away: a longer chain of those would take longer than a narrow wgmma.
  struct KBlock {
    int mma_a;
    int mma_b;
  };

  [[nodiscard]] WF_DEVICE KBlock after(const KBlock& block) const {
    return {isa::opaque(block.mma_a + mma_a_.k_block_stride),
            isa::opaque(block.mma_b + mma_b_.k_block_stride)};
  }

  template <int Width>
  WF_DEVICE void accumulate(Accumulators& acc) {
    int held = -1;
    int left = shape_.k_blocks;
    WF_NO_UNROLL
    do {
      KBlock block = wait_for_stage();
      start_k_steps<Width>(acc, block, 4, true);
      isa::wgmma_wait<1>();
      releaser_.release(held);
      held = next_stage();
      if (shape_.stage_k_blocks == 1) continue;
      WF_NO_UNROLL
      for (int i = min(left, shape_.stage_k_blocks); i > 1; --i) {
        block = after(block);
        start_k_steps<Width>(acc, block, 4, true);
      }
    } while ((left -= shape_.stage_k_blocks) > 0);
    isa::wgmma_wait(acc);
    releaser_.release(held);
  }

  // See hopper/device/promotion.h. A stage is one K block.
  template <int Width>
  WF_DEVICE void promote(Accumulators& acc) {
    Accumulators block_acc = {};
    WF_NO_UNROLL
    for (int k_block = 0; k_block < shape_.k_blocks; ++k_block) {
      start_k_steps<Width>(block_acc, wait_for_stage(), 4, false);
      const int held = next_stage();
      isa::wgmma_wait(block_acc);
      releaser_.release(held);
      add<Width>(acc, block_acc);
    }
  }

  // A stage is two K blocks, and the first is added while the second is multiplied.
  template <int Width>
  WF_DEVICE void promote_in_pairs(Accumulators& acc) {
    isa::WideAccumulators<64> first = {};
    isa::WideAccumulators<64> second = {};
    WF_NO_UNROLL
    for (int stage = 0; stage < shape_.tile_stages; ++stage) {
      const KBlock block = wait_for_stage();
      start_k_steps<Width>(first, block, 4, false);
      start_k_steps<Width>(second, after(block), 4, false);
      const int held = next_stage();
      isa::wgmma_wait<1>(first);
      add<Width>(acc, first);
      isa::wgmma_wait(second);
      releaser_.release(held);
      add<Width>(acc, second);
    }
  }

  template <int Width, class Block>
  WF_DEVICE static void add(Accumulators& acc, const Block& block_acc) {
    WF_UNROLL
    for (int i = 0; i < Width / 2; ++i) isa::add_in_place(acc.values[i], block_acc.values[i]);
  }

  // Gives its first K block.
  WF_DEVICE KBlock wait_for_stage() const {
    const int stage = state_.stage * (shape_.stage_bytes >> 4);
    const KBlock block = {isa::opaque(static_cast<int>(mma_a_.first) + stage),
                          isa::opaque(static_cast<int>(mma_b_.first) + stage)};
    isa::wait_for_phase(full_barrier(base_, state_.stage), state_.parity);
    return block;
  }

  // Gives the one that it leaves.
  WF_DEVICE int next_stage() {
    const int stage = state_.stage;
    state_.advance(shape_.stages);
    return stage;
  }

  // All of K is a single K block of one or two K steps.
  template <int Width>
  WF_DEVICE void multiply_short(Accumulators& acc) {
    isa::clear(acc);  // here, or ptxas would do it between the fence and wgmma
    const KBlock block = wait_for_stage();
    if (shape_.k_steps == 1) {
      start_k_steps<Width>(acc, block, 1, true);
      isa::wgmma_wait(acc);
    } else {
      start_k_steps<Width>(acc, block, 2, true);
      isa::wgmma_wait(acc);
    }
    releaser_.release(next_stage());
  }

  template <int Width, class Acc>
  WF_DEVICE void start_k_steps(Acc& acc, const KBlock& block, int k_steps, bool accumulates) const {
    isa::wgmma_fence();
    WF_UNROLL
    for (int i = 0; i < k_steps; ++i) {
      const uint64_t a = mma_a_.at(block.mma_a, i);
      const uint64_t b = mma_b_.at(block.mma_b, i);
      const auto step = [&]<int Columns>(auto& part, uint64_t columns) {
        isa::wgmma_step<T, Columns, V.a_mn_major, V.b_mn_major>(part, a, columns,
                                                                accumulates || i > 0);
      };
      if constexpr (V.max_width < 256) {
        step.template operator()<Width>(acc, b);
      } else {
        // ptxas wants an instruction's registers to be within those that the kernel starts with.
        using Half = isa::WideAccumulators<128, std::remove_extent_t<decltype(acc.values)>>;
        auto* halves = reinterpret_cast<Half*>(&acc);
        step.template operator()<128>(halves[0], b);
        step.template operator()<Width - 128>(halves[1],
                                              isa::moved_descriptor(b, 0, 2 * mma_b_.stride_of_64));
      }
    }
    isa::wgmma_commit();
  }

  const SmallShape& shape_;
  int base_;
  StageReleaser releaser_;
  Descriptor mma_a_;
  Descriptor mma_b_;
  PipelineState state_;
};

}  // namespace wavefit
