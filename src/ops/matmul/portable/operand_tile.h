// One operand of the portable main loop: how its tile reaches shared memory, how it lies there, and
// what each lane reads of it.
#pragma once

#include "arch/target.h"
#include "ops/matmul/portable/shared_tile.h"

namespace wavefit {

enum class Feed : uint8_t {
  kCopied,     // asynchronously, straight into shared memory
  kLoaded,     // through registers
  kRealigned,  // through registers, from any address
  kDecoded,    // through registers, from a 4-bit weight
};

enum class Reader : uint8_t {
  kMatrices,         // ldmatrix, transposing or not
  kAlongDepth,       // plain reads of neighbours in depth
  kTransposing,      // ds_read_b64_tr_b16
  kAcrossFragments,  // plain reads of neighbouring lines, one for each fragment, then permutes
};

enum class SharedPolicy : uint8_t {
  kBySize,
  kSwizzled,
  kPaddedAlone,  // only to show that padding needs the reordering
};

// An element of an operand's tile.
struct Spot {
  int line;
  int depth;
};

// A fragment is the lines that one matrix instruction takes, over one slice of the depth.
struct FragmentShape {
  Target target;
  int lines = 16;
  int k_width = 8;  // on AMD, the neighbours in depth that a lane holds

  [[nodiscard]] WF_HOST_DEVICE constexpr int lanes() const { return target.wave_size; }

