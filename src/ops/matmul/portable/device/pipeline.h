// One operand's way through a ring of shared-memory buffers into a wave's registers.
#pragma once

#include "ops/matmul/portable/device/dense_source.h"
#include "ops/matmul/portable/device/four_bit_source.h"

namespace wavefit::portable {

// In place of a slice, asks for the whole of a step and not that slice's share.
inline constexpr int kAllSlices = -1;

template <class Source, OperandTile O>
class Pipeline {
 public:
  // What each thread has in flight for one step.
  static constexpr int kCopies = O.feed == Feed::kCopied ? Source::kPieces : 0;

  template <class Tables>
  WF_DEVICE static Region<O> region_of(const OperandView& view, const Tables& tables) {
    return {view, Source::is_aligned(view, tables)};
  }

  template <class Tables>
  WF_DEVICE Pipeline(const OperandView& view, const Seat& seat, const Tables& tables, int ring)
      : source_(view, region_of(view, tables), seat, tables), ring_(ring) {
    constexpr OperandTile kTile = O;
    first_read_ = kTile.offset(kTile.first_read(O.is_right ? seat.across : seat.down, seat.lane));
  }

  template <bool Checked>
  WF_DEVICE void fetch(int slice, int step) {
    WF_UNROLL
    for (int piece = 0; piece < Source::kPieces; ++piece) {
      if (belongs(piece, slice)) source_.template fetch<Checked>(piece, ring_ + written_, step);
    }
  }

  // Of the step before the one that is being fetched.
  WF_DEVICE void deposit(int slice) {
    WF_UNROLL
    for (int piece = 0; piece < Source::kPieces; ++piece) {
      if (belongs(piece, slice)) source_.deposit(piece, ring_ + written_);
    }
  }

  template <int Count>
  WF_DEVICE void read(Fragments<O>& fragments, int slice) const {
    if constexpr (Count > 0) fragments.template read<Count>(ring_ + read_, first_read_, slice);
  }

  WF_DEVICE void end_fetching_step() {
    source_.advance();
    written_ = after(written_);
  }
  WF_DEVICE void end_reading_step() { read_ = after(read_); }

  // Gathers what the fetches left out of the step that is about to be read.
  WF_DEVICE void fill_gaps(const OperandView& view, const Region<O>& region, int step,
                           int thread) const {
    const FetchMask mask = region.mask_from({0, 0});
    constexpr OperandTile kTile = O;
    constexpr SharedTile kLayout = O.layout();
    // Gaps at the ends of all runs go to different threads, so that they wait for memory together.
    // Padding lets only pairs of vectors from different runs fill the banks.
    constexpr int kSharers = kLayout.padding > 0 ? 2 : 1;
    const bool down_runs = !O.mn_major && mask.depths > 0;
    WF_NO_UNROLL
    for (int i = thread; i < kLayout.slots(); i += O.threads) {
      const Spot spot =
          kTile.spot_of(down_runs ? kLayout.place_down_runs(i, kSharers) : kLayout.place_in(i));
      const int depth = step * O.depth + spot.depth;
      const bool needed = spot.line < view.lines && depth < view.depth.end &&
                          (!O.mn_major || depth >= view.depth.begin);
      if (!needed || mask.takes(step * O.depth, spot)) continue;
      const int begin = O.mn_major ? 0 : max(view.depth.begin - depth, 0);
      const int end = O.mn_major ? view.lines - spot.line : view.depth.end - depth;
      isa::store_shared(ring_ + read_ + kTile.offset(spot),
                        source_.gather(view, {spot.line, depth}, begin, end));
    }
  }

 private:
  static constexpr int kBufferBytes = O.layout().bytes();
  static constexpr int kLastBuffer = O.bytes() - kBufferBytes;

  // Loads into registers are not spread, since a wait for one may wait for those just after it.
  WF_DEVICE static bool belongs(int piece, int slice) {
    constexpr int kSlices = O.feed == Feed::kCopied || O.feed == Feed::kDecoded ? O.slices() : 1;
    return slice == kAllSlices || piece * kSlices / Source::kPieces == slice;
  }

  WF_DEVICE static int after(int buffer) {
    return buffer == kLastBuffer ? 0 : buffer + kBufferBytes;
  }

  Source source_;
  int ring_;
  int first_read_;
  int read_ = 0;
  int written_ = O.feed == Feed::kCopied ? 0 : kLastBuffer;  // deposits are a step behind
};

}  // namespace wavefit::portable
