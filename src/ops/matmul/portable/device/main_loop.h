// Multiplies one tile's operands, a K block at a time.
#pragma once

#include "isa/priority.h"
#include "ops/matmul/portable/device/pipeline.h"
#include "ops/matmul/portable/device/saved_tile.h"

namespace wavefit::portable {

struct NoTables {
  WF_DEVICE NoTables(const GemmParams& /*p*/, int /*tables*/) {}
};

// A K block waits for its operands and passes one barrier, which also shows that all waves have
// left the block before. Each K step then reads fragments, loads a share of a later block, and
// multiplies the previous step's fragments, whose reads have had time to arrive.
//
// Branches inside a K block would double its time, so there are separate loops: with unchecked
// loads, with none, and with checked loads for each size of edge tile.
template <class T, PortableShape S>
class MainLoop {
  static constexpr bool kFourBit = S.variant.mma_a == OperandA::kFourBit;

 public:
  using Tables = std::conditional_t<kFourBit, FourBitTables, NoTables>;

  WF_DEVICE MainLoop(const GemmParams& p, const GemmTile& tile, SavedTile saved,
                     const Tables& tables, int shared)
      : MainLoop(p, views_of(matmul_of<true>(p, tile.batch), tile), saved, tables, shared) {}

  WF_DEVICE void run(WaveAccumulators<S>& acc) {
    const bool at_edge = full_blocks_ < k_blocks_;
    WF_NO_UNROLL
    for (int k_block = 0; k_block < kPrefetch; ++k_block) {
      if (kChecked && at_edge) {
        load<kChecked ? Load::kChecked : Load::kUnchecked>(kAllKSteps, k_block, k_block > 0);
      } else if (k_block < k_blocks_) {
        load<Load::kUnchecked>(kAllKSteps, k_block, k_block > 0);
      } else {
        load<Load::kNone>(kAllKSteps, k_block, k_block > 0);
      }
      advance_write();
    }
    if constexpr (kStaggered && kTileA.smem_stages() == 1) return run_in_one_stage(acc);
    if constexpr (kStaggered && kTileA.smem_stages() > 1) return run_staggered(acc);
    run_blocks<Load::kUnchecked>(acc, full_blocks_ - kPrefetch);
    run_blocks<Load::kNone>(acc, at_edge ? 0 : k_blocks_);
    if constexpr (kChecked) finish_edge_tile(acc);
    if constexpr (kReadsAhead) multiply<kFragmentsM, kFragmentsN>(acc, k_steps_[1]);
  }

 private:
  enum class Load : uint8_t { kUnchecked, kChecked, kNone };

  static constexpr auto kType = std::is_same_v<T, Bf16> ? MatrixType::kBf16 : MatrixType::kFp16;
  static constexpr OperandTile kTileA = S.mma_a();
  static constexpr OperandTile kTileB = S.mma_b();
  static constexpr int kFragmentsM = kTileA.fragments();  // of one wave
  static constexpr int kFragmentsN = kTileB.fragments();
  static constexpr bool kChecked = S.variant.checked;
  static constexpr int kPrefetch = S.stages - 1;
  static constexpr int kKSteps = kTileA.k_steps();
  // RDNA lacks the registers, and hides its reads behind other waves.
  static constexpr bool kReadsAhead = kKSteps % 2 == 0 && !S.fragment.target.has_few_registers;
  // On NVIDIA, copies soon after the barrier would delay the reads that all warps then wait for.
  static constexpr int kFirstCopyStep = S.fragment.target.has_mma() &&
                                                S.variant.size != TileSize::kNarrow && !kFourBit &&
                                                !(kChecked && S.variant.skips_rows())
                                            ? kKSteps / 2
                                            : 0;
  static constexpr int kOffsetB = kTileA.bytes();
  static constexpr bool kStaggered = S.is_staggered();
  static_assert(!kStaggered || (kKSteps <= 2 && !kChecked));

  using PipelineA =
      Pipeline<std::conditional_t<kFourBit, FourBitLoader<T, kTileA>, DenseLoader<kTileA>>, kTileA,
               kFirstCopyStep>;
  using PipelineB = Pipeline<DenseLoader<kTileB>, kTileB, kFirstCopyStep>;

  struct KStep {
    Fragments<kTileA> mma_a;
    Fragments<kTileB> mma_b;
  };

