// The main loop with promotion. The tensor cores keep few bits of an FP8 accumulator, so each K
// block starts from zero and is added to fp32 accumulators, with its block scales.
//
// While one warpgroup adds, the other multiplies. The tensor cores stay busy only if adding takes
// no longer than multiplying, so each width has its own minimal loop.
#pragma once

#include "ops/matmul/hopper/device/pipeline.h"

namespace wavefit {

// Scales `Width` columns of a K block and adds them to the accumulators. The constructor loads what
// it can while wgmma runs: `scales` is their address, `own` this lane's offset, `first` the column.
template <BlockScales Scales, int Width>
class ScaledAdder {
 public:
  static constexpr bool kReadsLate = false;

  WF_DEVICE static int lane_offset() { return RowScaleStage::row_of_thread(isa::thread_x()); }

  WF_DEVICE ScaledAdder(int scales, int own, int first) {
    const auto of_rows = isa::load_shared<Vector<float, 2>>(scales + own);
    Vector<float, 4> four = {};
    WF_UNROLL
    for (int span = 0; span < kSpans; ++span) {
      const int offset = RowScaleStage::column(first + span * kSpanColumns);
      if (span == 0 || offset % 16 == 0) four = isa::load_shared_whole(scales + offset / 16 * 16);
      WF_UNROLL
      for (int i = 0; i < 2; ++i) {
        scales_[span][i] = of_rows[i] * four[offset % 16 / 4];
        isa::touch(scales_[span][i]);
      }
    }
  }

  WF_DEVICE void add(float& acc, float block_acc, int index) const {
    isa::add_in_place(acc, block_acc, scales_[2 * index / kSpanColumns][index / 2 % 2]);
  }

 private:
  static constexpr int kSpanColumns =
      Scales == BlockScales::kStraddling ? HopperTile::kWidthStep : Width;
  static constexpr int kSpans = Width / kSpanColumns;

  float scales_[kSpans][2];
};

template <int Width>
class ScaledAdder<BlockScales::kByColumn, Width> {
 public:
  static constexpr bool kReadsLate = Width > 32;  // for want of registers

  WF_DEVICE static int lane_offset() { return static_cast<int>(isa::thread_x() % 4U * 8); }

  WF_DEVICE ScaledAdder(int scales, int own, int first) : address_(scales + own + 4 * first) {
    WF_UNROLL
    for (int i = 0; i < kEarly; ++i) early_[i] = pair_at(i);
  }

  WF_DEVICE void add(float& acc, float block_acc, int index) {
    if (index % 4 == 0) pair_ = index / 4 < kEarly ? early_[index / 4] : pair_at(index / 4);
    isa::add_in_place(acc, block_acc, pair_[index % 2]);
  }

 private:
  using Pair = Vector<float, 2>;
  static constexpr int kEarly = kReadsLate ? 2 : Width / 8;

  [[nodiscard]] WF_DEVICE Pair pair_at(int octet) const {
    return isa::load_shared<Pair>(address_ + 32 * octet);
  }

  int address_;
  Pair early_[kEarly];
  Pair pair_ = {};
};

template <int Width>
class ScaledAdder<BlockScales::kByTile, Width> {
 public:
  static constexpr bool kReadsLate = false;

  WF_DEVICE static int lane_offset() { return 0; }
  WF_DEVICE ScaledAdder(int scales, int /*own*/, int /*first*/)
      : scale_(isa::load_shared<float>(scales)) {
    isa::touch(scale_);
  }
  WF_DEVICE void add(float& acc, float block_acc, int /*index*/) const {
    isa::add_in_place(acc, block_acc, scale_);
  }

 private:
  float scale_;
};

template <int Width>
class ScaledAdder<BlockScales::kNone, Width> {
 public:
  static constexpr bool kReadsLate = false;

  WF_DEVICE static int lane_offset() { return 0; }
  WF_DEVICE ScaledAdder(int /*scales*/, int /*own*/, int /*first*/) {}
  WF_DEVICE void add(float& acc, float block_acc, int /*index*/) const {
    isa::add_in_place(acc, block_acc);
  }
};

template <class T, int MaxWidth, class LoaderA>
class Promotion {
 public:
  using Accumulators = isa::WideAccumulators<MaxWidth>;

  WF_DEVICE Promotion(const HopperShape& shape, const LoaderA& loader,
                      const SmemDesc<false>& b_desc, Pipeline& mma_a, Pipeline& mma_b,
                      HeldStages& held)
      : shape_(shape),
        loader_(loader),
        b_desc_(b_desc),
        mma_a_(mma_a),
        mma_b_(mma_b),
        held_(held) {}

