// Decodes a tile's codes in registers. A decoder's constructor expands the tile's scales to floats.
// Then it has:
//
//   decode(row, block, chunk, emit)  calls emit(offset, even, odd) with each pair of vectors of a
//                                    chunk of 32 columns, of a block of 128
//   prefetch(row, block)             asks for the same place in the next kTileRows rows

HWY_BEFORE_NAMESPACE();
namespace wavefit::cpu::HWY_NAMESPACE {

constexpr int kBlockChunks = packed::kBlockK / kChunkElements;

// Into L2, since a whole row of tiles may pass before it is needed.
HWY_INLINE void prefetch_line(const void* base, int64_t offset) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie past the weight, where no pointer may.
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset), 0,
                     2);
}

// `Shift` is log2 of the columns that a float of scratch.scales covers. If rows start inside a
// chunk, it is 0, and there is a float for each of the weight's own chunks.
template <int Shift>
class BnbDecoder {
 public:
  BnbDecoder(const WeightTile& tile, TileScratch& scratch)
      : book_(codebook(tile.bnb->code)),
        scales_(scratch.scales),
        ahead_(tile.pitch * kTileRows / 2) {
    const Weight4bit weight = *tile.bnb;
    const int bytes = tile.padded_columns() / 2 + (kIsShifted ? 1 : 0);
    for (int row = 0; row < kTileRows; ++row) {
      const int64_t first = tile.first_element(min(row, tile.rows - 1));
      leads_[row] = static_cast<int>(first % kChunkElements);
      codes_[row] = weight.packed + (first >> 1);
      if (const int64_t left = weight.bytes() - (first >> 1); left < bytes) [[unlikely]] {
        std::memset(scratch.last_bytes[row], 0, bytes);
        std::memcpy(scratch.last_bytes[row], codes_[row], left);
        codes_[row] = scratch.last_bytes[row];
      }
      expand_scales(weight, first, min(first + tile.columns, weight.count) - 1,
                    (tile.padded_columns() >> kShift) + (kIsShifted ? 1 : 0),
                    scratch.scales + row * TileScratch::kBnbScalePitch);
    }
  }

  template <class Emit>
  HWY_INLINE void decode(int row, ptrdiff_t block, int chunk, const Emit& emit) const {
    const uint8_t* codes = codes_[row] + (block * kBlockChunks + chunk) * kChunkBytes;
    const float* scale = scales_ + row * TileScratch::kBnbScalePitch +
                         (block << (packed::kBlockShift - kShift)) +
                         (chunk >> (kShift - kChunkShift));
    const Table table = kIsShifted ? Table(book_) : Table(book_).times(broadcast(*scale));
    WF_UNROLL_SIMD
    for (int pair = 0; pair < kChunkBytes; pair += kLanes) {
      if constexpr (kIsShifted) {
        // The columns from 32 - lead on are in the weight's next chunk.
        const int lead = leads_[row];
        const auto values = [&](int parity) HWY_ATTR {
          const int nibble = (lead & 1) + parity;
          const Words bytes = load_words<uint8_t>(codes + pair + (nibble >> 1));
          return hn::Mul(table[hn::ShiftRightSame(bytes, nibble_shift(nibble & 1))],
                         first_lanes(((kChunkElements + 1 - parity - lead) >> 1) - pair,
                                     broadcast(scale[0]), broadcast(scale[1])));
        };
        emit(2 * pair, values(0), values(1));
      } else {
        const Words bytes = load_words<uint8_t>(codes + pair);
        emit(2 * pair, table[hn::ShiftRight<4>(bytes)], table[bytes]);
      }
    }
  }

  HWY_INLINE void prefetch(int row, ptrdiff_t block) const {
    prefetch_line(codes_[row], block * kBlockChunks * kChunkBytes + ahead_);
  }

 private:
  static constexpr bool kIsShifted = Shift == 0;
  static constexpr int kShift = kIsShifted ? kChunkShift : Shift;

