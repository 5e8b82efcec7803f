// Loads a packed weight as mma_a. One warp starts the copies, and the other turns each stage's
// records into the entries of PackedStage. The consumers decode the cells into registers while the
// tensor cores work on the previous fragments.
#pragma once

#include "formats/packed_reader.h"
#include "ops/common/device/access.h"
#include "ops/matmul/hopper/device/kernel.h"
#include "ops/matmul/hopper/device/packed_decoder.h"

namespace wavefit {

template <class T, bool MnMajor, bool Narrow, PackedStage Stage>
class PackedLoaderA {
 public:
  static constexpr int kProducerWarps = 2;
  static constexpr int kStageKBlocks = PackedStage::kKBlocks;
  static constexpr bool kHasMap = true;
  static constexpr bool kDecodesQuickly = true;
  using Params = HopperPackedParams;
  using Fragment = Words<4>;

  WF_DEVICE static int arrivals(const Params& /*p*/) { return kProducerWarps; }

  WF_DEVICE static void init_barriers(const Params& p, int base, int warp) {
    a_pipeline(p.shape, base).for_share_of_stages(warp, [](int full) {
      isa::init_barrier(full + kRecordBarriers, 1);
    });
  }

  WF_DEVICE static void produce(const Params& p, int base, const GemmTile& first_tile, int thread) {
    Pipeline pipeline = a_pipeline(p.shape, base);
    if (thread < kWarpSize) {
      if (isa::elected()) prefetch(p, first_tile);
      for_each_work_tile(base, first_tile, [&](const GemmTile& tile) { copy(p, tile, pipeline); });
    } else {
      for_each_work_tile(base, first_tile,
                         [&](const GemmTile& tile) { write_entries(p, tile, pipeline); });
    }
  }

  WF_DEVICE PackedLoaderA(const Params& p, int /*base*/, int warp) {
    const int group_shift = p.packed.format.group_shift;
    const unsigned lane = isa::fresh_lane();
    const int entries = Stage.entries(p.packed.format);
    if constexpr (MnMajor) {
      // The matrices are two units of rows 0 to 7, then of rows 8 to 15.
      const packed::Place place = packed::place_of(16 * warp, Pairs::kBits);
      cells_ = place.cell * packed::kCellBytes +
               swizzled_unit(lane / 16 * 8 + lane % 8, place.unit + lane / 8 % 2);
      entries_ =
          entries + (16 * warp >> group_shift) * Stage.group_bytes() + lane % 4 * 2 * kEntryBytes;
      field_shift_ = place.shift;
    } else {
      cells_ = warp * Stage.strip_bytes() + swizzled_unit(lane % 8, lane / 8);
      entries_ = entries + (8 * warp + lane / 4) * kEntryBytes;
      WF_UNROLL
      for (int chunk = 1; chunk < 4; ++chunk)
        chunk_offsets_[chunk] = isa::pinned((32 * chunk >> group_shift) * Stage.group_bytes());
    }
    cells_ = isa::pinned(cells_);
    entries_ = isa::pinned(entries_);
  }

  WF_DEVICE void start(const Params& p, const GemmTile& tile) {
    if (tile.columns == 0) return;
    range_ = {isa::load<float>(p.packed.largest(tile.batch))};
    if constexpr (Decoder::kScalesRows) {
      const int strip = coords_of(p, tile, 0).strip + isa::thread_x() / kWarpSize;
      global_scales_ = isa::load<Vector<float, 2>>(global_scales_of(p.packed, strip) +
                                                   isa::fresh_lane() / 4 * 8);
    }
  }

  // Half a K block.
  WF_DEVICE void read(Fragment (&frags)[2], int stage, int k_block, int first_k_step) {
    if constexpr (MnMajor) {
      WF_UNROLL
      for (int i = 0; i < 2; ++i) read_strip(frags[i], stage, 4 * k_block + first_k_step + i);
    } else {
      read_field(frags, stage, k_block, first_k_step / 2);
    }
  }

  template <class Accumulators>
  WF_DEVICE void rescale(Accumulators& acc, const Params& /*p*/, int /*base*/) const {
    const float common = Decoder::gain(range_);
    const float factors[] = {common * global_scales_[0], common * global_scales_[1]};
    WF_UNROLL
    for (int i = 0; i < Accumulators::kCount; ++i)
      isa::multiply_in_place(acc.values[i], factors[i / 2 % 2]);
  }

