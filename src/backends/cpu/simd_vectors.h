// The vectors of one instruction set, and the few operations on them that Highway lacks.

HWY_BEFORE_NAMESPACE();
namespace wavefit::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Arrays of vectors stay in registers only if the loops over them are unrolled.
#define WF_UNROLL_SIMD _Pragma("GCC unroll 16")

using FloatTag = hn::CappedTag<float, kDotMultiple>;
constexpr FloatTag kFloats;
constexpr hn::RebindToUnsigned<FloatTag> kWords;
constexpr hn::RebindToSigned<FloatTag> kInts;
using Floats = hn::Vec<FloatTag>;
using Words = hn::Vec<hn::RebindToUnsigned<FloatTag>>;

constexpr int kLanes = hn::MaxLanes(kFloats);

// Vectors of sums that leave enough registers for their operands.
constexpr int kAccumulators = HWY_TARGET == HWY_AVX2 ? 12 : 24;

HWY_INLINE Floats load(const float* values) { return hn::LoadU(kFloats, values); }
HWY_INLINE void store(Floats vector, float* values) { hn::StoreU(vector, kFloats, values); }
HWY_INLINE Floats broadcast(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Floats as_floats(Words bits) { return hn::BitCast(kFloats, bits); }
HWY_INLINE Floats to_floats(Words small) {
  return hn::ConvertTo(kFloats, hn::BitCast(kInts, small));
}

// For a vector with several uses. GCC would load it again for each, and run out of load ports.
HWY_INLINE Floats load_once(const float* values) {
  Floats vector = load(values);
#if HWY_ARCH_X86 && HWY_COMPILER_GCC_ACTUAL
  asm("" : "+v"(vector.raw));
#endif
  return vector;
}

// Loads a T for each lane.
template <class T>
HWY_INLINE Words load_words(const uint8_t* bytes) {
  const auto loaded = hn::LoadU(hn::Rebind<T, FloatTag>(), reinterpret_cast<const T*>(bytes));
  if constexpr (sizeof(T) == 4) {
    return loaded;
  } else {
    return hn::PromoteTo(kWords, loaded);
  }
}

// The first `count` lanes of `first`, and the others of `rest`. `count` may be out of range.
HWY_INLINE Floats first_lanes(int count, Floats first, Floats rest) {
  return hn::IfThenElse(hn::FirstN(kFloats, clamp(count, 0, kLanes)), first, rest);
}

// Sixteen floats in registers.
class Table {
 public:
  HWY_INLINE explicit Table(const Codebook& book) {
    WF_UNROLL_SIMD
    for (int i = 0; i < kParts; ++i) parts_[i] = load(book.values + i * kLanes);
  }

  [[nodiscard]] HWY_INLINE Table times(Floats factor) const {
    Table scaled = *this;
    WF_UNROLL_SIMD
    for (Floats& part : scaled.parts_) part = hn::Mul(part, factor);
    return scaled;
  }

  // Only the low four bits of each lane count.
  [[nodiscard]] HWY_INLINE Floats operator[](Words codes) const {
#if HWY_ARCH_ARM_A64
    // Highway's byte lookup spans one register, and NEON's spans four.
    const auto bytes = [&](int i) HWY_ATTR { return vreinterpretq_u8_f32(parts_[i].raw); };
    const Words places =
        hn::Add(hn::Mul(hn::And(codes, hn::Set(kWords, 15)), hn::Set(kWords, 0x04040404)),
                hn::Set(kWords, 0x03020100));
    const uint8x16x4_t table = {{bytes(0), bytes(1), bytes(2), bytes(3)}};
    return Floats(vreinterpretq_f32_u8(vqtbl4q_u8(table, vreinterpretq_u8_u32(places.raw))));
#else
    // x86's permutes ignore an index's high bits.
    const auto indices = hn::IndicesFromVec(kFloats, codes);
    const Floats low = hn::TableLookupLanes(parts_[0], indices);
    if constexpr (kParts == 1) return low;
    return hn::IfNegativeThenElse(as_floats(hn::ShiftLeft<28>(codes)),
                                  hn::TableLookupLanes(parts_[kParts - 1], indices), low);
#endif
  }

 private:
  static constexpr int kParts = 16 / kLanes;

  Floats parts_[kParts];
};

#if HWY_TARGET == HWY_AVX3
// Looks up in 32 floats by the low five bits of each lane.
HWY_INLINE Floats look_up_in_two(Floats low, Floats high, Words indices) {
  return Floats{_mm512_permutex2var_ps(low.raw, indices.raw, high.raw)};
}
#endif

// Looks up in `Size` floats. With AVX-512, permutes are faster than a gather.
template <int Size>
HWY_INLINE Floats look_up(const float* table, Words indices) {
#if HWY_TARGET == HWY_AVX3
  if constexpr (Size == 2 * kLanes) {
    return look_up_in_two(load(table), load(table + kLanes), indices);
  } else {
    return hn::IfThenElse(hn::RebindMask(kFloats, hn::TestBit(indices, hn::Set(kWords, Size / 2))),
                          look_up<Size / 2>(table + Size / 2, indices),
                          look_up<Size / 2>(table, indices));
  }
#else
  return hn::GatherIndex(kFloats, table, hn::BitCast(kInts, indices));
#endif
}

// Adds up a vector's 128-bit blocks.
template <class Tag>
HWY_INLINE auto sum_blocks(Tag tag, hn::Vec<Tag> vector) {
  if constexpr (hn::MaxLanes(tag) == 4) {
    return vector;
  } else {
    const hn::Half<Tag> half;
    return sum_blocks(half, hn::Add(hn::LowerHalf(half, vector), hn::UpperHalf(half, vector)));
  }
}

// Adds the lanes of each of four vectors to its own float, all in the same order.
HWY_INLINE void add_four_sums(const Floats* vectors, float* sums) {
  const auto fold = [](Floats a, Floats b) HWY_ATTR {
    return hn::Add(hn::InterleaveLower(kFloats, a, b), hn::InterleaveUpper(kFloats, a, b));
  };
  const Floats blocks = fold(fold(vectors[0], vectors[2]), fold(vectors[1], vectors[3]));
  const hn::Full128<float> four;
  hn::StoreU(hn::Add(hn::LoadU(four, sums), sum_blocks(kFloats, blocks)), four, sums);
}

// Calls function.operator()<Count>(first) on pieces of `count` things, which are at most `Most`
// long.
template <int Most, class Function>
HWY_INLINE void in_pieces(int count, const Function& function, int first = 0) {
  for (; first + Most <= count; first += Most) function.template operator()<Most>(first);
  if constexpr (Most > 1) in_pieces<Most - 1>(count, function, first);
}

}  // namespace wavefit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
