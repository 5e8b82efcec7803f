// Turns a 4-bit weight's packed bytes into values. Only this file knows, on the device, what its
// codes and its scales mean. backends/cpu/simd_decoders.h is the CPU's counterpart.
#pragma once

#include "isa/isa.h"
#include "ops/common/tiles.h"

namespace wavefit {

// The slow way to load a word: its first `bytes`, then zeros.
WF_DEVICE uint32_t gather_word(const uint8_t* source, int bytes) {
  uint32_t word = 0;
  WF_UNROLL
  for (int i = 0; i < 4; ++i) {
    word |= uint32_t{isa::load_if<uint8_t>(i < bytes, source + i)} << (8 * i);
  }
  return word;
}

// Looks codes up a nibble at a time.
class CodeTable {
 public:
  // The whole workgroup calls this, and passes a barrier before it decodes.
  WF_DEVICE CodeTable(const Codebook& codebook, int address)
      : CodeTable(address, bit_cast<uint32_t>(codebook.values[isa::thread_x() % 16])) {}

  // The same, for a table whose values are rounded to T.
  template <class T>
  WF_DEVICE static CodeTable rounded(const Codebook& codebook, int address) {
    return CodeTable(address, isa::round_pair<T>(codebook.values[isa::thread_x() % 16], 0.0F));
  }

  // Element i of a word of packed bytes.
  [[nodiscard]] WF_DEVICE float decode(uint32_t word, int i) const {
    return bit_cast<float>(entry(word, i));
  }

  // Elements i and i + 1, from a rounded table.
  [[nodiscard]] WF_DEVICE uint32_t decode_pair(uint32_t word, int i) const {
    return entry(word, i) | entry(word, i + 1) << 16;
  }

 private:
  WF_DEVICE CodeTable(int address, uint32_t own_entry) : address_(address) {
    if (isa::thread_x() < 16) isa::store_shared(address + 4 * isa::thread_x(), own_entry);
  }

  [[nodiscard]] WF_DEVICE uint32_t entry(uint32_t word, int i) const {
    const uint32_t nibbles = (i % 2 == 0 ? word >> 4 : word) & 0x0F0F0F0FU;
    return isa::load_shared<uint32_t>(
        static_cast<int>(isa::dot4(nibbles, 4U << (i / 2 * 8), address_)));
  }

  int address_;
};

// Looks a packed byte up as a register of two 16-bit values, for the tensor cores.
class PairTable {
 public:
  WF_DEVICE PairTable(int address, unsigned lane)
      : address_(address), lane_(lane), lane_column_(address + 4 * lane) {}

  // Warps 0 to `warps` - 1 each fill their share.
  template <class T>
  WF_DEVICE void fill(const Codebook& codebook, int warp, int warps) const {
    const float value = codebook.values[lane_ % 16];
    constexpr int kRowLanes = PairTables::kPairRowBytes / 16;
    WF_NO_UNROLL
    for (int first_code = warp; first_code < 16; first_code += warps) {
      WF_UNROLL
      for (int i = 0; i < 16; i += kWarpSize / kRowLanes) {
        const float second = isa::shuffle(value, i + lane_ / kRowLanes);
        const uint32_t pair = isa::round_pair<T>(codebook.values[first_code], second);
        const int row = address_ + (16 * first_code + i) * PairTables::kPairRowBytes;
        isa::store_shared(row + 16 * lane_, Words<4>{{pair, pair, pair, pair}});
      }
    }
  }

  [[nodiscard]] WF_DEVICE uint32_t decode(uint32_t packed, unsigned byte) const {
    return look_up(packed, selector(byte), lane_column_);
  }

  // The same in parts. One dot product picks the byte, scales it to a row and adds this lane's
  // column.
  [[nodiscard]] WF_DEVICE uint32_t column() const { return lane_column_; }
  WF_DEVICE static uint32_t selector(unsigned byte) {
    return uint32_t{PairTables::kPairRowBytes} << (8 * byte);
  }
  WF_DEVICE static uint32_t look_up(uint32_t packed, uint32_t selector, uint32_t column) {
    return isa::load_shared<uint32_t>(static_cast<int>(isa::dot4(packed, selector, column)));
  }

 private:
  int address_;
  unsigned lane_;
  uint32_t lane_column_;
};

// The scale of each group of weights. Loading and decoding are apart so that work can hide the
// load.
class GroupScales {
 public:
  struct Stored {
    uint32_t absmax;
    float nested_absmax;
  };

