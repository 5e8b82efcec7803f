// Dequantizes a 4-bit weight's K blocks into shared memory, to the bits that dequantize_4bit gives.
#pragma once

#include "ops/common/device/branchless_scales.h"
#include "ops/common/device/elements.h"
#include "ops/common/device/unaligned.h"
#include "ops/matmul/portable/device/fragments.h"
#include "ops/matmul/portable/device/region.h"

namespace wavefit::portable {

// The whole workgroup builds these, once.
struct FourBitTables {
  WF_DEVICE FourBitTables(const GemmParams& p, int tables)
      : codes(p.codebook, tables),
        scales(held_in_registers(p.weight), tables + CodeTables::kScaleTable),
        packed(isa::opaque(p.weight.packed)) {
    isa::barrier();
  }

  CodeTable codes;
  BranchlessScales scales;
  const uint8_t* packed;
};

// A loader as in dense_loader.h. A thread loads spans: contiguous codes, at most a chunk, with one
// scale. A few adjacent threads share a row of the SharedTile, and the next take the next row.
// Vector 0 loads all spans, and each store() dequantizes one vector.
template <class T, OperandTile O>
class FourBitLoader {
  static constexpr int kSpanVectors = min(O.vectors(), kChunkElements / OperandTile::kVectorLength);

 public:
  static constexpr int kVectors = O.vectors();

  WF_DEVICE FourBitLoader(const OperandView& view, const Region<O>& region,
                          const ThreadCoords& thread, const FourBitTables& tables)
      : tables_(tables),
        stride_(isa::opaque(static_cast<int>(Region<O>::leading_dim(view) / kChunkElements))) {
    constexpr OperandTile kTile = O;
    const MatrixCoords first = coords_of(thread.index);
    mask_ = region.mask_from(first);
    const int64_t index = view.index(first);
    chunk_ = static_cast<uint32_t>(index >> kChunkShift);
    packed_ = tables.packed + index % kChunkElements / 2;
    offset_ = kTile.offset(first);
  }

  WF_DEVICE static bool is_aligned(const OperandView& view, const FourBitTables& tables) {
    return wavefit::is_aligned(tables.packed, 16) && view.index({0, 0}) % kChunkElements == 0;
  }

  template <bool Checked>
  WF_DEVICE void load(int vector, int /*stage*/, int k_block) {
    if (vector > 0) return;
    WF_UNROLL
    for (int span = 0; span < kSpans; ++span) {
      const MatrixCoords distance = coords_of(span * O.threads);
      const uint32_t chunk =
          chunk_ + (O.mn_major ? distance.k * stride_ + distance.row / kChunkElements
                               : distance.row * stride_ + distance.k / kChunkElements);
      const uint8_t* source = packed_ + uint64_t{chunk} * kChunkBytes;
      inside_[span] = !Checked || mask_.contains(k_block * O.block_k, distance);
      loaded_[span] = Checked ? isa::load_if<Words<kSpanVectors>>(inside_[span], source)
                              : isa::load<Words<kSpanVectors>>(source);
      loaded_scales_[span] = tables_.scales.load(inside_[span] ? chunk : 0);
    }
  }

  WF_DEVICE void store(int vector, int stage) {
    constexpr OperandTile kTile = O;
    constexpr SharedTile kLayout = O.layout();
    if (vector == 0) {
      WF_UNROLL
      for (int span = 0; span < kSpans; ++span) {
        words_[span] = loaded_[span];
        const float scale = tables_.scales.decode(loaded_scales_[span]);
        scales_[span] = inside_[span] ? scale : 0.0F;
      }
    }
    const int span = vector / kSpanVectors;
    const int word = vector % kSpanVectors;
    float values[OperandTile::kVectorLength];
    WF_UNROLL
    for (int i = 0; i < OperandTile::kVectorLength; ++i)
      values[i] = tables_.codes.decode(words_[span][word], i) * scales_[span];
    const int distance = kTile.offset(coords_of(span * O.threads)) ^ 16 * word;
    isa::store_shared(stage + kLayout.combine(offset_, distance), round_vector<T>(values));
  }

  WF_DEVICE void advance() {
    chunk_ += O.mn_major ? stride_ * O.block_k : O.block_k / kChunkElements;
  }

  [[nodiscard]] WF_DEVICE Words<4> gather(const OperandView& view, MatrixCoords coords, int begin,
                                          int end) const {
    const int64_t stride = O.mn_major ? view.stack.row_stride : view.stack.column_stride;
    Words<4> vector = {};
    WF_NO_UNROLL
    for (int i = 0; i < OperandTile::kVectorLength; ++i) {
      const bool inside = i >= begin && i < end;
      const int64_t index = inside ? view.index(coords) + i * stride : 0;
      const uint32_t byte = isa::load_if<uint8_t>(inside, tables_.packed + index / 2);
      const float scale =
          tables_.scales.decode(tables_.scales.load(static_cast<uint32_t>(index >> kChunkShift)));
      const float value = tables_.codes.decode(index % 2 == 0 ? byte >> 4 : byte, 1) * scale;
      vector = shift_bytes(vector, {{isa::round_pair<T>(inside ? value : 0.0F, 0.0F)}}, 2);
    }
    return vector;
  }

 private:
  static constexpr int kSpans = kVectors / kSpanVectors;

  WF_DEVICE static MatrixCoords coords_of(unsigned index) {
    constexpr OperandTile kTile = O;
    constexpr SharedTile kLayout = O.layout();
    return kTile.coords_of(kLayout.coords_down_rows(index * kSpanVectors, min(kLayout.vectors, 8)));
  }

  const FourBitTables& tables_;
  const uint8_t* packed_;
  uint32_t chunk_;
  uint32_t stride_;  // in chunks
  LoadMask mask_;
  int offset_;

  // The K block in flight, and the one being dequantized.
  Words<kSpanVectors> loaded_[kSpans] = {};
  GroupScales::Stored loaded_scales_[kSpans] = {};
  bool inside_[kSpans] = {};
  Words<kSpanVectors> words_[kSpans] = {};
  float scales_[kSpans] = {};
};

}  // namespace wavefit::portable
