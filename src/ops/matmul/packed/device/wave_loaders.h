// Loads a wave's K blocks of a small-M GEMM straight into the registers that MFMA and WMMA read.
#pragma once

#include "ops/matmul/common/fragment_shape.h"
#include "ops/matmul/packed/device/kernel.h"

namespace wavefit::streamed {

inline constexpr int kStrips = StripTile::kStrips;
inline constexpr int kChunks = packed::kBlockK / kChunkElements;  // of a K block

// Waits for loads, and hides where the values came from. If the loads before a loop were still in
// flight, or were known to be narrow, the compiler would wait for more in every turn.
template <class Loaded>
WF_DEVICE void wait_for(Loaded& loaded) {
  uint32_t words[sizeof(loaded) / 4];
  __builtin_memcpy(words, &loaded, sizeof(loaded));
  WF_UNROLL
  for (uint32_t& word : words) word = isa::opaque(word);
  __builtin_memcpy(static_cast<void*>(&loaded), words, sizeof(loaded));
}

// A lane holds some octets of each chunk, of one row of each strip and of one token of each 16.
template <Target F>
struct Lane {
  static constexpr int kParts = FragmentShape{F}.lanes_per_row();
  static constexpr int kOctets = kChunkElements / packed::kOctet / kParts;
  using Fragment = Words<4 * kOctets>;

  unsigned index;

  [[nodiscard]] WF_DEVICE unsigned row() const { return index % 16; }
  [[nodiscard]] WF_DEVICE unsigned part() const { return index / 16 % kParts; }

  // Accumulator i of each 16 lanes is for the next token, which lies in other banks.
  static constexpr int kSixteens = F.wave_size / 16;
  [[nodiscard]] WF_DEVICE unsigned accumulated_token(int i) const {
    return kSixteens * i + index / 16;
  }
  [[nodiscard]] WF_DEVICE unsigned loaded_token() const {
    constexpr unsigned kEach = 16 / kSixteens;
    return F.repeats_operands() ? row() : row() % kEach * kSixteens + row() / kEach;
  }
};

// The codes of a packed weight. A lane takes whole units.
template <Target F, int Bits>
class UnitLoader {
 public:
  static constexpr int kCells = Bits / 4;
  static constexpr int kOctets = Lane<F>::kOctets;

  struct Stored {
    Words<4> units[kStrips][kCells][kOctets];
  };

  WF_DEVICE UnitLoader(const PackedParams& /*p*/, const PackedWork& work, Lane<F> lane, int block) {
    WF_UNROLL
    for (int s = 0; s < kStrips; ++s) {
      next_[s] = work.strip(s) + (block * kBlockBytes + lane.row() * packed::kCellRowBytes +
                                  lane.part() * kOctets * packed::kUnitBytes);
    }
  }

  // Where an octet lies in its K block.
  WF_DEVICE static unsigned k_of(unsigned part, int chunk, int octet) {
    return kChunkElements * chunk + packed::kOctet * (kOctets * part + octet);
  }

  // Rows are padded to whole K blocks, so `k_left` does not matter.
  WF_DEVICE void load(Stored& to, int /*k_left*/) const {
    WF_UNROLL
    for (int i = 0; i < kStrips * kCells * kOctets; ++i) {
      const int s = i / (kCells * kOctets);
      const int cell = i / kOctets % kCells;
      to.units[s][cell][i % kOctets] = isa::load<Words<4>>(next_[s] + cell * packed::kCellBytes +
                                                           i % kOctets * packed::kUnitBytes);
    }
  }

  WF_DEVICE void move_back(int blocks) {
    WF_UNROLL
    for (const uint8_t*& next : next_) next -= blocks * kBlockBytes;
  }

 private:
  static constexpr int kBlockBytes = kCells * packed::kCellBytes;

