// Packing, cutting, unpacking and dequantising, as tasks of independent items. A GPU's threads and
// the CPU's run the same code, each with its own `Access`, except where cpu.h has a faster way.
#pragma once

#include <cstddef>

#include "core/matrix.h"
#include "formats/packed_reader.h"

namespace wavefit {

// A weight as checkpoints hold it. Each stack is [batches, rows, ...], and one that is absent has
// null data.
struct PlainWeight {
  MatrixStack codes;
  MatrixStack scales;
  MatrixStack zeros;
  MatrixStack global_scales;
  MatrixStack order;  // with one row
  int group_size;
  bool nibbles;  // a byte holds two codes, the even column's in its low half
};

// What is packed: the plain arrays or, if `whole` has data, a part of another packed weight.
struct PackSource {
  PlainWeight plain;
  PackedWeight whole;
  int first_batch;
  int first_row;
  int first_column;
};

// One row of a source, by packed columns.
template <class Access>
class SourceRow {
 public:
  WF_HOST_DEVICE SourceRow(const PackSource& source, const PackedWeight& to, int batch, int row)
      : source_(source), plain_(source.plain), to_(to), batch_(batch), row_(row) {}

  [[nodiscard]] WF_HOST_DEVICE int order(int column) const {
    const int32_t* entry = is_cut() ? source_.whole.order(source_.first_batch + batch_) + column
                                    : plain_.order.at<int32_t>(batch_, 0, column);
    return column_at<Access>(entry, 0, to_.columns);
  }

  [[nodiscard]] WF_HOST_DEVICE uint32_t code(int column) const {
    if (is_cut()) return whole().code(source_.first_column + column);
    if (to_.format.has_order) column = order(column);
    return plain_.nibbles ? load<uint8_t>(plain_.codes, column / 2) >> column % 2 * 4
                          : load<uint8_t>(plain_.codes, column);
  }

  [[nodiscard]] WF_HOST_DEVICE uint32_t scale_bits(int column) const {
    if (is_cut()) return whole().scale_bits(source_.first_column + column);
    const int bytes = size_of(to_.format.scale_type);
    const int group = column / plain_.group_size;
    if (bytes == 4) return load<uint32_t>(plain_.scales, group);
    return bytes == 2 ? load<uint16_t>(plain_.scales, group) : load<uint8_t>(plain_.scales, group);
  }

  [[nodiscard]] WF_HOST_DEVICE uint32_t zero(int column) const {
    return is_cut() ? whole().zero(source_.first_column + column)
                    : load<uint8_t>(plain_.zeros, column / plain_.group_size);
  }

  [[nodiscard]] WF_HOST_DEVICE float global_scale() const {
    if (is_cut()) return whole().global_scale();
    return plain_.global_scales.data == nullptr ? 1.0F : load<float>(plain_.global_scales, 0);
  }

 private:
  [[nodiscard]] WF_HOST_DEVICE bool is_cut() const { return source_.whole.data != nullptr; }

  [[nodiscard]] WF_HOST_DEVICE PackedRow<Access> whole() const {
    return {source_.whole, source_.first_batch + batch_, source_.first_row + row_};
  }

  template <class T>
  [[nodiscard]] WF_HOST_DEVICE T load(const MatrixStack& stack, int column) const {
    return Access::template load<T>(stack.at<T>(batch_, row_, column));
  }

  const PackSource& source_;
  const PlainWeight& plain_;
  const PackedWeight& to_;
  int batch_;
  int row_;
};

// A task has `count()` rows of `width()` items each, and run<Access>(row, item).

// The first step of packing: every unit, the order, and zeros for the second step to start from.
struct PackCodes {
  PackSource source;
  PackedWeight to;

  [[nodiscard]] WF_HOST_DEVICE int64_t count() const { return to.all_strips(); }
  [[nodiscard]] WF_HOST_DEVICE int width() const { return to.strip_bytes / packed::kUnitBytes; }