  WF_DEVICE void add(Accumulators& acc, int num_n16_tiles, int k_blocks) {
    using enum BlockScales;
    if (num_n16_tiles == 0) return skip(k_blocks);
    if constexpr (has_tile_scales(T::kTypeA, T::kTypeB)) {
      if (shape_.block_scales == kByTile) return add_as<kByTile>(acc, num_n16_tiles, k_blocks);
    }
    if (!kIntegers && shape_.block_scales == kNone) {
      add_as<kNone>(acc, num_n16_tiles, k_blocks);
    } else if (shape_.block_scales == kByColumn) {
      add_as<kByColumn>(acc, num_n16_tiles, k_blocks);
    } else if (!kWide || shape_.block_scales == kByRow) {
      add_as<kByRow>(acc, num_n16_tiles, k_blocks);
    } else if constexpr (kWide) {
      add_as<kStraddling>(acc, num_n16_tiles, k_blocks);
    }
  }

 private:
  static constexpr bool kWide = MaxWidth == HopperTile::kWide;
  static constexpr bool kIntegers = T::kTypeA == ElementType::kInt8;  // only with block scales

  // A wide tile has registers for a K block's accumulators of half its columns.
  static constexpr int kMaxAtOnce = min(MaxWidth, 128);
  using BlockAccumulators = isa::WideAccumulators<kMaxAtOnce, typename T::Acc>;

  struct KBlock {
    SmemDesc<false> mma_a;
    SmemDesc<false> mma_b;
    int scales;
  };

  template <BlockScales Scales, int Least = 1>
  WF_DEVICE void add_as(Accumulators& acc, int num_n16_tiles, int k_blocks) {
    constexpr PromotedLoops kLoops = {Scales, !kWide, kIntegers};
    constexpr int kWidth = kLoops.width_for(Least);
    if constexpr (kWidth < kLoops.widest()) {
      if (16 * num_n16_tiles > kWidth)
        return add_as<Scales, kWidth + 1>(acc, num_n16_tiles, k_blocks);
    }
    add_k_blocks<Scales, kWidth>(acc, k_blocks);
  }

  // Only a branch lies between a K block's last addition and the next one's first wgmma. All else
  // overlaps the tensor cores, and a K block that has not arrived ends the inner loop.
  template <BlockScales Scales, int Width>
  WF_DEVICE void add_k_blocks(Accumulators& acc, int k_blocks) {
    constexpr int kAtOnce = Width > kMaxAtOnce ? Width / 2 : Width;
    using Adder = ScaledAdder<Scales, kAtOnce>;
    const int own = isa::pinned(Adder::lane_offset());
    BlockAccumulators block_acc = {};
    KBlock now = current_block();
    WF_NO_UNROLL
    while (k_blocks > 0) {
      wait_for_block();
      WF_NO_UNROLL
      for (bool ready = true; ready;) {
        const KBlock k_block = now;
        typename LoaderA::Fragment a[4];
        k_block.mma_a.read(a, 0, 0);
        WF_UNROLL
        for (int first = 0; first < Width; first += kAtOnce) {
          const bool last = first + kAtOnce == Width;
          isa::SharedOperand<false> b[4];
          k_block.mma_b.read(b, 0, 0, first);
          isa::wgmma_overwrite<T, kAtOnce>(block_acc, a, b);
          // Or the wait for the scales would come between two wgmma.
          if (Scales != BlockScales::kNone) isa::warp_barrier();
          Adder adder(k_block.scales, own, first);
          if (last) {
            ready = isa::all_agree(move_on() & (--k_blocks > 0));
            now = current_block();
          }
          isa::wgmma_wait(block_acc);
          if (last && !Adder::kReadsLate) held_.release(true);
          WF_UNROLL
          for (int i = 0; i < kAtOnce / 2; ++i)
            adder.add(acc.values[first / 2 + i], static_cast<float>(block_acc.values[i]), i);
        }
        if (Adder::kReadsLate) release_after_reads();
      }
    }
  }

  [[nodiscard]] WF_DEVICE KBlock current_block() const {
    return {loader_.descriptors().in_stage(mma_a_.stage()), b_desc_.in_stage(mma_b_.stage()),
            mma_a_.stage() + shape_.scales_in_stage()};
  }

  WF_DEVICE void wait_for_block() const {
    mma_a_.wait_until_full();
    mma_b_.wait_until_full();
  }

  // Returns whether the next K block has arrived. This overlaps the tensor cores, so it is free.
  WF_DEVICE bool move_on() {
    held_.mma_a = mma_a_.empty();
    held_.mma_b = mma_b_.empty();
    mma_a_.advance();
    mma_b_.advance();
    const bool has_a = mma_a_.is_full();
    return mma_b_.is_full() && has_a;
  }

  WF_DEVICE void release_after_reads() const {
    isa::warp_barrier();
    held_.release(true);
  }

  // For a warpgroup with no rows.
  WF_DEVICE void skip(int k_blocks) {
    WF_NO_UNROLL
    for (int k_block = 0; k_block < k_blocks; ++k_block) {
      wait_for_block();
      move_on();
      release_after_reads();
    }
  }

  const HopperShape& shape_;
  const LoaderA& loader_;
  const SmemDesc<false>& b_desc_;
  Pipeline& mma_a_;
  Pipeline& mma_b_;
  HeldStages& held_;
};

}  // namespace wavefit
