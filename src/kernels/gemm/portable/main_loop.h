// Multiplies one tile's operands, a step of the depth at a time.
#pragma once

#include "kernels/gemm/portable/parked_tile.h"
#include "kernels/gemm/portable/pipeline.h"

namespace wavefit::portable {

struct NoTables {
  WF_DEVICE NoTables(const GemmParams& /*p*/, int /*nibble_table*/, int /*nested_code*/) {}
};

// A step waits for its operands and passes the one barrier, which also shows that all waves have
// left the step before. Then for each slice it reads fragments, sends for a share of a later step,
// and multiplies the fragments of the slice before, whose reads have had time to arrive.
//
// Steps are steady while the later step needs no checks. The rest are careful: the last few of any
// tile, and all of a tile at an edge.
template <class T, PortableShape S>
class MainLoop {
  static constexpr bool kFourBit = S.variant.left == LeftOperand::kFourBit;

 public:
  using Tables = std::conditional_t<kFourBit, FourBitTables, NoTables>;

  WF_DEVICE MainLoop(const GemmParams& p, const GemmTile& tile, ParkedTile parked,
                     const Tables& tables, int shared)
      : MainLoop(p, product_of<true>(p, tile.batch), tile, parked, tables, shared) {}

  WF_DEVICE void run(WaveSums<S>& sums) {
    WF_NO_UNROLL
    for (int step = 0; step < kAhead; ++step) {
      feed<true>(Left::kAllSlices, step);
      end_fetching_step();
    }
    int step = 0;
    WF_NO_UNROLL
    for (const int steady = steady_steps(); step < steady; ++step) take_step<false>(sums, step);
    WF_NO_UNROLL
    for (; step < steps_; ++step) take_step<true>(sums, step);
    if constexpr (kReadsAhead) multiply<true>(sums, slices_[1]);
  }

 private:
  static constexpr OperandTile kLeft = S.left();
  static constexpr OperandTile kRight = S.right();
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

  WF_DEVICE MainLoop(const GemmParams& p, const Product& product, const GemmTile& tile,
                     ParkedTile parked, const Tables& tables, int shared)
      : p_(p),
        parked_(parked),
        rows_(tile.rows),
        columns_(tile.columns),
        seat_(take_seat<S>()),
        depth_(depth_of(tile)),
        steps_(ceil_div<unsigned>(depth_.end, S.depth)),
        left_(view_of<kLeft>(product, tile, depth_), seat_, tables, shared),
        right_(view_of<kRight>(product, tile, depth_), seat_, tables, shared + kRightRing),
        always_check_(p.schedule.always_check) {}

  WF_DEVICE static DepthRange depth_of(const GemmTile& tile) {
    constexpr bool kStartsAnywhere = !kChecked || (kLeft.by_lines && kRight.by_lines);
    const int length = tile.depth_end - tile.depth_begin;
    const int lead =
        kStartsAnywhere || length == 0 ? 0 : tile.depth_begin % OperandTile::kVectorLength;
    return {tile.depth_begin - lead, lead, lead + length};
  }

  [[nodiscard]] WF_DEVICE int steady_steps() const {
    if constexpr (!kChecked) return steps_ - kAhead;
    // A narrow tile waits for memory and is seldom whole, so it does without the second loop.
    if (S.variant.size == TileSize::kNarrow || always_check_) return 0;
    return lesser(left_.region.whole_steps(), right_.region.whole_steps()) - kAhead;
  }

  template <bool Careful>
  WF_DEVICE void take_step(WaveSums<S>& sums, int step) {
    if (!Careful || step + kAhead <= steps_) {
      wait_for_all_but<kAhead - 1>();
    } else {
      wait_for_all_but<0>();
    }
    isa::barrier();
    if constexpr (Careful && kChecked) fill_gaps(step);
    WF_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      left_.read(slices_[slice % 2].left, slice);
      right_.read(slices_[slice % 2].right, slice);
      // A careful step decides once what to fetch, and so fetches all at once.
      if (!Careful || slice == 0) feed<Careful>(Careful ? Left::kAllSlices : slice, step + kAhead);
      // The very first product is of zeros, and passes while the first reads are on their way.
      multiply<Careful>(sums, slices_[kReadsAhead ? 1 - slice % 2 : slice % 2]);
      if constexpr (is_rdna(S.fragment.family)) isa::keep_order();
    }
    end_fetching_step();
    left_.end_reading_step();
    right_.end_reading_step();
  }

  template <bool Careful>
  WF_DEVICE void feed(int slice, int step) {
    feed<Careful>(left_, slice, step);
    feed<Careful>(right_, slice, step);
  }

  template <bool Careful, class Operand>
  WF_DEVICE void feed(Operand& operand, int slice, int step) {
    if (!Careful || (step > 0 && step <= steps_)) operand.deposit(slice);
    if (Careful && step >= steps_) return;
    if constexpr (Careful && kChecked) {
      if (always_check_ || !operand.region.is_whole(step))
        return operand.template fetch<true>(slice, step);
    }
    operand.template fetch<false>(slice, step);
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

  WF_DEVICE void fill_gaps(int step) {
    const bool left = left_.region.leaves_gaps(step, depth_);
    const bool right = right_.region.leaves_gaps(step, depth_);
    if (!left && !right) return;
    if (left) fill_gaps<kLeft>(left_, step);
    if (right) fill_gaps<kRight>(right_, step);
    isa::barrier();
  }

  template <OperandTile O, class Operand>
  WF_DEVICE void fill_gaps(const Operand& operand, int step) const {
    const GemmTile tile = parked_.get();
    const Product product = product_of(isa::reread(p_), isa::opaque(tile.batch));
    operand.fill_gaps(view_of<O>(product, tile, depth_of(tile)), step,
                      isa::opaque(isa::thread_x()));
  }

  // A careful step skips the fragments that a short tile lacks, rows two at a time.
  template <bool Careful>
  WF_DEVICE void multiply(WaveSums<S>& sums, const Slice& slice) const {
    constexpr OperandTile kRows = kLeft;
    constexpr OperandTile kColumns = kRight;
    constexpr bool kSkips = Careful && kChecked;
    const int rows = kSkips ? isa::opaque_uniform(rows_) : 0;
    const int columns = kSkips ? isa::opaque_uniform(columns_) : 0;
    WF_UNROLL
    for (int column = 0; column < kColumns.fragments(); ++column) {
      if (kSkips && kColumns.line_of(seat_.across, column, 0) >= columns) continue;
      WF_UNROLL
      for (int pair = 0; pair < kRows.fragments(); pair += 2) {
        if (kSkips && kRows.line_of(seat_.down, pair, 0) >= rows) continue;
        WF_UNROLL
        for (int row = pair; row < lesser(pair + 2, kRows.fragments()); ++row)
          sums.at[row][column].template add_product<T>(slice.left[row], slice.right[column]);
      }
    }
  }

  const GemmParams& p_;
  ParkedTile parked_;
  int rows_;
  int columns_;
  Seat seat_;
  DepthRange depth_;
  int steps_;
  Left left_;
  Right right_;
  bool always_check_;
  Slice slices_[2];
};

}  // namespace wavefit::portable