  // Loads the scales of `Count` chunks, behind one branch on the format.
  template <int Count, class ChunkOf>
  WF_DEVICE static void load(Stored (&scales)[Count], const Weight4bit& weight,
                             const ChunkOf& chunk_of) {
    if (weight.nested()) {
      WF_UNROLL
      for (int i = 0; i < Count; ++i) scales[i] = load_one<true>(weight, chunk_of(i));
    } else {
      WF_UNROLL
      for (int i = 0; i < Count; ++i) scales[i] = load_one<false>(weight, chunk_of(i));
    }
  }

  // Asks L2 for the scales of chunks `first` to `last`.
  WF_DEVICE static void prefetch(const Weight4bit& weight, uint32_t first, uint32_t last,
                                 int thread, int threads) {
    const int shift = weight.block_shift - kChunkShift;
    const int scale_bytes = weight.nested() ? 1 : 4;
    const int line_blocks = weight.nested() ? 128 : 32;
    WF_NO_UNROLL
    for (uint32_t block = (first >> shift & -line_blocks) + thread * line_blocks;
         block <= last >> shift; block += threads * line_blocks) {
      isa::prefetch_line(static_cast<const char*>(weight.absmax) + uint64_t{block} * scale_bytes);
      if (weight.nested()) isa::prefetch_line(weight.nested_absmax + (block >> kNestedShift));
    }
  }

  // And for what the constructor reads.
  WF_DEVICE static void prefetch_table(const Weight4bit& weight, int thread) {
    if (weight.nested() && thread < kNestedCodeSize / 32) {
      isa::prefetch_line(weight.nested_code + 32 * thread);
      isa::prefetch_line(weight.nested_offset);
    }
  }

  // Copies the nested code to kNestedCodeSize floats of shared memory at `code`. Callers
  // number themselves from 0 in `thread`, and pass a barrier before they decode.
  WF_DEVICE GroupScales(const Weight4bit& weight, int code, int thread)
      : nested_(weight.nested()), code_(code) {
    if (!nested_) return;
    offset_ = isa::load<float>(weight.nested_offset);
    // Loads first, so that even a workgroup of one warp waits for memory only once.
    constexpr int kPerLane = kNestedCodeSize / kWarpSize;
    if (thread < kWarpSize) {
      float values[kPerLane];
      WF_UNROLL
      for (int i = 0; i < kPerLane; ++i) {
        values[i] = isa::load<float>(weight.nested_code + thread + i * kWarpSize);
      }
      WF_UNROLL
      for (int i = 0; i < kPerLane; ++i) {
        isa::store_shared(code + 4 * (thread + i * kWarpSize), values[i]);
      }
    }
  }

  template <int Count>
  WF_DEVICE void operator()(float (&scales)[Count], const Stored (&stored)[Count]) const {
    if (nested_) {
      WF_UNROLL
      for (int i = 0; i < Count; ++i) {
        const auto code = isa::load_shared<float>(code_ + 4 * static_cast<int>(stored[i].absmax));
        scales[i] = isa::rounded_product(code, stored[i].nested_absmax) + offset_;
      }
    } else {
      WF_UNROLL
      for (int i = 0; i < Count; ++i) scales[i] = bit_cast<float>(stored[i].absmax);
    }
  }

 private:
  template <bool Nested>
  WF_DEVICE static Stored load_one(const Weight4bit& weight, uint32_t chunk) {
    const uint32_t block = chunk >> (weight.block_shift - kChunkShift);
    if constexpr (Nested) {
      return {isa::load<uint8_t>(static_cast<const uint8_t*>(weight.absmax) + block),
              isa::load<float>(weight.nested_absmax + (block >> kNestedShift))};
    } else {
      return {isa::load<uint32_t>(static_cast<const float*>(weight.absmax) + block), 0.0F};
    }
  }

  bool nested_;
  int code_;
  float offset_ = 0.0F;
};

// Floats that, with offset(), bound the scales of some elements: the scales themselves or, if they
// are nested, their groups' spreads.
struct ScaleBounds {
  const float* values;
  int64_t count;

  WF_DEVICE ScaleBounds(const Weight4bit& weight, int64_t begin, int64_t end) {
    const int shift = weight.block_shift + (weight.nested() ? kNestedShift : 0);
    const int64_t first = begin >> shift;
    values = (weight.nested() ? weight.nested_absmax : static_cast<float*>(weight.absmax)) + first;
    count = ((end - 1) >> shift) + 1 - first;
  }