  template <class Access>
  WF_HOST_DEVICE void run(int64_t strip, int item) const {
    constexpr int kCellUnits = packed::kCellBytes / packed::kUnitBytes;
    const int bits = to.format.bits();
    const auto batch = static_cast<int>(static_cast<uint32_t>(strip) / to.strips);
    const auto own_strip = static_cast<int>(strip - int64_t{batch} * to.strips);
    const int row = own_strip * packed::kStripRows + item % kCellUnits / 4;
    const SourceRow<Access> from(source, to, batch, row);
    const int fields = 16 / bits;
    const int first = item / kCellUnits * 32 * fields + item % 4 * packed::kOctet;
    struct alignas(packed::kUnitBytes) {
      uint32_t words[4];
    } unit = {};
    WF_NO_UNROLL
    for (int field = 0; field < fields && row < to.rows; ++field) {
      WF_UNROLL
      for (int i = 0; i < packed::kOctet; ++i) {
        const int column = first + 32 * field + i;
        if (column >= to.columns) break;
        unit.words[i / 2] |= (from.code(column) & ((1U << bits) - 1))
                             << (field * bits + i % 2 * 16);
      }
    }
    Access::store(to.strip(strip) + int64_t{item} * packed::kUnitBytes, unit);
    if (own_strip > 0) return;
    if (item == 0) Access::store(to.largest(batch), uint32_t{0});
    WF_NO_UNROLL
    for (int column = item; to.format.has_order && column < to.columns; column += width()) {
      const int32_t original = from.order(column);
      Access::store(to.order(batch) + column, original);
      Access::store(to.inverse_order(batch) + original, column);
    }
  }
};

// The second step: each row's scales and zero points.
struct PackScales {
  PackSource source;
  PackedWeight to;

  [[nodiscard]] WF_HOST_DEVICE int64_t count() const { return to.batches; }
  [[nodiscard]] WF_HOST_DEVICE int width() const { return to.rows; }

  template <class Access>
  WF_HOST_DEVICE void run(int64_t batch, int row) const {
    const PackedFormat& format = to.format;
    const SourceRow<Access> from(source, to, static_cast<int>(batch), row);
    uint8_t* strip = to.strip(batch * to.strips + row / packed::kStripRows);
    const unsigned slot = packed::slot_of(row);
    const float global_scale = from.global_scale();
    if (format.has_global_scales())
      Access::store(strip + to.global_scales + size_t{4} * slot, global_scale);
    const int bytes = size_of(format.scale_type);
    uint32_t largest = 0;
    uint8_t* record = strip + to.records;
    WF_NO_UNROLL
    for (int column = 0; column < to.columns;
         column += 1 << format.group_shift, record += to.record_bytes) {
      const uint32_t bits = from.scale_bits(column);
      uint8_t* half = record + size_t{2} * slot;
      if (bytes == 1) Access::store(record + slot, static_cast<uint8_t>(bits));
      if (bytes > 1) Access::store(half, static_cast<uint16_t>(bytes == 4 ? bits >> 16 : bits));
      if (bytes == 4) Access::store(half + 2 * packed::kStripRows, static_cast<uint16_t>(bits));
      if (format.has_zeros) {
        Access::store(record + format.zeros_in_record() + slot,
                      static_cast<uint8_t>(from.zero(column) & ((1U << format.bits()) - 1)));
      }
      largest =
          max(largest, magnitude_bits(scale_value<Access>(bits, format.scale_type) * global_scale));
    }
    Access::atomic_max(to.largest(static_cast<int>(batch)), largest);
  }
};

// A row of a packed weight, by the weight's own columns.
template <class Access>
struct OrderedRow {
  const PackedWeight& weight;
  int batch;
  int row;
  PackedRow<Access> packed;

  // `index` counts the rows of all batches.
  WF_HOST_DEVICE OrderedRow(const PackedWeight& from, int64_t index)
      : weight(from),
        batch(static_cast<int>(static_cast<uint32_t>(index) / from.rows)),
        row(static_cast<int>(index - int64_t{batch} * from.rows)),
        packed(from, batch, row) {}

