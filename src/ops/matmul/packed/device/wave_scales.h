// The scales of a wave's K block. A row's lanes each load and decode some, and then exchange them.
#pragma once

#include <utility>

#include "formats/packed_reader.h"
#include "ops/common/device/access.h"
#include "ops/common/device/dequant.h"
#include "ops/matmul/packed/device/wave_loaders.h"

namespace wavefit::streamed {

struct Scale {
  float factor;
  float offset;  // what an integer code's zero point is decoded to
};

// A row's scale for one group of each K block of a packed weight.
template <PackedCode Code>
class RecordScale {
 public:
  struct Stored {
    uint32_t first;
    uint32_t low;
    uint32_t zero;
  };

  // `k` is where the group starts in K block `block`.
  WF_DEVICE RecordScale(const PackedParams& p, const PackedWork& work, int s, unsigned row,
                        int block, int k)
      : format_(p.parts[0].weight.format), block_bytes_(p.stage.record_bytes) {
    const PackedWeight& weight = p.parts[0].weight;
    const int slot = static_cast<int>(packed::slot_of(row));
    const int own = is_integer(Code) ? 2 * slot : slot;
    next_ = (s == 0 ? work.strip(0) : work.strip(1)) +
            (weight.records + block * block_bytes_ +
             (k >> format_.group_shift) * weight.record_bytes + own);
    to_zero_ = format_.has_zeros ? format_.zeros_in_record() + slot - own : 0;
  }

  WF_DEVICE static void fill_tables(const PackedWork& /*work*/) {}

  // What the format lacks is loaded from the scale's own place, which spares a branch.
  [[nodiscard]] WF_DEVICE Stored load(int /*k_left*/) const {
    if constexpr (!is_integer(Code)) return {isa::load<uint8_t>(next_), 0, 0};
    return {isa::load<uint16_t>(next_),
            isa::load<uint16_t>(next_ + (is_fp32() ? 2 * packed::kStripRows : 0)),
            isa::load<uint8_t>(next_ + to_zero_)};
  }

  WF_DEVICE void move_back(int blocks) { next_ -= blocks * block_bytes_; }

  [[nodiscard]] WF_DEVICE Scale decode(const Stored& stored) const {
    if constexpr (Code == PackedCode::kMxfp4)
      return {scale_value<DeviceAccess>(stored.first, ScaleType::kE8m0), 0.0F};
    const float fp16 = scale_value<DeviceAccess>(stored.first, ScaleType::kFp16);
    const auto other =
        bit_cast<float>(isa::permute_bytes(stored.low, stored.first, is_fp32() ? 0x5410 : 0x5432));
    // IntegerDecoder makes kBase + q / 2^bits of a code q.
    constexpr float kBase = bits_of(Code) == 4 ? 1.0F : 17.0F / 16;
    const float step = format_.has_zeros ? 1.0F / (1 << bits_of(Code)) : 0.0F;
    return {
        format_.scale_type == ScaleType::kFp16 ? fp16 : other,
        isa::fma(static_cast<float>(stored.zero), step, format_.has_zeros ? kBase : kBase + 0.5F)};
  }

 private:
  [[nodiscard]] WF_DEVICE bool is_fp32() const { return format_.scale_type == ScaleType::kFp32; }

  PackedFormat format_;
  int block_bytes_;
  const uint8_t* next_;
  int to_zero_;
};

// NVFP4's go by way of fp16, which takes no branch. Unless `AsFloat`, `factor` is a pair of fp16.
template <bool AsFloat>
class E4m3Scale : public RecordScale<PackedCode::kNvfp4> {
 public:
  static constexpr float kDivisor = AsFloat ? 0x1p8F : 1.0F;

  using RecordScale::RecordScale;

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): callers are templates
  [[nodiscard]] WF_DEVICE Scale decode(const Stored& stored) const {
    const uint32_t bits = stored.first < 0x7F ? stored.first << 7 : 0x7FFFU;
    if constexpr (AsFloat) return {scale_value<DeviceAccess>(bits, ScaleType::kFp16), 0.0F};
    constexpr uint32_t kTwice256 = 0x5C005C00;
    return {bit_cast<float>(isa::multiply_pairs<Fp16>(bits * 0x10001U, kTwice256)), 0.0F};
  }
};

// The same for a weight in bitsandbytes' layout.
template <Target F, bool Nested>
class BlockScale {
 public:
  using Stored = GroupScales::Stored;

  WF_DEVICE BlockScale(const PackedParams& p, const PackedWork& work, int s, unsigned row,
                       int block, int k)
      : weight_(weight_of(work, s)),
        decoder_(known(weight_), table_of(s), kWarpSize),  // a thread that copies nothing
        chunk_(first_chunk(p, work, s, row) + block * kChunks + (k >> kChunkShift)),
        k_(k) {}