  // The scales of kLanes blocks.
  static HWY_INLINE Floats load_scales(const Weight4bit& weight, int64_t block, int64_t ahead) {
    if (block + kLanes > weight.blocks()) [[unlikely]] {
      float scales[kLanes];
      for (int i = 0; i < kLanes; ++i)
        scales[i] = block_scale(weight, min(block + i, weight.blocks() - 1));
      return load(scales);
    }
    prefetch_line(weight.absmax, (block + ahead) * (weight.nested() ? 1 : 4));
    if (!weight.nested()) return load(static_cast<const float*>(weight.absmax) + block);
    const Words indices = load_words<uint8_t>(static_cast<const uint8_t*>(weight.absmax) + block);
    const Floats codes = hn::GatherIndex(kFloats, weight.nested_code, hn::BitCast(kInts, indices));
    const Floats absmax =
        first_lanes(kNestedBlocks - static_cast<int>(block & (kNestedBlocks - 1)),
                    broadcast(weight.nested_absmax[block >> kNestedShift]),
                    broadcast(weight.nested_absmax[(block + kLanes - 1) >> kNestedShift]));
    return hn::Add(hn::Mul(codes, absmax), broadcast(*weight.nested_offset));
  }

  // Fills `count` scales from element `first` on. Those past element `last` are zero, since the
  // next row's may be NaN.
  HWY_INLINE void expand_scales(const Weight4bit& weight, int64_t first, int64_t last, int count,
                                float* out) const {
    const int repeat_shift = weight.block_shift - kShift;
    const auto own = static_cast<int>((last >> kShift) - (first >> kShift)) + 1;
    for (int i = 0; i < count; i += kLanes) {
      const int64_t index = (first >> kShift) + i;
      Floats scales =
          load_scales(weight, index >> repeat_shift, ahead_ >> (weight.block_shift - 1));
      if (repeat_shift > 0) {
        const auto phase = static_cast<uint32_t>(index & ((1 << repeat_shift) - 1));
        const Words lanes = hn::Add(hn::Iota(kWords, 0), hn::Set(kWords, phase));
        scales = hn::TableLookupLanes(
            scales, hn::IndicesFromVec(kFloats, hn::ShiftRightSame(lanes, repeat_shift)));
      }
      store(first_lanes(own - i, scales, hn::Zero(kFloats)), out + i);
    }
  }

  Codebook book_;
  const float* scales_;
  int64_t ahead_;  // in bytes
  const uint8_t* codes_[kTileRows];
  int leads_[kTileRows];  // how far into a chunk each row starts
};

// kLanes scales of a record, from `slot` on, as scale_value gives them.
template <ScaleType Type>
HWY_INLINE Floats record_scales(const uint8_t* record, int slot) {
  const hn::Rebind<hwy::float16_t, FloatTag> halves;
  const uint8_t* first = record + slot * min(size_of(Type), 2);
  if constexpr (Type == ScaleType::kFp16) {
    return hn::PromoteTo(kFloats,
                         hn::LoadU(halves, reinterpret_cast<const hwy::float16_t*>(first)));
  } else if constexpr (Type == ScaleType::kE8m0) {
    // Bit 22 makes 2^-127 of 0, and NaN of 255.
    const Floats power = as_floats(hn::ShiftLeft<23>(load_words<uint8_t>(first)));
    const Floats bit = broadcast(0x1p-127F);
    return hn::IfThenElse(hn::Eq(power, hn::Inf(kFloats)), broadcast(kNan),
                          as_floats(hn::Max(hn::BitCast(kWords, power), hn::BitCast(kWords, bit))));
  } else if constexpr (Type == ScaleType::kE4m3) {
    // As fp16, these bits are the scale over 256, even if it is subnormal.
    const hn::Rebind<uint16_t, FloatTag> shorts;
    const auto bits = hn::PromoteTo(shorts, hn::LoadU(hn::Rebind<uint8_t, FloatTag>(), first));
    const Floats small = hn::PromoteTo(kFloats, hn::BitCast(halves, hn::ShiftLeft<7>(bits)));
    return hn::IfThenElse(hn::Le(small, broadcast(448.0F / 256)), hn::Mul(small, broadcast(256.0F)),
                          broadcast(kNan));
  } else {
    const Words high = hn::ShiftLeft<16>(load_words<uint16_t>(first));
    if constexpr (Type == ScaleType::kBf16) return as_floats(high);
    return as_floats(hn::Or(high, load_words<uint16_t>(first + 2 * kTileRows)));
  }
}