  WF_DEVICE static float offset(const Weight4bit& weight) {
    return weight.nested() ? isa::load<float>(weight.nested_offset) : 0.0F;
  }
};

// A copy whose pointers stay in registers, where a kernel would read its parameters again.
WF_DEVICE Weight4bit held_in_registers(Weight4bit weight) {
  weight.packed = isa::opaque(weight.packed);
  weight.absmax = isa::opaque(weight.absmax);
  weight.nested_absmax = isa::opaque(weight.nested_absmax);
  return weight;
}

// Decodes to fp32. The tensor-core kernels split the same work: one warp takes GroupScales, and
// others take PairTable.
struct Dequant {
  using Weight = CodedWeight;
  static constexpr int kVector = 8;

  CodeTable codes;
  GroupScales scales;

  // The whole workgroup makes it, and passes a barrier before it decodes. `table` may be filled
  // before earlier kernels have ended, and starts the shared memory that CodeTables maps.
  WF_DEVICE Dequant(const CodeTable& table, const Weight4bit& weight, int tables)
      : codes(table), scales(weight, tables + CodeTables::kScaleTable, isa::thread_x()) {}

  WF_DEVICE Dequant(const Weight& weight, int tables)
      : Dequant(CodeTable(weight.codebook, tables), weight, tables) {}

  // Element i of a word of packed bytes.
  [[nodiscard]] WF_DEVICE float value(uint32_t word, int i, float scale) const {
    return codes.decode(word, i) * scale;
  }

  [[nodiscard]] WF_DEVICE float scale_of(const Weight4bit& weight, int64_t element) const {
    GroupScales::Stored stored[1];
    GroupScales::load(stored, weight,
                      [element](int) { return static_cast<uint32_t>(element >> kChunkShift); });
    float scale[1];
    scales(scale, stored);
    return scale[0];
  }

  // Whether fetch() takes the vectors of stored rows of this length.
  WF_DEVICE static bool has_whole_vectors(const Weight4bit& weight, int length) {
    return length % kVector == 0 && is_aligned(weight.packed, 4);
  }

  // Fetching and decoding are apart, so that several vectors can be in flight.
  struct Fetched {
    uint32_t word;
    GroupScales::Stored scale[1];
  };

  WF_DEVICE static Fetched fetch(const Weight4bit& weight, int64_t first) {
    Fetched fetched;
    fetched.word = isa::load<uint32_t>(weight.packed + (first >> 1));
    GroupScales::load(fetched.scale, weight,
                      [&](int) { return static_cast<uint32_t>(first >> kChunkShift); });
    return fetched;
  }

  WF_DEVICE void decode(float (&values)[kVector], const Fetched& fetched,
                        const Weight4bit& /*weight*/, int64_t /*first*/) const {
    float scale[1];
    scales(scale, fetched.scale);
    WF_UNROLL
    for (int i = 0; i < kVector; ++i) values[i] = value(fetched.word, i, scale[0]);
  }

  // The first `count`, at least 1, are the weight's from element `first` on. The rest are zeros.
  WF_DEVICE void vector(float (&values)[kVector], const Weight4bit& weight, int64_t first,
                        int count) const {
    const int odd = static_cast<int>(first & 1);
    const uint8_t* source = weight.packed + (first >> 1);
    const int bytes = (odd + count + 1) / 2;
    uint32_t word = gather_word(source, bytes);
    const uint32_t fifth = isa::load_if<uint8_t>(bytes > 4, source + 4);
    GroupScales::Stored stored[2];
    GroupScales::load(stored, weight, [&](int end) {
      return static_cast<uint32_t>((first + end * (count - 1)) >> kChunkShift);
    });
    // Each byte's low nibble becomes its high one, and the next byte's high one follows.
    if (odd != 0) word = (word << 4 & 0xF0F0F0F0U) | ((word >> 8 | fifth << 24) >> 4 & 0x0F0F0F0FU);
    float pair[2];
    scales(pair, stored);

    const int in_first_chunk = kChunkElements - static_cast<int>(first & (kChunkElements - 1));
    WF_UNROLL
    for (int i = 0; i < kVector; ++i) {
      const float scaled = value(word, i, i < in_first_chunk ? pair[0] : pair[1]);
      values[i] = i < count ? scaled : 0.0F;
    }
  }
};

}  // namespace wavefit
