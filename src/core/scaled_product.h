// A product whose operands may be 8-bit with scales, or preshuffled.
#pragma once

#include "core/product.h"
#include "layout/eight_bit.h"

namespace wavefit {

enum class ElementType : uint8_t { kBf16, kFp16, kE4m3fn, kE5m2, kE4m3fnuz, kE5m2fnuz, kInt8 };

WF_HOST_DEVICE constexpr int size_of(ElementType type) {
  return type <= ElementType::kFp16 ? 2 : 1;
}

constexpr ElementType element_type(FloatType type) {
  return type == FloatType::kFp16 ? ElementType::kFp16 : ElementType::kBf16;
}

constexpr const char* name_of(ElementType type) {
  constexpr const char* kNames[] = {"bf16",     "fp16",     "e4m3fn", "e5m2",
                                    "e4m3fnuz", "e5m2fnuz", "int8"};
  return kNames[static_cast<int>(type)];
}

constexpr bool is_ocp_fp8(ElementType type) {
  return type == ElementType::kE4m3fn || type == ElementType::kE5m2;
}

constexpr bool is_fnuz(ElementType type) {
  return type == ElementType::kE4m3fnuz || type == ElementType::kE5m2fnuz;
}

// How an 8-bit product's scales vary. A 16-bit one has none.
enum class ScaleKind : uint8_t {
  kNone,
  kLines,   // not along the depth, and both line shifts are 0
  kBlocks,  // with each kScaleBlock of the depth; the weight's line shift is 7 and the other's 0
};

inline constexpr int kScaleBlockShift = 7;
static_assert(1 << kScaleBlockShift == kScaleBlock);

// The greatest depth at which no sum of int8 products can leave an int32.
inline constexpr int kMaxInt8Depth = (1 << 17) - 1;

// What an operand's stored elements mean.
struct Encoding {
  MatrixStack scales;  // fp32 [lines >> line_shift, depth / kScaleBlock], with any strides
  ElementType type;
  uint8_t line_shift;

  // In the order of layout/preshuffle.h, on 16 bytes. The operand's strides are then those of a
  // contiguous stack of the padded sizes.
  bool preshuffled;

  [[nodiscard]] WF_HOST_DEVICE const float* scale(int batch, int64_t line, int block) const {
    return scales.at<const float>(batch, line >> line_shift, block);
  }
};

// Each product of two elements is multiplied by both their scales. The operands are both FP8 of one
// family (e4m3 and e5m2 may mix), or else of one type. If they are 8-bit, `type` is unused, the
// depth is neither 0 nor ragged, and both have scales.
//
// It extends Product from outside, because a list of products sends one of those for each entry.
struct ScaledProduct : Product {
  Encoding left_encoding = {};
  Encoding right_encoding = {};
  ScaleKind scale_kind = ScaleKind::kNone;

  ScaledProduct() : Product() {}

  // NOLINTNEXTLINE(google-explicit-constructor): a plain product is one with no scales.
  ScaledProduct(const Product& plain) : Product(plain) {
    left_encoding.type = right_encoding.type = element_type(type);
  }

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method)
  [[nodiscard]] ScaledProduct transposed() const {
    ScaledProduct other = Product::transposed();
    other.left_encoding = right_encoding;
    other.right_encoding = left_encoding;
    other.scale_kind = scale_kind;
    return other;
  }
};

}  // namespace wavefit