// `Shift` is the format's group_shift.
template <PackedCode Code, int Shift>
class PackedDecoder {
 public:
  // Without `has_global_scales`, the values are yet to be multiplied by them.
  PackedDecoder(const WeightTile& tile, TileScratch& scratch, bool with_global_scales)
      : codes_(tile.packed->strip(tile.origin) + tile.column / packed::kBlockK * kBlockBytes),
        scales_(scratch.scales),
        zeros_(scratch.zeros),
        ahead_(tile.packed->strip_bytes) {
    const auto expand = [&]<ScaleType Type>()
                            HWY_ATTR { expand_records<Type>(tile, scratch, with_global_scales); };
    const ScaleType type = tile.packed->format.scale_type;
    if constexpr (!is_integer(Code)) {
      expand
          .template operator()<Code == PackedCode::kMxfp4 ? ScaleType::kE8m0 : ScaleType::kE4m3>();
    } else if (type == ScaleType::kBf16) {
      expand.template operator()<ScaleType::kBf16>();
    } else if (type == ScaleType::kFp16) {
      expand.template operator()<ScaleType::kFp16>();
    } else {
      expand.template operator()<ScaleType::kFp32>();
    }
  }

  // Word i of a cell's row holds columns 2 i and 2 i + 1 of each of its chunks.
  template <class Emit>
  HWY_INLINE void decode(int row, ptrdiff_t block, int chunk, const Emit& emit) const {
    const packed::Place place = packed::place_of(chunk * kChunkElements, kBits);
    const uint8_t* words = row_of(row, block) + place.cell * packed::kCellBytes;
    const ptrdiff_t slot =
        ((block << (packed::kBlockShift - Shift)) + (chunk * kChunkElements >> Shift)) * kTileRows +
        row % 8 * 2 + row / 8;
    const Floats scale = broadcast(scales_[slot]);
    WF_UNROLL_SIMD
    for (int pair = 0; pair < kChunkElements / 2; pair += kLanes) {
      const Words both = load_words<uint32_t>(words + 4 * pair);
      const auto values = [&](int shift) HWY_ATTR {
        const Words codes = hn::ShiftRightSame(both, shift);
        if constexpr (Code == PackedCode::kNvfp4) {
          return hn::Mul(Table(kE2m1)[codes],
                         first_lanes(8 - pair, scale, broadcast(scales_[slot + kTileRows])));
        } else if constexpr (Code == PackedCode::kMxfp4) {
          return Table(kE2m1).times(scale)[codes];
        } else if constexpr (kBits == 4 && kLanes == 16) {
          const Floats table =
              hn::Mul(hn::Sub(load(kCounting.values), broadcast(zeros_[slot])), scale);
          return hn::TableLookupLanes(table, hn::IndicesFromVec(kFloats, codes));
        } else {
          const Floats code = to_floats(hn::And(codes, hn::Set(kWords, (1U << kBits) - 1)));
          return hn::Mul(hn::Sub(code, broadcast(zeros_[slot])), scale);
        }
      };
      emit(2 * pair, values(place.shift), values(place.shift + 16));
    }
  }

  HWY_INLINE void prefetch(int row, ptrdiff_t block) const {
    for (int cell = 0; cell < kBlockBytes; cell += packed::kCellBytes)
      prefetch_line(row_of(row, block), cell + ahead_);
  }

