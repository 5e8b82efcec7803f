// Decodes a tile's codes in registers. A decoder's constructor prepares the tile's scales. Then it
// has:
//
//   from(first)                      a decoder whose row 0 is `first`. Only the rows before the
//   next
//                                    multiple of 8 may be decoded, so their offsets are constants
//   decode(row, block, chunk, emit)  calls emit(offset, even, odd) with each pair of vectors of a
//                                    chunk of 32 columns, of a block of 128
//   prefetch(row, block)             asks for the same place in the next kTileRows rows
//   prefetch_in_order(step)          asks for those rows in the order of their memory, which is
//                                    faster, if tiles cover each row in turn. A tile has a step for
//                                    each block of each row

HWY_BEFORE_NAMESPACE();
namespace wavefit::cpu::HWY_NAMESPACE {

constexpr int kBlockChunks = packed::kBlockK / kChunkElements;

HWY_INLINE void prefetch_line(const void* base, int64_t offset) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie past the weight, where no pointer may.
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset));
}

// The scales of kLanes blocks, all of which exist.
HWY_INLINE Floats block_scales(const Weight4bit& weight, int64_t block, int64_t ahead) {
  if (!weight.nested()) {
    prefetch_line(weight.absmax, 4 * (block + ahead));
    return load(static_cast<const float*>(weight.absmax) + block);
  }
  prefetch_line(weight.absmax, block + ahead);
  const Words indices = load_words<uint8_t>(static_cast<const uint8_t*>(weight.absmax) + block);
  const Floats codes = look_up<kNestedCodeSize>(weight.nested_code, indices);
  const float* nested = weight.nested_absmax + (block >> kNestedShift);
  const int left = kNestedBlocks - static_cast<int>(block & (kNestedBlocks - 1));
  const Floats absmax = left >= kLanes
                            ? broadcast(nested[0])
                            : first_lanes(left, broadcast(nested[0]), broadcast(nested[1]));
  return hn::Add(hn::Mul(codes, absmax), broadcast(*weight.nested_offset));
}

// The same at the weight's end, whose last scale is repeated.
HWY_NOINLINE inline void last_block_scales(const Weight4bit& weight, int64_t block, float* out) {
  for (int i = 0; i < kLanes; ++i)
    out[i] = block_scale(weight, min(block + i, weight.blocks() - 1));
}

// `Shift` is log2 of the columns that a float of scratch.scales covers. If rows start inside a
// chunk, it is 0, and there is a float for each of the weight's own chunks.
template <int Shift>
class BnbDecoder {
 public:
  HWY_NOINLINE BnbDecoder(const WeightTile& tile, TileScratch& scratch)
      : book_(&codebook(tile.bnb->code)),
        codes_(scratch.codes),
        leads_(scratch.leads),
        scales_(scratch.scales),
        ahead_(tile.pitch * kTileRows / 2),
        in_order_(tile.bnb->packed + (tile.origin + int64_t{tile.column} * tile.rows) / 2) {
    // Most tiles have one scale for each block, no padding, and nothing to read past the end.
    const Weight4bit weight = *tile.bnb;
    const int count = tile.columns >> kShift;
    if (kIsShifted || weight.block_shift != Shift || tile.columns != tile.padded_columns() ||
        tile.first_element(kTileRows) + (kLanes << kShift) > weight.count) {
      prepare_any(tile, scratch);
      return;
    }
    const int64_t pitch = tile.pitch >> kShift;
    int64_t block = tile.first_element(0) >> kShift;
    for (int row = 0; row < kTileRows; ++row, block += pitch) {
      scratch.codes[row] = weight.packed + (block << (kShift - 1));
      for (int i = 0; i < count; i += kLanes) {
        store(block_scales(weight, block + i, pitch * kTileRows),
              scratch.scales + row * TileScratch::kBnbScalePitch + i);
      }
    }
  }

  [[nodiscard]] HWY_INLINE BnbDecoder from(ptrdiff_t first) const {
    BnbDecoder rest = *this;
    rest.codes_ += first;
    rest.leads_ += first;
    rest.scales_ += first * TileScratch::kBnbScalePitch;
    return rest;
  }

