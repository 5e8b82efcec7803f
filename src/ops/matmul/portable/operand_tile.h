// One operand of the portable main loop: how its tile is loaded, its layout in shared memory, and
// what each lane reads.
#pragma once

#include "ops/matmul/common/fragment_shape.h"
#include "ops/matmul/portable/shared_tile.h"

namespace wavefit {

enum class LoadPath : uint8_t {
  kAsync,      // straight into shared memory
  kRegisters,  // through registers
  kRealigned,  // through registers, from any address
  kDequant,    // through registers, from a 4-bit weight
};

enum class ReadPath : uint8_t {
  kLdmatrix,     // transposing or not
  kKMajor,       // plain reads along K
  kTransposing,  // ds_read_b64_tr_b16
  kPermuting,    // plain reads of adjacent rows, one for each fragment, then permutes
};

enum class SharedPolicy : uint8_t {
  kBySize,
  kSwizzled,
  kPaddedAlone,  // only to show that padding needs the reordering
};

// An element of an operand's tile. Its rows are along M for A, and along N for B.
struct MatrixCoords {
  int row;
  int k;
};

struct OperandTile {
  static constexpr int kElementBytes = 2;
  static constexpr int kVectorLength = 16 / kElementBytes;
  static constexpr int kMinPaddedBytes = 16 * 1024;

  FragmentShape fragment;
  int rows;
  int block_k;
  int waves;    // that share the rows
  int threads;  // of the workgroup
  int stages;
  bool mn_major;  // so a row of the SharedTile has one k
  bool is_b;
  LoadPath path;
  SharedPolicy policy;

  // A stage that waits in registers needs no shared memory.
  [[nodiscard]] WF_HOST_DEVICE constexpr int smem_stages() const {
    return path == LoadPath::kAsync ? stages : stages - 1;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int bytes() const {
    return smem_stages() * layout().bytes();
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int k_steps() const { return block_k / fragment.k(); }

  // Of one thread.
  [[nodiscard]] WF_HOST_DEVICE constexpr int vectors() const { return layout().slots() / threads; }

  [[nodiscard]] WF_HOST_DEVICE constexpr SharedTile layout() const {
    const SharedTile plain = {mn_major ? block_k : rows,
                              (mn_major ? rows : block_k) / kVectorLength};
    const bool pads = fragment.target.copies_by_wave && path == LoadPath::kAsync &&
                      plain.bytes() >= kMinPaddedBytes && policy != SharedPolicy::kSwizzled;
    return pads ? padded(plain) : swizzled(plain);
  }

  [[nodiscard]] WF_HOST_DEVICE constexpr MatrixCoords coords_of(SharedCoords shared) const {
    const int element = shared.vector * kVectorLength;
    return mn_major ? MatrixCoords{element, shared.row} : MatrixCoords{shared.row, element};
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int offset(MatrixCoords coords) const {
    return mn_major ? layout().offset(coords.k, coords.row * kElementBytes)
                    : layout().offset(coords.row, coords.k * kElementBytes);
  }

  [[nodiscard]] WF_HOST_DEVICE constexpr ReadPath read_path() const {
    if (fragment.target.has_mma()) return ReadPath::kLdmatrix;
    if (!mn_major) return ReadPath::kKMajor;
    return fragment.target.has_transposing_read ? ReadPath::kTransposing : ReadPath::kPermuting;
  }

  // Of one wave.
  [[nodiscard]] WF_HOST_DEVICE constexpr int fragments() const {
    return rows / waves / fragment.rows;
  }

  // The tile's row for row `index` of a wave's fragment. Waves take fragments in turn, so that they
  // share an edge tile evenly.
  [[nodiscard]] WF_HOST_DEVICE constexpr int row_of(int wave, int which, int index) const {
    if (read_path() == ReadPath::kPermuting)
      return (wave * fragment.rows + index) * fragments() + which;
    return (which * waves + wave) * fragment.rows + index;
  }

  // Whether an edge tile idles whole waves, instead of each wave's last fragments.
  [[nodiscard]] WF_HOST_DEVICE constexpr bool skips_by_wave() const {
    return read_path() == ReadPath::kPermuting;
  }

  // Where a lane's first read points. Its others are at constant distances.
  [[nodiscard]] WF_HOST_DEVICE constexpr MatrixCoords first_read(int wave, unsigned lane) const {
    unsigned index = lane % fragment.rows;
    unsigned k = fragment.k_of(lane, 0);
    if (read_path() == ReadPath::kLdmatrix) {
      // The four matrices come in the order of mma.sync's registers.
      const unsigned matrix = is_b ? exchange_bits(lane / 8, 0, 1) : lane / 8;
      index = matrix % 2 * 8 + (mn_major ? 0 : lane % 8);
      k = matrix / 2 * 8 + (mn_major ? lane % 8 : 0);
    } else if (read_path() == ReadPath::kTransposing) {
      index = index / 16 * 16 + lane % 4 * 4;
      k += lane % 16 / 4;
    }
    return {row_of(wave, 0, static_cast<int>(index)), static_cast<int>(k)};
  }

  // Of one lane in one read.
  [[nodiscard]] WF_HOST_DEVICE constexpr int read_bytes() const {
    if (read_path() == ReadPath::kPermuting) return fragments() * kElementBytes;
    return read_path() == ReadPath::kTransposing ? 8 : fragment.k_width * kElementBytes;
  }

 private:
  // The rows that one phase of a read touches start one padding apart, which is the bytes that the
  // phase reads from each.
  [[nodiscard]] WF_HOST_DEVICE constexpr SharedTile padded(SharedTile tile) const {
    const bool small = fragment.rows == 16;
    const bool wide = fragment.k_width == 8;
    tile.padding = mn_major ? fragment.rows * kElementBytes : read_bytes() * (small ? 2 : 1);
    tile.reordered = policy != SharedPolicy::kPaddedAlone;
    if (mn_major && small && wide) {  // a phase has rows 0 to 3 and 8 to 11
      tile.exchanged_bit = 2;
      tile.exchanged_with = 3;
    } else if (!mn_major && !small && wide) {  // rows 16 apart must start on the same bank
      tile.exchanged_bit = 4;
      tile.exchanged_with = 6;
    }
    return tile;
  }

  [[nodiscard]] WF_HOST_DEVICE constexpr SharedTile swizzled(SharedTile tile) const {
    if (read_path() == ReadPath::kPermuting) {
      tile.swizzle = read_bytes() == 16 ? 0x21 : 0x4021;
    } else if (read_path() == ReadPath::kTransposing) {
      tile.swizzle = 0x22A5;
    } else if (fragment.rows == 32 ||
               fragment.k_width == 4) {  // a phase has 16 rows and one vector
      tile.swizzle = 0x4210;
    } else {
      tile.swizzle = tile.vectors == 4 ? 0x210 : 0x421;
    }
    return tile;
  }
};

}  // namespace wavefit