  struct Views {
    OperandView mma_a;
    OperandView mma_b;
  };

  WF_DEVICE static Views views_of(const Matmul& matmul, const GemmTile& tile) {
    return {view_of<kTileA>(matmul, tile, k_range(tile)),
            view_of<kTileB>(matmul, tile, k_range(tile))};
  }

  WF_DEVICE MainLoop(const GemmParams& p, const Views& views, SavedTile saved, const Tables& tables,
                     int shared)
      : p_(p),
        tables_(tables),
        saved_(saved),
        thread_(thread_coords<S>()),
        rows_(views.mma_a.rows),
        columns_(views.mma_b.rows),
        k_blocks_(ceil_div<unsigned>(views.mma_a.k.end, S.block_k)),
        full_blocks_(k_blocks_),
        a_(views.mma_a, thread_, tables, shared),
        b_(views.mma_b, thread_, tables, shared + kOffsetB) {
    if constexpr (kChecked) {
      const KRange& k = views.mma_a.k;
      const Region<kTileA> mma_a = PipelineA::region_of(views.mma_a, tables);
      const Region<kTileB> mma_b = PipelineB::region_of(views.mma_b, tables);
      full_blocks_ = isa::wave_uniform(
          p.schedule.always_check ? 0 : min(mma_a.full_blocks(), mma_b.full_blocks()));
      has_head_residue_ = mma_a.has_head_residue(k) || mma_b.has_head_residue(k);
      first_tail_residue_ =
          isa::wave_uniform(min(mma_a.first_tail_residue(k), mma_b.first_tail_residue(k)));
    }
  }

  WF_DEVICE static KRange k_range(const GemmTile& tile) {
    constexpr bool kStartsAnywhere = !kChecked || (kTileA.mn_major && kTileB.mn_major);
    const int length = tile.k_end - tile.k_begin;
    const int lead = kStartsAnywhere || length == 0 ? 0 : tile.k_begin % OperandTile::kVectorLength;
    return {tile.k_begin - lead, lead, lead + length};
  }

  // Checked loads go on past the last K block, as zeros, so every wait has the same count.
  WF_DEVICE void finish_edge_tile(WaveAccumulators<S>& acc) {
    WF_NO_UNROLL
    while (k_block_ < k_blocks_) {
      if ((k_block_ == 0 && has_head_residue_) || k_block_ >= first_tail_residue_) gather_residue();
      run_edge_blocks(acc, clamp(first_tail_residue_, k_block_ + 1, k_blocks_));
    }
    wait_for_all_but<0>();
  }

  // Skips fragments past the tile's edge. The first loop that fits runs all the K blocks. In an
  // if-else chain, each loop would get its own accumulator registers.
  WF_DEVICE void run_edge_blocks(WaveAccumulators<S>& acc, int end) {
    [[maybe_unused]] constexpr OperandTile kA = kTileA;
    [[maybe_unused]] constexpr OperandTile kB = kTileB;
    [[maybe_unused]] const int rows = isa::opaque_uniform(rows_);
    [[maybe_unused]] const int columns = isa::opaque_uniform(columns_);
    if constexpr (kTileA.skips_by_wave() || kTileB.skips_by_wave()) {
      const bool idle =
          kA.row_of(thread_.wave_m, 0, 0) >= rows || kB.row_of(thread_.wave_n, 0, 0) >= columns;
      run_blocks<Load::kChecked, 0, 0>(acc, idle ? end : 0);
    }
    if constexpr (kFragmentsN >= 4 && !kTileB.skips_by_wave())
      run_blocks<Load::kChecked, kFragmentsM, kFragmentsN / 4>(acc,
                                                               4 * columns <= kB.rows ? end : 0);
    if constexpr (kFragmentsN >= 2 && !kTileB.skips_by_wave())
      run_blocks<Load::kChecked, kFragmentsM, kFragmentsN / 2>(acc,
                                                               2 * columns <= kB.rows ? end : 0);
    if constexpr (S.variant.skips_rows())
      run_blocks<Load::kChecked, kFragmentsM / 2, kFragmentsN>(acc, 2 * rows <= kA.rows ? end : 0);
    run_blocks<Load::kChecked>(acc, end);
  }

