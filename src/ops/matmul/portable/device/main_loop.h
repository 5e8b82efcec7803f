// Multiplies one tile's operands, a step of the depth at a time.
#pragma once

#include "ops/matmul/portable/device/parked_tile.h"
#include "ops/matmul/portable/device/pipeline.h"

namespace wavefit::portable {

struct NoTables {
  WF_DEVICE NoTables(const GemmParams& /*p*/, int /*nibble_table*/, int /*nested_code*/) {}
};

// A step waits for its operands and passes the one barrier, which also shows that all waves have
// left the step before. Then for each slice it reads fragments, sends for a share of a later step,
// and multiplies the fragments of the slice before, whose reads have had time to arrive.
//
// Branches inside a step would double its time, so each kind of step is a loop of its own: with
// plain fetches, with none, and with checked ones for each size of a short tile.
template <class T, PortableShape S>
class MainLoop {
  static constexpr bool kFourBit = S.variant.left == LeftOperand::kFourBit;

 public:
  using Tables = std::conditional_t<kFourBit, FourBitTables, NoTables>;

  WF_DEVICE MainLoop(const GemmParams& p, const GemmTile& tile, ParkedTile parked,
                     const Tables& tables, int shared)
      : MainLoop(p, views_of(product_of<true>(p, tile.batch), tile), parked, tables, shared) {}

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
  static constexpr OperandTile kLeft = S.left();
  static constexpr OperandTile kRight = S.right();
  static constexpr int kRows = kLeft.fragments();  // of one wave
  static constexpr int kColumns = kRight.fragments();
  static constexpr bool kChecked = S.variant.checked;
  static constexpr int kAhead = S.stages - 1;
  static constexpr int kSlices = kLeft.slices();
  // RDNA lacks the registers, and hides its reads behind other waves.
  static constexpr bool kReadsAhead = kSlices % 2 == 0 && !is_rdna(S.fragment.family);
  static constexpr int kRightRing = kLeft.bytes();
  static_assert(S.stages >= 3);

  using Left =
      Pipeline<std::conditional_t<kFourBit, FourBitSource<T, kLeft>, DenseSource<kLeft>>, kLeft>;
  using Right = Pipeline<DenseSource<kRight>, kRight>;

  struct Slice {
    Fragments<kLeft> left;
    Fragments<kRight> right;
  };

  struct Views {
    OperandView left;
    OperandView right;
  };

  WF_DEVICE static Views views_of(const Product& product, const GemmTile& tile) {
    return {view_of<kLeft>(product, tile, depth_of(tile)),
            view_of<kRight>(product, tile, depth_of(tile))};
  }

  WF_DEVICE MainLoop(const GemmParams& p, const Views& views, ParkedTile parked,
                     const Tables& tables, int shared)
      : p_(p),
        tables_(tables),
        parked_(parked),
        seat_(take_seat<S>()),
        rows_(views.left.lines),
        columns_(views.right.lines),
        steps_(ceil_div<unsigned>(views.left.depth.end, S.depth)),
        plain_steps_(steps_),
        left_(views.left, seat_, tables, shared),
        right_(views.right, seat_, tables, shared + kRightRing) {
    if constexpr (kChecked) {
      const DepthRange& depth = views.left.depth;
      const Region<kLeft> left = Left::region_of(views.left, tables);
      const Region<kRight> right = Right::region_of(views.right, tables);
      plain_steps_ = isa::wave_uniform(
          p.schedule.always_check ? 0 : lesser(left.whole_steps(), right.whole_steps()));
      starts_with_gaps_ = left.starts_with_gaps(depth) || right.starts_with_gaps(depth);
      first_late_gap_ =
          isa::wave_uniform(lesser(left.first_late_gap(depth), right.first_late_gap(depth)));
    }
  }

  WF_DEVICE static DepthRange depth_of(const GemmTile& tile) {
    constexpr bool kStartsAnywhere = !kChecked || (kLeft.by_lines && kRight.by_lines);
    const int length = tile.depth_end - tile.depth_begin;
    const int lead =
        kStartsAnywhere || length == 0 ? 0 : tile.depth_begin % OperandTile::kVectorLength;
    return {tile.depth_begin - lead, lead, lead + length};
  }

  // Checked fetches go on past the last step, as zeros, so every wait has the same count.
  WF_DEVICE void finish_edge_tile(WaveSums<S>& sums) {
    WF_NO_UNROLL
    while (step_ < steps_) {
      if ((step_ == 0 && starts_with_gaps_) || step_ >= first_late_gap_) fill_gaps();
      take_short_steps(sums, clamped(first_late_gap_, step_ + 1, steps_));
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
        left_.template read<Rows>(slices_[slice % 2].left, slice);
        right_.template read<Columns>(slices_[slice % 2].right, slice);
        feed<F>(slice, step_ + kAhead, true);
        // The very first product is of zeros, and passes while the first reads are on their way.
        multiply<Rows, Columns>(sums, slices_[kReadsAhead ? 1 - slice % 2 : slice % 2]);
        if constexpr (is_rdna(S.fragment.family)) isa::keep_order();
      }
      end_fetching_step();
      left_.end_reading_step();
      right_.end_reading_step();
    }
  }

  template <Fetch F>
  WF_DEVICE void feed(int slice, int step, bool deposits) {
    if (deposits) {
      left_.deposit(slice);
      right_.deposit(slice);
    }
    if constexpr (F != Fetch::kNone) {
      left_.template fetch<F == Fetch::kChecked>(slice, step);
      right_.template fetch<F == Fetch::kChecked>(slice, step);
    }
  }

  WF_DEVICE void end_fetching_step() {
    left_.end_fetching_step();
    right_.end_fetching_step();
    if constexpr (S.fragment.family == Family::kNvidia) isa::commit_copies();
  }

  // NVIDIA counts groups of copies, and AMD counts instructions.
  template <int Steps>
  WF_DEVICE static void wait_for_all_but() {
    constexpr int kCopies = Left::kCopies + Right::kCopies;
    if constexpr (S.fragment.family == Family::kNvidia) {
      isa::wait_for_copies<Steps>();
    } else if constexpr (kCopies > 0) {
      isa::wait_for_wave_copies<Steps * kCopies>();
    }
  }

  // Of the next step, whose own barrier then follows.
  WF_DEVICE void fill_gaps() {
    wait_for_all_but<kAhead - 1>();
    isa::barrier();
    fill_gaps<kLeft>(left_);
    fill_gaps<kRight>(right_);
  }

  template <OperandTile O, class Operand>
  WF_DEVICE void fill_gaps(const Operand& operand) const {
    const GemmTile tile = parked_.get();
    const Product product = product_of(isa::reread(p_), isa::opaque(tile.batch));
    const OperandView view = view_of<O>(product, tile, depth_of(tile));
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
        sums.at[row][column].template add_product<kType>(slice.left[row], slice.right[column]);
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
  Left left_;
  Right right_;
  Slice slices_[2];
};

}  // namespace wavefit::portable