  template <class Emit>
  HWY_INLINE void decode(int row, ptrdiff_t block, int chunk, const Emit& emit) const {
    const uint8_t* codes = codes_[row] + (block * kBlockChunks + chunk) * kChunkBytes;
    const float* scale = scales_ + row * TileScratch::kBnbScalePitch +
                         (block << (packed::kBlockShift - kShift)) +
                         (chunk >> (kShift - kChunkShift));
    const Table table = kIsShifted ? Table(*book_) : Table(*book_).times(broadcast(*scale));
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

  HWY_INLINE void prefetch_in_order(ptrdiff_t step) const {
    prefetch_line(in_order_, step * kBlockChunks * kChunkBytes + ahead_);
  }

 private:
  static constexpr bool kIsShifted = Shift == 0;
  static constexpr int kShift = kIsShifted ? kChunkShift : Shift;

  static void prepare_any(const WeightTile& tile, TileScratch& scratch) {
    const Weight4bit weight = *tile.bnb;
    const int bytes = tile.padded_columns() / 2 + (kIsShifted ? 1 : 0);
    for (int row = 0; row < kTileRows; ++row) {
      const int64_t first = tile.first_element(min(row, tile.rows - 1));
      scratch.leads[row] = static_cast<int>(first & (kChunkElements - 1));
      scratch.codes[row] = weight.packed + (first >> 1);
      if (const int64_t left = weight.bytes() - (first >> 1); left < bytes) [[unlikely]] {
        std::memset(scratch.last_bytes[row], 0, bytes);
        std::memcpy(scratch.last_bytes[row], scratch.codes[row], left);
        scratch.codes[row] = scratch.last_bytes[row];
      }
      expand_scales(weight, tile, first, scratch.scales + row * TileScratch::kBnbScalePitch);
    }
  }

  // Of the row that starts at element `first`. Those of its padding are zero, since the next row's
  // may be NaN.
  static HWY_INLINE void expand_scales(const Weight4bit& weight, const WeightTile& tile,
                                       int64_t first, float* out) {
    const int repeat_shift = weight.block_shift - kShift;
    const int64_t last = min(first + tile.columns, weight.count) - 1;
    const auto own = static_cast<int>((last >> kShift) - (first >> kShift)) + 1;
    for (int i = 0; i < own; i += kLanes) {
      const int64_t index = (first >> kShift) + i;
      const int64_t block = index >> repeat_shift;
      const bool is_near_end = block + kLanes > weight.blocks();
      if (is_near_end) last_block_scales(*tile.bnb, block, out + i);
      const Floats scales =
          is_near_end ? load(out + i)
                      : block_scales(weight, block, tile.pitch * kTileRows >> weight.block_shift);
      const auto phase = static_cast<uint32_t>(index & ((1 << repeat_shift) - 1));
      const Words lanes =
          hn::ShiftRightSame(hn::Add(hn::Iota(kWords, 0), hn::Set(kWords, phase)), repeat_shift);
      store(hn::TableLookupLanes(scales, hn::IndicesFromVec(kFloats, lanes)), out + i);
    }
    store(hn::Zero(kFloats), out + own);  // the padding is at most kBlockChunks scales
  }

  const Codebook* book_;
  const uint8_t* const* codes_;
  const int* leads_;
  const float* scales_;
  int64_t ahead_;  // in bytes
  const uint8_t* in_order_;
};

// NVFP4's scales are decoded to this much less, and its codes to this much more.
constexpr float kE4m3Gain = 256.0F;

// kLanes scales of a record, from `slot` on.
HWY_INLINE Floats record_scales(const uint8_t* record, int slot, ScaleType type) {
  const hn::Rebind<hwy::float16_t, FloatTag> halves;
  const uint8_t* first = record + slot * min(size_of(type), 2);
  if (type == ScaleType::kE8m0) {
    const Words bits = hn::ShiftLeft<23>(load_words<uint8_t>(first));
    const Floats power = as_floats(hn::Max(bits, hn::Set(kWords, bit_cast<uint32_t>(0x1p-127F))));
    return hn::IfThenElse(hn::Eq(power, hn::Inf(kFloats)), broadcast(kNan), power);
  }
  if (type == ScaleType::kE4m3) {
    // As fp16, these bits are the scale over kE4m3Gain, even if it is subnormal.
    const auto bits = hn::PromoteTo(hn::Rebind<uint16_t, FloatTag>(),
                                    hn::LoadU(hn::Rebind<uint8_t, FloatTag>(), first));
    const Floats scales = hn::PromoteTo(kFloats, hn::BitCast(halves, hn::ShiftLeft<7>(bits)));
    return hn::IfThenElse(hn::Le(scales, broadcast(448.0F / kE4m3Gain)), scales, broadcast(kNan));
  }
  if (type == ScaleType::kFp16)
    return hn::PromoteTo(kFloats,
                         hn::LoadU(halves, reinterpret_cast<const hwy::float16_t*>(first)));
  const Words high = hn::ShiftLeft<16>(load_words<uint16_t>(first));
  if (type == ScaleType::kBf16) return as_floats(high);
  return as_floats(hn::Or(high, load_words<uint16_t>(first + 2 * kTileRows)));
}

// `Shift` is the format's group_shift.
template <PackedCode Code, int Shift>
class PackedDecoder {
 public:
  HWY_NOINLINE PackedDecoder(const WeightTile& tile, TileScratch& scratch)
      : codes_(tile.packed->strip(tile.origin) + tile.column / packed::kBlockK * kBlockBytes),
        scales_(scratch.scales),
        zeros_(scratch.zeros),
        ahead_(tile.packed->strip_bytes) {
    PackedFormat format = tile.packed->format;
    if constexpr (!is_integer(Code)) {  // as constants
      format.scale_type = Code == PackedCode::kMxfp4 ? ScaleType::kE8m0 : ScaleType::kE4m3;
      format.has_zeros = false;
    }
    const uint8_t* record = tile.packed->strip(tile.origin) + tile.packed->records +
                            (tile.column >> Shift) * format.record_bytes();
    const int count = (tile.padded_columns() >> Shift) * kTileRows;
    for (int first = 0; first < count; first += kTileRows, record += format.record_bytes()) {
      prefetch_line(record, ahead_);
      for (int slot = 0; slot < kTileRows; slot += kLanes) {
        store(record_scales(record, slot, format.scale_type), scratch.scales + first + slot);
        if constexpr (is_integer(Code)) {
          store(format.has_zeros
                    ? to_floats(load_words<uint8_t>(record + format.zeros_in_record() + slot))
                    : broadcast(1 << (kBits - 1)),
                scratch.zeros + first + slot);
        }
      }
    }
  }