 private:
  static constexpr PackedCode kCode = Stage.code;
  using Decoder = PackedDecoder<T, PackedDecoding{Stage}, MnMajor>;
  using Pairs = typename Decoder::Pairs;
  using Entry = typename Decoder::Entry;
  static constexpr int kRecordBarriers = 16 * PackedStage::kMaxStages;  // from the "full" ones
  static constexpr int kEntryBytes = sizeof(Entry);
  static constexpr int kFixedGroupShift = kCode == PackedCode::kNvfp4 ? 4 : 5;

  WF_DEVICE static int records_barrier(const Pipeline& pipeline) {
    return pipeline.full() + kRecordBarriers;
  }

  // ---- The producers ----

  struct StageCoords {
    int strip;
    int block;
  };

  WF_DEVICE static StageCoords coords_of(const Params& p, const GemmTile& tile, int k) {
    const unsigned row = MnMajor ? k : tile.row;
    const unsigned column = MnMajor ? tile.row : k;
    return {tile.batch * p.packed.strips + static_cast<int>(row / packed::kStripRows),
            static_cast<int>(column / packed::kBlockK)};
  }

  WF_DEVICE static isa::TmaCoords cells_at(StageCoords at) {
    return {0, at.block * (Stage.strip_bytes() / kBoxRowBytes), at.strip};
  }

  // Of one strip in a stage.
  WF_DEVICE static int records_bytes(const Params& p) {
    return p.packed.format.block_groups() * p.packed.record_bytes;
  }

  WF_DEVICE static isa::TmaCoords records_at(const Params& p, StageCoords at) {
    return {at.block * records_bytes(p) / 2, at.strip};
  }

  // Memory would otherwise be idle while the previous kernel ends and this one starts.
  WF_DEVICE static void prefetch(const Params& p, const GemmTile& tile) {
    isa::prefetch_map(p.record_map);
    if (tile.columns == 0) return;
    isa::tma_prefetch(p.record_map, records_at(p, coords_of(p, tile, tile.k_begin)));
    const int end = min(tile.k_begin + 2 * packed::kBlockK, tile.k_end);
    WF_NO_UNROLL
    for (int k = tile.k_begin; k < end; k += packed::kBlockK)
      isa::tma_prefetch(p.maps.mma_a, cells_at(coords_of(p, tile, k)));
  }

  WF_DEVICE static void copy(const Params& p, const GemmTile& tile, Pipeline& pipeline) {
    const uint64_t policy = isa::cache_policy(p.shape.mma_a.read_once);
    const bool copies = isa::elected();
    WF_NO_UNROLL
    for (int k = tile.k_begin; k < tile.k_end; k += packed::kBlockK, pipeline.advance()) {
      const StageCoords at = coords_of(p, tile, k);
      pipeline.wait_until_empty();
      if (copies) {
        isa::arrive_expecting(records_barrier(pipeline), PackedStage::kStrips * records_bytes(p));
        isa::tma_load(pipeline.stage() + Stage.records(), p.record_map, records_at(p, at),
                      records_barrier(pipeline));
        isa::arrive_expecting(pipeline.full(), Stage.records());
        isa::tma_load(pipeline.stage(), p.maps.mma_a, cells_at(at), pipeline.full(), policy);
      }
      isa::warp_barrier();
    }
  }

  // A lane takes four neighbouring slots of one strip's records. They are two pairs of rows r and
  // r + 8, or else the two pairs of neighbouring rows that a transposed fragment has.
  WF_DEVICE static void write_entries(const Params& p, const GemmTile& tile, Pipeline& pipeline) {
    const PackedFormat& format = p.packed.format;
    const int lane = isa::fresh_lane();
    const float down = Decoder::factor({isa::load<float>(p.packed.largest(tile.batch))});
    WF_NO_UNROLL
    for (int k = tile.k_begin; k < tile.k_end; k += packed::kBlockK, pipeline.advance()) {
      Vector<float, 4> factors = {{down, down, down, down}};
      if constexpr (kCode == PackedCode::kNvfp4 && MnMajor) {
        factors = isa::load<Vector<float, 4>>(
            global_scales_of(p.packed, coords_of(p, tile, k).strip + lane / 4) + lane % 4 * 16);
        WF_UNROLL
        for (float& factor : factors.items) factor *= down;
      }
      isa::wait_for_phase(records_barrier(pipeline), pipeline.parity());
      const int records = pipeline.stage() + Stage.records() + lane / 4 * records_bytes(p);
      const int entries = pipeline.stage() + Stage.entries(format) + lane * 2 * kEntryBytes;
      if constexpr (is_integer(kCode)) {
        WF_NO_UNROLL
        for (int group = 0; group < format.block_groups(); ++group) {
          write_group(format, records + group * p.packed.record_bytes, lane % 4, factors,
                      entries + group * Stage.group_bytes());
        }
      } else {
        constexpr int kGroups = packed::kBlockK >> kFixedGroupShift;
        uint32_t bytes[kGroups];
        WF_UNROLL
        for (int group = 0; group < kGroups; ++group)
          bytes[group] = isa::load_shared<uint32_t>(records + 16 * group + lane % 4 * 4);
        WF_UNROLL
        for (int group = 0; group < kGroups; ++group)
          write_pairs(scales_of(bytes[group]), factors, 0, entries + group * Stage.group_bytes());
      }
      release(pipeline.full());
    }
  }