  const uint8_t* next_[kStrips];
};

// The first chunk of a lane's row of a weight in bitsandbytes' layout. Later rows repeat the last.
WF_DEVICE uint32_t first_chunk(const PackedParams& p, const PackedWork& work, int s, unsigned row) {
  const PackedWeight& sizes = *work.weights[0];
  const int strip = (s == 0 ? work.strips[0] : work.strips[1]) - work.batch * sizes.strips;
  const int own = min<int>(strip * packed::kStripRows + row, sizes.rows - 1);
  return (static_cast<uint32_t>(work.batch) * sizes.rows + own) * (p.matmul.k >> kChunkShift);
}

// The codes of such a weight. A row's lanes share each 64 of them, so that an MMA has one scale.
template <Target F>
class ByteLoader {
 public:
  static constexpr int kRunK = 64;
  static constexpr int kRuns = packed::kBlockK / kRunK;
  static constexpr int kOctets = Lane<F>::kOctets;
  static constexpr int kLoadWords = min(2 * kOctets, 4);
  static constexpr int kRunLoads = 2 * kOctets / kLoadWords;

  struct Stored {
    Words<kLoadWords> words[kStrips][kRuns * kRunLoads];

    [[nodiscard]] WF_DEVICE uint32_t octet(int s, int chunk, int which) const {
      const int word = chunk * kOctets + which;
      return words[s][word / kLoadWords][word % kLoadWords];
    }
  };

  WF_DEVICE ByteLoader(const PackedParams& p, const PackedWork& work, Lane<F> lane, int block) {
    WF_UNROLL
    for (int s = 0; s < kStrips; ++s) {
      const uint64_t chunk = first_chunk(p, work, s, lane.row()) + block * kChunks;
      next_[s] = work.coded[s]->packed + chunk * kChunkBytes + k_of(lane.part(), 0, 0) / 2;
    }
  }

  WF_DEVICE static unsigned k_of(unsigned part, int chunk, int octet) {
    return chunk / 2 * kRunK + packed::kOctet * (kOctets * (2 * part + chunk % 2) + octet);
  }

  // A run past the row's end repeats the first.
  WF_DEVICE void load(Stored& to, int k_left) const {
    WF_UNROLL
    for (int i = 0; i < kStrips * kRuns * kRunLoads; ++i) {
      const int own = i % (kRuns * kRunLoads);
      const int k = own / kRunLoads * kRunK;
      to.words[i / (kRuns * kRunLoads)][own] = isa::load<Words<kLoadWords>>(
          next_[i / (kRuns * kRunLoads)] + (k < k_left ? k / 2 : 0) + own % kRunLoads * 16);
    }
  }

  WF_DEVICE void move_back(int blocks) {
    WF_UNROLL
    for (const uint8_t*& next : next_) next -= blocks * packed::kBlockK / 2;
  }

 private:
  const uint8_t* next_[kStrips];
};

// The activations, with K in the order of `Codes`. Later tokens repeat the last.
template <class T, Target F, int Tiles, class Codes>
class TokenLoader {
 public:
  using Fragment = Lane<F>::Fragment;

  WF_DEVICE TokenLoader(const PackedParams& p, const PackedWork& work, Lane<F> lane, int block) {
    const int k = block * packed::kBlockK + Codes::k_of(lane.part(), 0, 0);
    WF_UNROLL
    for (int t = 0; t < Tiles; ++t) {
      const int token = work.token_row(min<int>(16 * t + lane.loaded_token(), work.tokens - 1));
      next_[t] = p.matmul.mma_b.at<const T>(work.batch, token, 0) + k;
    }
    WF_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) load(chunk, p.matmul.k - k);
  }

  [[nodiscard]] WF_DEVICE const Fragment& fragment(int chunk, int tile) const {
    return fragments_[chunk][tile];
  }

  WF_DEVICE void wait() { wait_for(fragments_); }

  // `k_left` counts from the lane's first octet. What lies past it becomes zero.
  WF_DEVICE void load(int chunk, int k_left = packed::kBlockK) {
    WF_UNROLL
    for (int i = 0; i < Tiles * kOctets; ++i) {
      const int k = Codes::k_of(0, chunk, i % kOctets);
      const auto octet = isa::load<Words<4>>(k < k_left ? next_[i / kOctets] + k : isa::zeros());
      WF_UNROLL
      for (int j = 0; j < 4; ++j) fragments_[chunk][i / kOctets][i % kOctets * 4 + j] = octet[j];
    }
  }

  WF_DEVICE void move_back(int blocks) {
    WF_UNROLL
    for (const T*& next : next_) next -= blocks * packed::kBlockK;
  }

 private:
  static constexpr int kOctets = Lane<F>::kOctets;

  const T* next_[Tiles];
  Fragment fragments_[kChunks][Tiles];
};

}  // namespace wavefit::streamed