  // Of one lane. On RDNA3 the two halves of the wave hold the same.
  [[nodiscard]] WF_HOST_DEVICE constexpr int elements() const {
    return target.repeats_operands() ? 16 : 8;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int lanes_per_line() const {
    return target.repeats_operands() ? 1 : lanes() / lines;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int depth() const { return elements() * lanes_per_line(); }

  // On AMD. Any order of the depth will do, as long as both operands have it.
  [[nodiscard]] WF_HOST_DEVICE constexpr int depth_of(unsigned lane, int element) const {
    return (element / k_width * lanes_per_line() + lane / lines % lanes_per_line()) * k_width +
           element % k_width;
  }
};

struct OperandTile {
  static constexpr int kElementBytes = 2;
  static constexpr int kVectorLength = 16 / kElementBytes;
  static constexpr int kLeastPaddedBytes = 16 * 1024;

  FragmentShape fragment;
  int lines;
  int depth;
  int waves;    // that share the lines
  int threads;  // of the workgroup
  int stages;
  bool mn_major;  // lines are neighbours in memory, so each run has one depth
  bool is_right;
  Feed feed;
  SharedPolicy policy;

  // A stage that waits in registers needs no buffer.
  [[nodiscard]] WF_HOST_DEVICE constexpr int buffers() const {
    return feed == Feed::kCopied ? stages : stages - 1;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int bytes() const { return buffers() * layout().bytes(); }
  [[nodiscard]] WF_HOST_DEVICE constexpr int slices() const { return depth / fragment.depth(); }

  // Of one thread.
  [[nodiscard]] WF_HOST_DEVICE constexpr int vectors() const { return layout().slots() / threads; }

  [[nodiscard]] WF_HOST_DEVICE constexpr SharedTile layout() const {
    const SharedTile plain = {mn_major ? depth : lines, (mn_major ? lines : depth) / kVectorLength};
    const bool pads = fragment.target.copies_by_wave && feed == Feed::kCopied &&
                      plain.bytes() >= kLeastPaddedBytes && policy != SharedPolicy::kSwizzled;
    return pads ? padded(plain) : swizzled(plain);
  }

  [[nodiscard]] WF_HOST_DEVICE constexpr Spot spot_of(VectorPlace place) const {
    const int element = place.vector * kVectorLength;
    return mn_major ? Spot{element, place.run} : Spot{place.run, element};
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int offset(Spot spot) const {
    return mn_major ? layout().offset(spot.depth, spot.line * kElementBytes)
                    : layout().offset(spot.line, spot.depth * kElementBytes);
  }

  [[nodiscard]] WF_HOST_DEVICE constexpr Reader reader() const {
    if (fragment.target.has_mma()) return Reader::kMatrices;
    if (!mn_major) return Reader::kAlongDepth;
    return fragment.target.has_transposing_read ? Reader::kTransposing : Reader::kAcrossFragments;
  }

  // Of one wave.
  [[nodiscard]] WF_HOST_DEVICE constexpr int fragments() const {
    return lines / waves / fragment.lines;
  }

  // The tile's line that is line `index` of a wave's fragment. Waves take fragments in turn, so
  // that they share a short tile evenly.
  [[nodiscard]] WF_HOST_DEVICE constexpr int line_of(int wave, int which, int index) const {
    if (reader() == Reader::kAcrossFragments)
      return (wave * fragment.lines + index) * fragments() + which;
    return (which * waves + wave) * fragment.lines + index;
  }

  // Whether a short tile has whole waves with nothing to do, and not every wave's last fragments.
  [[nodiscard]] WF_HOST_DEVICE constexpr bool skips_by_wave() const {
    return reader() == Reader::kAcrossFragments;
  }

  // Where a lane's first read points. Its others are at constant distances.
  [[nodiscard]] WF_HOST_DEVICE constexpr Spot first_read(int wave, unsigned lane) const {
    unsigned index = lane % fragment.lines;
    unsigned deep = fragment.depth_of(lane, 0);
    if (reader() == Reader::kMatrices) {
      // The four matrices come in the order of mma.sync's registers.
      const unsigned matrix = is_right ? exchange_bits(lane / 8, 0, 1) : lane / 8;
      index = matrix % 2 * 8 + (mn_major ? 0 : lane % 8);
      deep = matrix / 2 * 8 + (mn_major ? lane % 8 : 0);
    } else if (reader() == Reader::kTransposing) {
      index = index / 16 * 16 + lane % 4 * 4;
      deep += lane % 16 / 4;
    }
    return {line_of(wave, 0, static_cast<int>(index)), static_cast<int>(deep)};
  }

  // Of one lane in one read.
  [[nodiscard]] WF_HOST_DEVICE constexpr int read_bytes() const {
    if (reader() == Reader::kAcrossFragments) return fragments() * kElementBytes;
    return reader() == Reader::kTransposing ? 8 : fragment.k_width * kElementBytes;
  }

 private:
  // The runs that one phase of a read touches start one padding apart, which is as many bytes as
  // the phase wants from each.
  [[nodiscard]] WF_HOST_DEVICE constexpr SharedTile padded(SharedTile tile) const {
    const bool small = fragment.lines == 16;
    const bool wide = fragment.k_width == 8;
    tile.padding = mn_major ? fragment.lines * kElementBytes : read_bytes() * (small ? 2 : 1);
    tile.reordered = policy != SharedPolicy::kPaddedAlone;
    if (mn_major && small && wide) {  // a phase has runs 0 to 3 and 8 to 11
      tile.exchanged_bit = 2;
      tile.exchanged_with = 3;
    } else if (!mn_major && !small && wide) {  // runs 16 apart must start on the same bank
      tile.exchanged_bit = 4;
      tile.exchanged_with = 6;
    }
    return tile;
  }

  [[nodiscard]] WF_HOST_DEVICE constexpr SharedTile swizzled(SharedTile tile) const {
    if (reader() == Reader::kAcrossFragments) {
      tile.flips = 0x4021;
    } else if (reader() == Reader::kTransposing) {
      tile.flips = 0x22A5;
    } else if (fragment.lines == 32 ||
               fragment.k_width == 4) {  // a phase has 16 runs and one vector
      tile.flips = 0x4210;
    } else {
      tile.flips = tile.vectors == 4 ? 0x210 : 0x421;
    }
    return tile;
  }
};

}  // namespace wavefit