  WF_DEVICE static Vector<float, 4> scales_of(uint32_t bytes) {
    Vector<float, 4> scales;
    WF_UNROLL
    for (int i = 0; i < 4; ++i)
      scales[i] = Decoder::scale_of(isa::permute_bytes(bytes, 0, 0x4440 + i));
    return scales;
  }

  WF_DEVICE static void write_group(const PackedFormat& format, int record, int quad,
                                    const Vector<float, 4>& factors, int entries) {
    const auto words = isa::load_shared<Words<2>>(record + 8 * quad);
    Words<2> lows = {};
    if (format.scale_type == ScaleType::kFp32)
      lows = isa::load_shared<Words<2>>(record + 2 * packed::kStripRows + 8 * quad);
    uint32_t zeros = Pairs::kDefaultZeros * 0x101U;
    if (format.has_zeros)
      zeros = isa::load_shared<uint32_t>(record + format.zeros_in_record() + 4 * quad);
    const Vector<float, 2> first = scales_in(words[0], lows[0], format.scale_type);
    const Vector<float, 2> second = scales_in(words[1], lows[1], format.scale_type);
    write_pairs({{first[0], first[1], second[0], second[1]}}, factors, zeros, entries);
  }

  WF_DEVICE static void write_pairs(const Vector<float, 4>& scales, const Vector<float, 4>& factors,
                                    uint32_t zeros, int address) {
    Vector<Entry, 2> entries = {};
    WF_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int low = MnMajor ? i : 2 * i;
      const int high = MnMajor ? i + 2 : 2 * i + 1;
      entries[i] = Decoder::entry_of(scales[low] * factors[low], scales[high] * factors[high],
                                     widen_bytes(zeros, low, high));
    }
    isa::store_shared(address, entries);
  }

  // ---- The consumers ----

  // A K block is two fields of four units. The later fields of 4-bit codes wait in registers.
  WF_DEVICE void read_field(Fragment (&frags)[2], int stage, int k_block, int half) {
    const int field = (2 * k_block + half) % Pairs::kFields;
    if (field == 0) {
      const int address = stage + cells_ + k_block * packed::kCellBytes;
      units_[0] = isa::load_matrices(address);
      units_[1] = isa::load_matrices(address ^ swizzled_unit(8, 0));
    }
    const int chunk = 2 * k_block + half;
    const int address =
        stage + entries_ +
        (is_integer(kCode) ? chunk_offsets_[chunk]
                           : (32 * chunk >> kFixedGroupShift) * Stage.group_bytes());
    typename Decoder::Operands own;
    WF_UNROLL
    for (int step = 0; step < 2; ++step) {
      if (step == 0 || kCode == PackedCode::kNvfp4)
        own = Decoder::operands_of(isa::load_shared<Entry>(address + step * Stage.group_bytes()),
                                   field);
      Decoder::decode_step(frags[step], units_, step, field, own);
    }
  }

  WF_DEVICE void read_strip(Fragment& frag, int stage, int strip) const {
    const Words<4> words =
        isa::load_matrices_transposed(stage + cells_ + strip * Stage.strip_bytes());
    const auto entries =
        isa::load_shared<Vector<Entry, 2>>(stage + entries_ + strip * 8 * kEntryBytes);
    WF_UNROLL
    for (int i = 0; i < 4; ++i)
      frag[i] =
          Decoder::decode(words[i] >> field_shift_, 0, Decoder::operands_of(entries[i / 2], 0),
                          [](uint32_t pair) { return pair; });
  }

  int chunk_offsets_[4] = {};  // of each chunk's entries, for integers
  int cells_;
  int entries_;
  unsigned field_shift_ = 0;
  ScaleRange range_ = {};
  Vector<float, 2> global_scales_ = {{1.0F, 1.0F}};
  Words<4> units_[2] = {};  // of rows r and r + 8
};

template <PackedStage Stage>
struct PackedLoader {
  template <class T, bool MnMajor, bool Narrow>
  using A = PackedLoaderA<T, MnMajor, Narrow, Stage>;
};

template <HopperVariant V>
using HopperPacked = HopperKernel<PackedLoader<PackedStage{V.packed}>::template A>::template For<V>;

}  // namespace wavefit