  template <Load F, int Rows = kFragmentsM, int Columns = kFragmentsN>
  WF_DEVICE void run_blocks(WaveAccumulators<S>& acc, int end) {
    end = isa::opaque_uniform(end);
    WF_NO_UNROLL
    for (; k_block_ < end; ++k_block_) {
      wait_for_all_but<F == Load::kNone ? 0 : kPrefetch - 1>();
      isa::barrier();
      WF_UNROLL
      for (int k_step = 0; k_step < kKSteps; ++k_step) {
        a_.template read<Rows>(k_steps_[k_step % 2].mma_a, k_step);
        b_.template read<Columns>(k_steps_[k_step % 2].mma_b, k_step);
        load<F>(k_step, k_block_ + kPrefetch, true);
        // The very first MMAs are on zeros, and run while the first reads are in flight.
        multiply<Rows, Columns>(acc, k_steps_[kReadsAhead ? 1 - k_step % 2 : k_step % 2]);
        if constexpr (S.fragment.target.has_few_registers) isa::keep_order();
      }
      advance_write();
      a_.advance_read();
      b_.advance_read();
    }
  }

  // Waves w and w + 4 share a SIMD. The later half of the waves multiplies the K block before while
  // the earlier half reads, and reads while that half multiplies.
  WF_DEVICE void run_staggered(WaveAccumulators<S>& acc) {
    const bool late = thread_.wave_m > 0;
    run_staggered_blocks<Load::kUnchecked, false>(acc, late ? 0 : k_blocks_ - kPrefetch);
    run_staggered_blocks<Load::kNone, false>(acc, late ? 0 : k_blocks_);
    if (late) {
      // Its first MMAs are on zeros. Setting them here frees the registers in the loops above.
      for (KStep& k_step : k_steps_) k_step = {};
      run_staggered_blocks<Load::kUnchecked, true>(acc, k_blocks_ - kPrefetch);
      run_staggered_blocks<Load::kNone, true>(acc, k_blocks_);
      multiply_block<true>(acc);
    }
  }

  template <Load F, bool Late>
  WF_DEVICE void run_staggered_blocks(WaveAccumulators<S>& acc, int end) {
    end = isa::opaque_uniform(end);
    WF_NO_UNROLL
    for (; k_block_ < end; ++k_block_) {
      wait_for_all_but<F == Load::kNone ? 0 : kPrefetch - 1>();
      isa::barrier();
      load<F>(kAllKSteps, k_block_ + kPrefetch, true);
      if (Late) multiply_block<Late>(acc);
      WF_UNROLL
      for (int k_step = 0; k_step < kKSteps; ++k_step) {
        a_.template read<kFragmentsM>(k_steps_[k_step].mma_a, k_step);
        b_.template read<kFragmentsN>(k_steps_[k_step].mma_b, k_step);
      }
      if (!Late) multiply_block<Late>(acc);
      advance_write();
      a_.advance_read();
      b_.advance_read();
    }
  }

  // gfx942's LDS holds one K block of the large tile, so two barriers part its stores from its
  // reads. Each wave keeps its last K step, to multiply beside the stores or else the first reads.
  WF_DEVICE void run_in_one_stage(WaveAccumulators<S>& acc) {
    const bool late = thread_.wave_m > 0;
    run_one_stage_blocks<Load::kUnchecked, false>(acc, late ? 0 : k_blocks_ - 1);
    run_one_stage_blocks<Load::kNone, false>(acc, late ? 0 : k_blocks_);
    run_one_stage_blocks<Load::kUnchecked, true>(acc, k_blocks_ - 1);
    run_one_stage_blocks<Load::kNone, true>(acc, k_blocks_);
    multiply_block<false, 1>(acc);
  }

  template <Load F, bool Late>
  WF_DEVICE void run_one_stage_blocks(WaveAccumulators<S>& acc, int end) {
    end = isa::opaque_uniform(end);
    WF_NO_UNROLL
    for (; k_block_ < end; ++k_block_) {
      isa::barrier();
      load<F>(kAllKSteps, k_block_ + 1, true);
      advance_write();
      if (!Late) multiply_block<Late, 1>(acc);
      isa::barrier();
      WF_UNROLL
      for (int k_step = 0; k_step < kKSteps; ++k_step) {
        if (Late || k_step > 0) multiply_block<Late, 1>(acc);
        a_.template read<kFragmentsM>(k_steps_[0].mma_a, k_step);
        b_.template read<kFragmentsN>(k_steps_[0].mma_b, k_step);
      }
    }
  }