 private:
  static constexpr int kBits = bits_of(Code);
  static constexpr ptrdiff_t kBlockBytes = kBits / 4 * packed::kCellBytes;
  static constexpr Codebook kCounting = {{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}};
  static constexpr Codebook kE2m1 = {
      {0, 0.5F, 1, 1.5F, 2, 3, 4, 6, -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6}};

  [[nodiscard]] HWY_INLINE const uint8_t* row_of(int row, ptrdiff_t block) const {
    return codes_ + block * kBlockBytes + row * packed::kCellRowBytes;
  }

  template <ScaleType Type>
  void expand_records(const WeightTile& tile, TileScratch& scratch, bool with_global_scales) const {
    const PackedWeight weight = *tile.packed;
    const uint8_t* strip = weight.strip(tile.origin);
    const uint8_t* records = strip + weight.records + (tile.column >> Shift) * weight.record_bytes;
    const int count = tile.padded_columns() >> Shift;
    for (int byte = 0; byte < count * weight.record_bytes; byte += 64)
      prefetch_line(records, byte + ahead_);
    for (int slot = 0; slot < kTileRows; slot += kLanes) {
      const Floats global =
          Code == PackedCode::kNvfp4 && with_global_scales
              ? load(reinterpret_cast<const float*>(strip + weight.global_scales) + slot)
              : broadcast(1.0F);
      for (ptrdiff_t group = 0; group < count; ++group) {
        const uint8_t* record = records + group * weight.record_bytes;
        const Floats scales = record_scales<Type>(record, slot);
        store(Code == PackedCode::kNvfp4 ? hn::Mul(scales, global) : scales,
              scratch.scales + group * kTileRows + slot);
        if constexpr (is_integer(Code)) {
          store(weight.format.has_zeros
                    ? to_floats(load_words<uint8_t>(record + kTileRows * size_of(Type) + slot))
                    : broadcast(1 << (kBits - 1)),
                scratch.zeros + group * kTileRows + slot);
        }
      }
    }
  }

  const uint8_t* codes_;
  const float* scales_;
  const float* zeros_;
  int64_t ahead_;  // in bytes
};

template <PackedCode Code, class Function>
HWY_INLINE void with_integer_decoder(const WeightTile& tile, TileScratch& scratch,
                                     const Function& function) {
  const int shift = tile.packed->format.group_shift;
  if (shift == 5) return function(PackedDecoder<Code, 5>(tile, scratch, false));
  if (shift == 6) return function(PackedDecoder<Code, 6>(tile, scratch, false));
  return function(PackedDecoder<Code, 7>(tile, scratch, false));
}

// Calls `function` with the tile's decoder.
template <class Function>
HWY_INLINE void with_decoder(const WeightTile& tile, TileScratch& scratch, bool with_global_scales,
                             const Function& function) {
  if (tile.packed == nullptr) {
    // The origin is a multiple of the pitch.
    if (tile.pitch % 32 != 0) return function(BnbDecoder<0>(tile, scratch));
    if (tile.pitch % 64 != 0 || tile.bnb->block_shift == 5)
      return function(BnbDecoder<5>(tile, scratch));
    return function(BnbDecoder<6>(tile, scratch));
  }
  switch (tile.packed->format.code) {
    case PackedCode::kInt4: return with_integer_decoder<PackedCode::kInt4>(tile, scratch, function);
    case PackedCode::kInt8: return with_integer_decoder<PackedCode::kInt8>(tile, scratch, function);
    case PackedCode::kMxfp4:
      return function(PackedDecoder<PackedCode::kMxfp4, 5>(tile, scratch, false));
    case PackedCode::kNvfp4:
      return function(PackedDecoder<PackedCode::kNvfp4, 4>(tile, scratch, with_global_scales));
  }
}

}  // namespace wavefit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