  // The whole workgroup calls this, and passes a barrier before it decodes.
  WF_DEVICE static void fill_tables(const PackedWork& work) {
    WF_UNROLL
    for (int s = 0; s < kStrips; ++s) [[maybe_unused]]
      const GroupScales copy(known(*work.coded[s]), table_of(s), isa::thread_index());
  }

  // A group past the row's end takes the scale before it.
  [[nodiscard]] WF_DEVICE Stored load(int k_left) const {
    const bool exists = k_left >= packed::kBlockK || k_ < k_left;
    Stored stored[1];
    GroupScales::load(stored, known(weight_), [&](int) { return chunk_ - (exists ? 0 : 1); });
    return stored[0];
  }

  WF_DEVICE void move_back(int blocks) { chunk_ -= blocks * kChunks; }

  [[nodiscard]] WF_DEVICE Scale decode(const Stored& stored) const {
    const Stored one[1] = {stored};
    float scale[1];
    decoder_(scale, one);
    return {scale[0], 0.0F};
  }

 private:
  WF_DEVICE static int table_of(int s) {
    constexpr int kFirst = WaveTile::pair_table_bytes(F);
    return isa::shared_base() + kFirst + s * 4 * kNestedCodeSize;
  }

  // The strip may differ among lanes, but the format does not.
  WF_DEVICE static Weight4bit weight_of(const PackedWork& work, int s) {
    Weight4bit weight = *work.coded[0];
    const Weight4bit other = *work.coded[1];
    weight.absmax = s == 0 ? +weight.absmax : +other.absmax;
    weight.nested_absmax = s == 0 ? +weight.nested_absmax : +other.nested_absmax;
    weight.nested_offset = s == 0 ? +weight.nested_offset : +other.nested_offset;
    return weight;
  }

  // Lets the compiler drop every branch on the format.
  WF_DEVICE static const Weight4bit& known(const Weight4bit& weight) {
    if (weight.nested() != Nested) __builtin_unreachable();
    return weight;  // NOLINT(bugprone-return-const-ref-from-parameter): callers hold it
  }

  Weight4bit weight_;
  GroupScales decoder_;
  uint32_t chunk_;
  int k_;
};

// A K block has `Groups` scales in each row. Each 16 lanes take those of both strips in turn.
template <Target F, class Source, int Groups>
class WaveScales {
 public:
  static constexpr int kSixteens = Lane<F>::kSixteens;
  static constexpr int kOwn = ceil_div(kStrips * Groups, kSixteens);

  struct Stored {
    Source::Stored own[kOwn];
  };

  struct Decoded {
    Scale own[kOwn];
    unsigned row;

    // Of `group`, or of the group after that even one if the lane's `odd` is 1.
    [[nodiscard]] WF_DEVICE float factor(int s, int group, unsigned odd = 0) const {
      return fetch(own[(s * Groups + group) / kSixteens].factor, s, group + odd);
    }
    [[nodiscard]] WF_DEVICE float offset(int s, int group) const {
      return fetch(own[(s * Groups + group) / kSixteens].offset, s, group);
    }

    [[nodiscard]] WF_DEVICE float fetch(float value, int s, unsigned group) const {
      return isa::wave_shuffle(value, (s * Groups + group) % kSixteens * 16 + row);
    }
  };

  WF_DEVICE WaveScales(const PackedParams& p, const PackedWork& work, Lane<F> lane, int block)
      : WaveScales(p, work, lane, block, std::make_integer_sequence<int, kOwn>()) {}

  WF_DEVICE static void fill_tables(const PackedWork& work) { Source::fill_tables(work); }

  WF_DEVICE void load(Stored& to, int k_left) const {
    WF_UNROLL
    for (int i = 0; i < kOwn; ++i) to.own[i] = sources_[i].load(k_left);
  }

  WF_DEVICE void move_back(int blocks) {
    WF_UNROLL
    for (Source& source : sources_) source.move_back(blocks);
  }

  [[nodiscard]] WF_DEVICE Decoded decode(const Stored& stored) const {
    Decoded decoded = {{}, row_};
    WF_UNROLL
    for (int i = 0; i < kOwn; ++i) decoded.own[i] = sources_[i].decode(stored.own[i]);
    return decoded;
  }

 private:
  template <int... I>
  WF_DEVICE WaveScales(const PackedParams& p, const PackedWork& work, Lane<F> lane, int block,
                       std::integer_sequence<int, I...> /*own*/)
      : sources_{source(p, work, lane, block, I)...}, row_(lane.row()) {}

  WF_DEVICE static Source source(const PackedParams& p, const PackedWork& work, Lane<F> lane,
                                 int block, int i) {
    const unsigned which = (i * kSixteens + lane.index / 16) % (kStrips * Groups);
    const int s = Groups >= kSixteens ? i * kSixteens / Groups : which / Groups;
    return Source(p, work, s, lane.row(), block, which % Groups * (packed::kBlockK / Groups));
  }

  Source sources_[kOwn];
  unsigned row_;
};

}  // namespace wavefit::streamed