  [[nodiscard]] WF_HOST_DEVICE int packed_column(int column) const {
    if (!weight.format.has_order) return column;
    return column_at<Access>(weight.inverse_order(batch), column, weight.columns);
  }
};

// An item is an octet. It writes those of the plain arrays that have data.
struct Unpack {
  PackedWeight from;
  PlainWeight to;

  [[nodiscard]] WF_HOST_DEVICE int64_t count() const { return int64_t{from.batches} * from.rows; }
  [[nodiscard]] WF_HOST_DEVICE int width() const { return ceil_div(from.columns, packed::kOctet); }

  template <class Access>
  WF_HOST_DEVICE void run(int64_t index, int item) const {
    const OrderedRow<Access> own(from, index);
    const auto store = [&]<class T>(const MatrixStack& stack, int column, T value) {
      if (stack.data != nullptr) Access::store(stack.at<T>(own.batch, own.row, column), value);
    };
    const int first = item * packed::kOctet;
    uint32_t byte = 0;
    WF_NO_UNROLL
    for (int column = first; column < min(first + packed::kOctet, from.columns); ++column) {
      const uint32_t code = own.packed.code(own.packed_column(column));
      byte = to.nibbles && column % 2 == 1 ? byte | code << 4 : code;
      store(to.codes, to.nibbles ? column / 2 : column, static_cast<uint8_t>(byte));
      if (own.row == 0 && from.format.has_order)
        store(to.order, column, column_at<Access>(from.order(own.batch), column, from.columns));
    }
    if (item == 0) store(to.global_scales, 0, own.packed.global_scale());
    if (first % to.group_size != 0) return;
    const int group = first / to.group_size;
    const uint32_t bits = own.packed.scale_bits(first);
    const int bytes = size_of(from.format.scale_type);
    if (bytes == 1) store(to.scales, group, static_cast<uint8_t>(bits));
    if (bytes == 2) store(to.scales, group, static_cast<uint16_t>(bits));
    if (bytes == 4) store(to.scales, group, bits);
    store(to.zeros, group, static_cast<uint8_t>(own.packed.zero(first)));
  }
};

// An item is an octet of the contiguous result.
struct DequantizePacked {
  PackedWeight from;
  void* out;
  FloatType type;

  [[nodiscard]] WF_HOST_DEVICE int64_t count() const { return int64_t{from.batches} * from.rows; }
  [[nodiscard]] WF_HOST_DEVICE int width() const { return ceil_div(from.columns, packed::kOctet); }

  template <class Access>
  WF_HOST_DEVICE void run(int64_t index, int item) const {
    const OrderedRow<Access> own(from, index);
    const int first = item * packed::kOctet;
    const int length = min(from.columns - first, packed::kOctet);
    float values[packed::kOctet];
    if (from.format.has_order) {
      WF_UNROLL
      for (int i = 0; i < packed::kOctet; ++i)
        values[i] = own.packed.value(own.packed_column(first + min(i, length - 1)));
    } else {
      own.packed.octet(values, first);
    }
    const int64_t element = index * from.columns + first;
    if (type == FloatType::kBf16) store<Access, Bf16>(values, element, length);
    if (type == FloatType::kFp16) store<Access, Fp16>(values, element, length);
    if (type == FloatType::kFp32) store<Access, Fp32>(values, element, length);
  }

 private:
  template <class Access, class T>
  WF_HOST_DEVICE void store(const float (&values)[packed::kOctet], int64_t element,
                            int length) const {
    constexpr int kPerVector = 16 / sizeof(T);
    struct alignas(16) {
      T items[kPerVector];
    } vector;
    T* to = static_cast<T*>(out) + element;
    const bool is_whole = length == packed::kOctet && is_aligned(to, 16);
    WF_UNROLL
    for (int i = 0; i < packed::kOctet; ++i) {
      const T rounded = vector.items[i % kPerVector] = Access::template round_to<T>(values[i]);
      if (!is_whole && i < length) Access::store(to + i, rounded);
      if (is_whole && (i + 1) % kPerVector == 0) Access::store(to + i + 1 - kPerVector, vector);
    }
  }
};

}  // namespace wavefit