  // The later wave goes first, since it still has its reads to do.
  template <bool Late, int KSteps = kKSteps>
  WF_DEVICE void multiply_block(WaveAccumulators<S>& acc) const {
    isa::keep_order();
    if constexpr (Late) isa::set_priority<1>();
    WF_UNROLL
    for (int k_step = 0; k_step < KSteps; ++k_step)
      multiply<kFragmentsM, kFragmentsN>(acc, k_steps_[k_step]);
    if constexpr (Late) isa::set_priority<0>();
    isa::keep_order();
  }

  template <Load F>
  WF_DEVICE void load(int k_step, int k_block, bool stores) {
    load<F>(a_, k_step, k_block, stores);
    load<F>(b_, k_step, k_block, stores);
  }

  // One operand's loads are in flight while the other's are waited for.
  template <Load F, class Operand>
  WF_DEVICE static void load(Operand& operand, int k_step, int k_block, bool stores) {
    if (stores) operand.store(k_step);
    // A load that moved above the store of its registers would need a copy, and so a wait.
    if constexpr (kTileB.path != LoadPath::kAsync) isa::keep_order();
    if constexpr (F != Load::kNone) operand.template load<F == Load::kChecked>(k_step, k_block);
    if constexpr (kTileB.path != LoadPath::kAsync) isa::keep_order();
  }

  WF_DEVICE void advance_write() {
    a_.advance_write();
    b_.advance_write();
    if constexpr (S.fragment.target.has_mma()) isa::commit_copies();
  }

  // NVIDIA counts groups of copies, and AMD counts instructions.
  template <int Pending>
  WF_DEVICE static void wait_for_all_but() {
    constexpr int kCopies = PipelineA::kCopies + PipelineB::kCopies;
    if constexpr (S.fragment.target.has_mma()) {
      isa::wait_for_copies<Pending>();
    } else if constexpr (kCopies > 0) {
      isa::wait_for_wave_copies<Pending * kCopies>();
    }
  }

  // For the next K block, whose own barrier follows.
  WF_DEVICE void gather_residue() {
    wait_for_all_but<kPrefetch - 1>();
    isa::barrier();
    gather_residue<kTileA>(a_);
    gather_residue<kTileB>(b_);
  }

  template <OperandTile O, class Operand>
  WF_DEVICE void gather_residue(const Operand& operand) const {
    const GemmTile tile = saved_.get();
    const Matmul matmul = matmul_of(isa::reread(p_), isa::opaque(tile.batch));
    const OperandView view = view_of<O>(matmul, tile, k_range(tile));
    const Region<O> region = Operand::region_of(view, tables_);
    if ((k_block_ == 0 && region.has_head_residue(view.k)) ||
        k_block_ >= region.first_tail_residue(view.k))
      operand.gather_residue(view, region, k_block_, isa::opaque(isa::thread_x()));
  }

  template <int Rows, int Columns>
  WF_DEVICE static void multiply(WaveAccumulators<S>& acc, const KStep& k_step) {
    if constexpr (S.fragment.target.has_mma()) {
      // Going down and up the rows in turn lets each MMA reuse an operand of the one before.
      WF_UNROLL
      for (int i = 0; i < 2 * Columns * Rows; ++i) {
        const int half = i / Rows % 2;
        const int column = i / Rows / 2;
        const int row = half == 0 ? i % Rows : Rows - 1 - i % Rows;
        acc.at[row][column].template mma_half<kType>(half, k_step.mma_a[row], k_step.mma_b[column]);
      }
    } else {
      WF_UNROLL
      for (int column = 0; column < Columns; ++column) {
        WF_UNROLL
        for (int row = 0; row < Rows; ++row)
          acc.at[row][column].template mma<kType>(k_step.mma_a[row], k_step.mma_b[column]);
      }
    }
  }

  const GemmParams& p_;
  const Tables& tables_;
  SavedTile saved_;
  ThreadCoords thread_;
  int rows_;
  int columns_;
  int k_blocks_;
  int full_blocks_;  // the leading ones, which need no checks
  int first_tail_residue_ = 0;
  bool has_head_residue_ = false;
  int k_block_ = 0;
  PipelineA a_;
  PipelineB b_;
  KStep k_steps_[2];
};

}  // namespace wavefit::portable
