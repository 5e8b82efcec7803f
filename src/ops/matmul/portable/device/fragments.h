// A wave's operands and sums in registers, and the instructions that read and multiply them.
#pragma once

#include "ops/matmul/portable/config.h"
#include "ops/matmul/portable/device/fragment_sums.h"

namespace wavefit::portable {

// A wave's fragments of one operand, over one slice.
template <OperandTile O>
class Fragments {
 public:
  static constexpr int kCount = O.fragments();
  static constexpr int kWords = O.fragment.elements() * OperandTile::kElementBytes / 4;

  WF_DEVICE const Words<kWords>& operator[](int which) const { return words_[which]; }

  // The first `Count` of them. `first` is the offset of the lane's first_read().
  template <int Count>
  WF_DEVICE void read(int buffer, int first, int slice) {
    constexpr OperandTile kTile = O;
    constexpr SharedTile kLayout = O.layout();
    const auto address = [&](int which, int element) {
      const Spot spot = {kTile.line_of(0, which, 0),
                         slice * kTile.fragment.depth() + kTile.fragment.depth_of(0, element)};
      return buffer + kLayout.combine(first, kTile.offset(spot));
    };
    if constexpr (O.reader() == Reader::kAcrossFragments) {
      static_assert(Count == kCount);
      WF_UNROLL
      for (int word = 0; word < kWords; ++word) {
        const auto even = isa::load_shared<Words<kCount / 2>>(address(0, 2 * word));
        const auto odd = isa::load_shared<Words<kCount / 2>>(address(0, 2 * word + 1));
        WF_UNROLL
        for (int which = 0; which < kCount; ++which) {
          words_[which][word] =
              isa::permute_bytes(even[which / 2], odd[which / 2], which % 2 == 0 ? 0x5410 : 0x7632);
        }
      }
    } else {
      WF_UNROLL
      for (int which = 0; which < Count; ++which) {
        WF_UNROLL
        for (int word = 0; word < kWords; word += kReadWords) {
          const Words<kReadWords> part = read_part(address(which, 2 * word));
          WF_UNROLL
          for (int i = 0; i < kReadWords; ++i) words_[which][word + i] = part[i];
        }
      }
    }
  }

 private:
  static constexpr int kReadWords = O.read_bytes() / 4;

  WF_DEVICE static Words<kReadWords> read_part(int address) {
    if constexpr (O.reader() == Reader::kMatrices) {
      return O.mn_major ? isa::load_matrices_transposed(address) : isa::load_matrices(address);
    } else if constexpr (O.reader() == Reader::kTransposing) {
      return isa::load_shared_transposed(address);
    } else if constexpr (kReadWords == 2) {
      return isa::load_shared_alone<Words<2>>(address);
    } else {
      return isa::load_shared<Words<4>>(address);
    }
  }

  Words<kWords> words_[kCount] = {};
};

template <PortableShape S>
struct WaveSums {
  FragmentSums<S.fragment> at[S.mma_a().fragments()][S.mma_b().fragments()];
};

// A thread's place in its workgroup.
struct Seat {
  int thread;
  int lane;
  int wave;
  int down;  // of its wave among the others
  int across;
};

template <PortableShape S>
WF_DEVICE Seat take_seat() {
  constexpr unsigned kLanes = S.fragment.lanes();
  constexpr unsigned kThreads = S.threads();
  const unsigned thread = static_cast<unsigned>(isa::opaque(isa::thread_x())) % kThreads;
  const unsigned wave = isa::wave_uniform(static_cast<int>(thread / kLanes));
  return {static_cast<int>(thread), static_cast<int>(thread % kLanes), static_cast<int>(wave),
          static_cast<int>(wave / S.waves_across % S.waves_down),
          static_cast<int>(wave % S.waves_across)};
}

}  // namespace wavefit::portable