  [[nodiscard]] HWY_INLINE PackedDecoder from(ptrdiff_t first) const {
    PackedDecoder rest = *this;
    rest.codes_ += first * packed::kCellRowBytes;
    rest.scales_ += packed::slot_of(first);
    rest.zeros_ += packed::slot_of(first);
    return rest;
  }

  // Word i of a cell's row holds columns 2 i and 2 i + 1 of each of its chunks.
  template <class Emit>
  HWY_INLINE void decode(int row, ptrdiff_t block, int chunk, const Emit& emit) const {
    const packed::Place place = packed::place_of(chunk * kChunkElements, kBits);
    const auto shift = static_cast<int>(place.shift);
    WF_UNROLL_SIMD
    for (int offset = 0; offset < kChunkElements; offset += 2 * kLanes) {
      const Words words =
          load_words<uint32_t>(row_of(row, block) + place.cell * packed::kCellBytes + 2 * offset);
      const ptrdiff_t group =
          (block << (packed::kBlockShift - Shift)) + ((chunk * kChunkElements + offset) >> Shift);
      const ptrdiff_t slot = group * kTileRows + packed::slot_of(row);
      emit(offset, values(words, shift, slot), values(words, shift + 16, slot));
    }
  }

  HWY_INLINE void prefetch(int row, ptrdiff_t block) const {
    for (int cell = 0; cell < kBlockBytes; cell += packed::kCellBytes)
      prefetch_line(row_of(row, block), cell + ahead_);
  }

