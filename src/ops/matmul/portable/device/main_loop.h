// Multiplies one tile's operands, a step of the depth at a time.
#pragma once

#include "ops/matmul/portable/device/parked_tile.h"
#include "ops/matmul/portable/device/pipeline.h"

namespace wavefit::portable {

struct NoTables {
  WF_DEVICE NoTables(const GemmParams& /*p*/, int /*tables*/) {}
};

// A step waits for its operands and passes the one barrier, which also shows that all waves have
// left the step before. Then for each slice it reads fragments, sends for a share of a later step,
// and multiplies the fragments of the slice before, whose reads have had time to arrive.
//
// Branches inside a step would double its time, so each kind of step is a loop of its own: with
// plain fetches, with none, and with checked ones for each size of a short tile.
template <class T, PortableShape S>
class MainLoop {
  static constexpr bool kFourBit = S.variant.mma_a == LeftOperand::kFourBit;

 public:
  using Tables = std::conditional_t<kFourBit, FourBitTables, NoTables>;

  WF_DEVICE MainLoop(const GemmParams& p, const GemmTile& tile, ParkedTile parked,
                     const Tables& tables, int shared)
      : MainLoop(p, views_of(matmul_of<true>(p, tile.batch), tile), parked, tables, shared) {}

  WF_DEVICE void run(WaveSums<S>& sums) {
    const bool at_edge = plain_steps_ < steps_;
    WF_NO_UNROLL
    for (int step = 0; step < kAhead; ++step) {
      if (kChecked && at_edge) {
        feed<kChecked ? Fetch::kChecked : Fetch::kPlain>(kAllSlices, step, step > 0);
      } else if (step < steps_) {
        feed<Fetch::kPlain>(kAllSlices, step, step > 0);
      } else {
        feed<Fetch::kNone>(kAllSlices, step, step > 0);
      }
      end_fetching_step();
    }
    take_steps<Fetch::kPlain>(sums, plain_steps_ - kAhead);
    take_steps<Fetch::kNone>(sums, at_edge ? 0 : steps_);
    if constexpr (kChecked) finish_edge_tile(sums);
    if constexpr (kReadsAhead) multiply<kRows, kColumns>(sums, slices_[1]);
  }

 private:
  enum class Fetch : uint8_t { kPlain, kChecked, kNone };

  static constexpr auto kType = std::is_same_v<T, Bf16> ? MatrixType::kBf16 : MatrixType::kFp16;
  static constexpr OperandTile kLeft = S.mma_a();
  static constexpr OperandTile kRight = S.mma_b();
  static constexpr int kRows = kLeft.fragments();  // of one wave
  static constexpr int kColumns = kRight.fragments();
  static constexpr bool kChecked = S.variant.checked;
  static constexpr int kAhead = S.stages - 1;
  static constexpr int kSlices = kLeft.slices();
  // RDNA lacks the registers, and hides its reads behind other waves.
  static constexpr bool kReadsAhead = kSlices % 2 == 0 && !S.fragment.target.has_few_registers;
  static constexpr int kRightRing = kLeft.bytes();
  static_assert(S.stages >= 3);

  using Left =
      Pipeline<std::conditional_t<kFourBit, FourBitSource<T, kLeft>, DenseSource<kLeft>>, kLeft>;
  using Right = Pipeline<DenseSource<kRight>, kRight>;

  struct Slice {
    Fragments<kLeft> mma_a;
    Fragments<kRight> mma_b;
  };

  struct Views {
    OperandView mma_a;
    OperandView mma_b;
  };

  WF_DEVICE static Views views_of(const Matmul& matmul, const GemmTile& tile) {
    return {view_of<kLeft>(matmul, tile, depth_of(tile)),
            view_of<kRight>(matmul, tile, depth_of(tile))};
  }

  WF_DEVICE MainLoop(const GemmParams& p, const Views& views, ParkedTile parked,
                     const Tables& tables, int shared)
      : p_(p),
        tables_(tables),
        parked_(parked),
        seat_(take_seat<S>()),
        rows_(views.mma_a.lines),
        columns_(views.mma_b.lines),
        steps_(ceil_div<unsigned>(views.mma_a.depth.end, S.depth)),
        plain_steps_(steps_),
        mma_a_(views.mma_a, seat_, tables, shared),
        mma_b_(views.mma_b, seat_, tables, shared + kRightRing) {
    if constexpr (kChecked) {
      const DepthRange& depth = views.mma_a.depth;
      const Region<kLeft> mma_a = Left::region_of(views.mma_a, tables);
      const Region<kRight> mma_b = Right::region_of(views.mma_b, tables);
      plain_steps_ = isa::wave_uniform(
          p.schedule.always_check ? 0 : min(mma_a.whole_steps(), mma_b.whole_steps()));
      starts_with_gaps_ = mma_a.starts_with_gaps(depth) || mma_b.starts_with_gaps(depth);
      first_late_gap_ =
          isa::wave_uniform(min(mma_a.first_late_gap(depth), mma_b.first_late_gap(depth)));
    }
  }

  WF_DEVICE static DepthRange depth_of(const GemmTile& tile) {
    constexpr bool kStartsAnywhere = !kChecked || (kLeft.mn_major && kRight.mn_major);
    const int length = tile.k_end - tile.k_begin;
    const int lead = kStartsAnywhere || length == 0 ? 0 : tile.k_begin % OperandTile::kVectorLength;
    return {tile.k_begin - lead, lead, lead + length};
  }

  // Checked fetches go on past the last step, as zeros, so every wait has the same count.
  WF_DEVICE void finish_edge_tile(WaveSums<S>& sums) {
    WF_NO_UNROLL
    while (step_ < steps_) {
      if ((step_ == 0 && starts_with_gaps_) || step_ >= first_late_gap_) fill_gaps();
      take_short_steps(sums, clamp(first_late_gap_, step_ + 1, steps_));
    }
    wait_for_all_but<0>();
  }

