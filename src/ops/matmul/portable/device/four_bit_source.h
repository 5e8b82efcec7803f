// Decodes a 4-bit weight's steps into shared memory, to the bits that dequantize_4bit gives.
#pragma once

#include "ops/common/device/dequant.h"
#include "ops/common/device/elements.h"
#include "ops/common/device/unaligned.h"
#include "ops/matmul/portable/device/fragments.h"
#include "ops/matmul/portable/device/region.h"

namespace wavefit::portable {

// The whole workgroup makes these, once.
struct FourBitTables {
  WF_DEVICE FourBitTables(const GemmParams& p, int tables)
      : dequant(CodeTable(p.codebook, tables), p.weight, tables),
        weight(held_in_registers(p.weight)) {
    isa::barrier();
  }

  Dequant dequant;
  Weight4bit weight;
};

// dense_source.h says what a source does. A thread loads spans of up to a chunk of one run, which
// have one scale each. A few neighbouring threads share a run, and the next take the next run. The
// first piece loads all spans, and each piece decodes one vector.
template <class T, OperandTile O>
class FourBitSource {
  static constexpr int kVectors = min(O.vectors(), kChunkElements / OperandTile::kVectorLength);

 public:
  static constexpr int kPieces = O.vectors();

  WF_DEVICE FourBitSource(const OperandView& view, const Region<O>& region, const Seat& seat,
                          const FourBitTables& tables)
      : tables_(tables),
        stride_(isa::opaque(static_cast<int>(Region<O>::run_stride(view) / kChunkElements))) {
    constexpr OperandTile kTile = O;
    const Spot first = spot_of(seat.thread);
    mask_ = region.mask_from(first);
    const int64_t index = view.index(first);
    chunk_ = static_cast<uint32_t>(index >> kChunkShift);
    packed_ = tables.weight.packed + index % kChunkElements / 2;
    offset_ = kTile.offset(first);
  }

  WF_DEVICE static bool is_aligned(const OperandView& view, const FourBitTables& tables) {
    return wavefit::is_aligned(tables.weight.packed, 16) &&
           view.index({0, 0}) % kChunkElements == 0;
  }

  template <bool Checked>
  WF_DEVICE void fetch(int piece, int /*buffer*/, int step) {
    if (piece > 0) return;
    uint32_t chunks[kSpans];
    WF_UNROLL
    for (int span = 0; span < kSpans; ++span) {
      const Spot further = spot_of(span * O.threads);
      const uint32_t chunk =
          chunk_ + (O.mn_major ? further.depth * stride_ + further.line / kChunkElements
                               : further.line * stride_ + further.depth / kChunkElements);
      const uint8_t* source = packed_ + uint64_t{chunk} * kChunkBytes;
      inside_[span] = !Checked || mask_.takes(step * O.depth, further);
      loaded_[span] = Checked ? isa::load_if<Words<kVectors>>(inside_[span], source)
                              : isa::load<Words<kVectors>>(source);
      chunks[span] = inside_[span] ? chunk : 0;
    }
    GroupScales::load(loaded_scales_, tables_.weight, [&](int span) { return chunks[span]; });
  }

  WF_DEVICE void deposit(int piece, int buffer) {
    constexpr OperandTile kTile = O;
    constexpr SharedTile kLayout = O.layout();
    if (piece == 0) {
      tables_.dequant.scales(scales_, loaded_scales_);
      WF_UNROLL
      for (int span = 0; span < kSpans; ++span) {
        words_[span] = loaded_[span];
        if (!inside_[span]) scales_[span] = 0.0F;
      }
    }
    const int span = piece / kVectors;
    const int vector = piece % kVectors;
    float values[OperandTile::kVectorLength];
    WF_UNROLL
    for (int i = 0; i < OperandTile::kVectorLength; ++i)
      values[i] = tables_.dequant.value(words_[span][vector], i, scales_[span]);
    const int distance = kTile.offset(spot_of(span * O.threads)) ^ 16 * vector;
    isa::store_shared(buffer + kLayout.combine(offset_, distance), round_vector<T>(values));
  }

  WF_DEVICE void advance() { chunk_ += O.mn_major ? stride_ * O.depth : O.depth / kChunkElements; }

  [[nodiscard]] WF_DEVICE Words<4> gather(const OperandView& view, Spot spot, int begin,
                                          int end) const {
    const int64_t stride = O.mn_major ? view.stack.row_stride : view.stack.column_stride;
    Words<4> vector = {};
    WF_NO_UNROLL
    for (int i = 0; i < OperandTile::kVectorLength; ++i) {
      const bool inside = i >= begin && i < end;
      const int64_t index = inside ? view.index(spot) + i * stride : 0;
      const uint32_t byte = isa::load_if<uint8_t>(inside, tables_.weight.packed + index / 2);
      const float scale = tables_.dequant.scale_of(tables_.weight, index);
      const float value = tables_.dequant.value(index % 2 == 0 ? byte >> 4 : byte, 1, scale);
      vector = shift_bytes(vector, {{isa::round_pair<T>(inside ? value : 0.0F, 0.0F)}}, 2);
    }
    return vector;
  }

 private:
  static constexpr int kSpans = kPieces / kVectors;

  WF_DEVICE static Spot spot_of(unsigned index) {
    constexpr OperandTile kTile = O;
    constexpr SharedTile kLayout = O.layout();
    return kTile.spot_of(kLayout.place_down_runs(index * kVectors, min(kLayout.vectors, 8)));
  }

  const FourBitTables& tables_;
  const uint8_t* packed_;
  uint32_t chunk_;
  uint32_t stride_;  // in chunks
  FetchMask mask_;
  int offset_;

  // The step that is on its way, and the one that is being decoded.
  Words<kVectors> loaded_[kSpans] = {};
  GroupScales::Stored loaded_scales_[kSpans] = {};
  bool inside_[kSpans] = {};
  Words<kVectors> words_[kSpans] = {};
  float scales_[kSpans] = {};
};

}  // namespace wavefit::portable