  HWY_INLINE void prefetch_in_order(ptrdiff_t step) const {
    for (int line = 0; line < kBlockBytes / kTileRows; line += packed::kCellRowBytes)
      prefetch_line(codes_, step * (kBlockBytes / kTileRows) + line + ahead_);
  }

 private:
  static constexpr int kBits = bits_of(Code);
  static constexpr ptrdiff_t kBlockBytes = kBits / 4 * packed::kCellBytes;
  static constexpr Codebook kE2m1 = [] {
    Codebook book = {{0, 0.5F, 1, 1.5F, 2, 3, 4, 6, -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6}};
    for (float& value : book.values) value *= Code == PackedCode::kNvfp4 ? kE4m3Gain : 1.0F;
    return book;
  }();

  [[nodiscard]] HWY_INLINE const uint8_t* row_of(int row, ptrdiff_t block) const {
    return codes_ + block * kBlockBytes + row * packed::kCellRowBytes;
  }

  // Of the codes at bit `shift`. Scaling a table serves all the vectors of its group.
  [[nodiscard]] HWY_INLINE Floats values(Words words, int shift, ptrdiff_t slot) const {
    const Floats scale = broadcast(scales_[slot]);
    const Words codes = hn::ShiftRightSame(words, shift);
#if HWY_TARGET == HWY_AVX3
    if constexpr (Code == PackedCode::kInt4) {
      const Floats table = hn::Mul(hn::Sub(hn::Iota(kFloats, 0), broadcast(zeros_[slot])), scale);
      return hn::TableLookupLanes(table, hn::IndicesFromVec(kFloats, codes));
    }
    if constexpr (Code == PackedCode::kNvfp4) {
      // A vector spans two groups, so a fifth bit picks the table. Four shifts share the masking.
      const Words group =
          hn::IfThenZeroElse(hn::FirstN(kWords, kLanes / 2), hn::Set(kWords, 0x10101010));
      const Words bytes =
          hn::OrAnd(group, hn::ShiftRightSame(words, shift % 8), hn::Set(kWords, 0x0F0F0F0F));
      const Floats table = load(kE2m1.values);
      return look_up_in_two(hn::Mul(table, scale),
                            hn::Mul(table, broadcast(scales_[slot + kTileRows])),
                            hn::ShiftRightSame(bytes, shift / 8 * 8));
    }
#endif
    if constexpr (!is_integer(Code)) return Table(kE2m1).times(scale)[codes];
    const Floats code = to_floats(hn::And(codes, hn::Set(kWords, (1U << kBits) - 1)));
    return hn::Mul(hn::Sub(code, broadcast(zeros_[slot])), scale);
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
  if (shift == 5) return function(PackedDecoder<Code, 5>(tile, scratch));
  if (shift == 6) return function(PackedDecoder<Code, 6>(tile, scratch));
  return function(PackedDecoder<Code, 7>(tile, scratch));
}

// Calls `function` with the tile's decoder.
template <class Function>
HWY_INLINE void with_decoder(const WeightTile& tile, TileScratch& scratch,
                             const Function& function) {
  if (tile.packed == nullptr) {
    // The origin is a multiple of the pitch.
    if (tile.pitch % 32 != 0) return function(BnbDecoder<0>(tile, scratch));
    if (tile.pitch % 64 != 0 || tile.bnb->block_shift == 5)
      return function(BnbDecoder<5>(tile, scratch));
    if (tile.pitch % 128 != 0 || tile.bnb->block_shift == 6)
      return function(BnbDecoder<6>(tile, scratch));
    return function(BnbDecoder<7>(tile, scratch));
  }
  switch (tile.packed->format.code) {
    case PackedCode::kInt4: return with_integer_decoder<PackedCode::kInt4>(tile, scratch, function);
    case PackedCode::kInt8: return with_integer_decoder<PackedCode::kInt8>(tile, scratch, function);
    case PackedCode::kMxfp4: return function(PackedDecoder<PackedCode::kMxfp4, 5>(tile, scratch));
    case PackedCode::kNvfp4: return function(PackedDecoder<PackedCode::kNvfp4, 4>(tile, scratch));
  }
}

}  // namespace wavefit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