  // Leaves out fragments that the tile lacks. The first loop that fits takes all the steps. As
  // alternatives, the loops would each get registers of their own for the sums.
  WF_DEVICE void take_short_steps(WaveSums<S>& sums, int end) {
    [[maybe_unused]] constexpr OperandTile kDown = kLeft;
    [[maybe_unused]] constexpr OperandTile kAcross = kRight;
    [[maybe_unused]] const int rows = isa::opaque_uniform(rows_);
    [[maybe_unused]] const int columns = isa::opaque_uniform(columns_);
    if constexpr (kLeft.skips_by_wave() || kRight.skips_by_wave()) {
      const bool idle =
          kDown.line_of(seat_.down, 0, 0) >= rows || kAcross.line_of(seat_.across, 0, 0) >= columns;
      take_steps<Fetch::kChecked, 0, 0>(sums, idle ? end : 0);
    }
    if constexpr (kColumns >= 4 && !kRight.skips_by_wave())
      take_steps<Fetch::kChecked, kRows, kColumns / 4>(sums,
                                                       4 * columns <= kAcross.lines ? end : 0);
    if constexpr (kColumns >= 2 && !kRight.skips_by_wave())
      take_steps<Fetch::kChecked, kRows, kColumns / 2>(sums,
                                                       2 * columns <= kAcross.lines ? end : 0);
    if constexpr (S.variant.skips_rows())
      take_steps<Fetch::kChecked, kRows / 2, kColumns>(sums, 2 * rows <= kDown.lines ? end : 0);
    take_steps<Fetch::kChecked>(sums, end);
  }

  template <Fetch F, int Rows = kRows, int Columns = kColumns>
  WF_DEVICE void take_steps(WaveSums<S>& sums, int end) {
    end = isa::opaque_uniform(end);
    WF_NO_UNROLL
    for (; step_ < end; ++step_) {
      wait_for_all_but<F == Fetch::kNone ? 0 : kAhead - 1>();
      isa::barrier();
      WF_UNROLL
      for (int slice = 0; slice < kSlices; ++slice) {
        mma_a_.template read<Rows>(slices_[slice % 2].mma_a, slice);
        mma_b_.template read<Columns>(slices_[slice % 2].mma_b, slice);
        feed<F>(slice, step_ + kAhead, true);
        // The very first product is of zeros, and passes while the first reads are on their way.
        multiply<Rows, Columns>(sums, slices_[kReadsAhead ? 1 - slice % 2 : slice % 2]);
        if constexpr (S.fragment.target.has_few_registers) isa::keep_order();
      }
      end_fetching_step();
      mma_a_.end_reading_step();
      mma_b_.end_reading_step();
    }
  }

  template <Fetch F>
  WF_DEVICE void feed(int slice, int step, bool deposits) {
    if (deposits) {
      mma_a_.deposit(slice);
      mma_b_.deposit(slice);
    }
    if constexpr (F != Fetch::kNone) {
      mma_a_.template fetch<F == Fetch::kChecked>(slice, step);
      mma_b_.template fetch<F == Fetch::kChecked>(slice, step);
    }
  }

  WF_DEVICE void end_fetching_step() {
    mma_a_.end_fetching_step();
    mma_b_.end_fetching_step();
    if constexpr (S.fragment.target.has_mma()) isa::commit_copies();
  }

  // NVIDIA counts groups of copies, and AMD counts instructions.
  template <int Steps>
  WF_DEVICE static void wait_for_all_but() {
    constexpr int kCopies = Left::kCopies + Right::kCopies;
    if constexpr (S.fragment.target.has_mma()) {
      isa::wait_for_copies<Steps>();
    } else if constexpr (kCopies > 0) {
      isa::wait_for_wave_copies<Steps * kCopies>();
    }
  }

  // Of the next step, whose own barrier then follows.
  WF_DEVICE void fill_gaps() {
    wait_for_all_but<kAhead - 1>();
    isa::barrier();
    fill_gaps<kLeft>(mma_a_);
    fill_gaps<kRight>(mma_b_);
  }

  template <OperandTile O, class Operand>
  WF_DEVICE void fill_gaps(const Operand& operand) const {
    const GemmTile tile = parked_.get();
    const Matmul matmul = matmul_of(isa::reread(p_), isa::opaque(tile.batch));
    const OperandView view = view_of<O>(matmul, tile, depth_of(tile));
    const Region<O> region = Operand::region_of(view, tables_);
    if ((step_ == 0 && region.starts_with_gaps(view.depth)) ||
        step_ >= region.first_late_gap(view.depth))
      operand.fill_gaps(view, region, step_, isa::opaque(isa::thread_x()));
  }

  template <int Rows, int Columns>
  WF_DEVICE static void multiply(WaveSums<S>& sums, const Slice& slice) {
    WF_UNROLL
    for (int column = 0; column < Columns; ++column) {
      WF_UNROLL
      for (int row = 0; row < Rows; ++row)
        sums.at[row][column].template add_product<kType>(slice.mma_a[row], slice.mma_b[column]);
    }
  }

  const GemmParams& p_;
  const Tables& tables_;
  ParkedTile parked_;
  Seat seat_;
  int rows_;
  int columns_;
  int steps_;
  int plain_steps_;  // from the first, that need no checks
  int first_late_gap_ = 0;
  bool starts_with_gaps_ = false;
  int step_ = 0;
  Left mma_a_;
  Right mma_b_;
  Slice slices_[2];
};

}  // namespace wavefit::portable
