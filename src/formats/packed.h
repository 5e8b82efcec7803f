// The packed layout, for int4, int8, MXFP4 and NVFP4 weights. It lives only in memory, so it has no
// version. docs/dev/packed.md draws it.
//
//   weight   the strips of each batch | each batch's largest scale | act-order and its inverse
//   strip    16 rows: their cells along K | a record for each group | their global scales
//   cell     64 bytes of each row, as four units of 16
//   record   the 16 rows' scales | the low halves of fp32 scales | zero points
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "core/floats.h"

namespace wavefit {

enum class PackedCode : uint8_t { kInt4, kInt8, kMxfp4, kNvfp4 };
enum class ScaleType : uint8_t { kBf16, kFp16, kFp32, kE8m0, kE4m3 };

// Calls X(name, code, ...) for each code.
#define WF_FOR_PACKED_CODES(X, ...)         \
  X(int4, PackedCode::kInt4, __VA_ARGS__)   \
  X(int8, PackedCode::kInt8, __VA_ARGS__)   \
  X(mxfp4, PackedCode::kMxfp4, __VA_ARGS__) \
  X(nvfp4, PackedCode::kNvfp4, __VA_ARGS__)

constexpr const char* name_of(PackedCode code) {
  constexpr const char* kNames[] = {"int4", "int8", "mxfp4", "nvfp4"};
  return kNames[static_cast<int>(code)];
}

WF_HOST_DEVICE constexpr int bits_of(PackedCode code) { return code == PackedCode::kInt8 ? 8 : 4; }

// The others are E2M1.
WF_HOST_DEVICE constexpr bool is_integer(PackedCode code) { return code <= PackedCode::kInt8; }

WF_HOST_DEVICE constexpr int size_of(ScaleType type) {
  return type == ScaleType::kFp32 ? 4 : type >= ScaleType::kE8m0 ? 1 : 2;
}

namespace packed {

inline constexpr int kStripRows = 16;
inline constexpr int kUnitBytes = 16;
inline constexpr int kCellRowBytes = 4 * kUnitBytes;
inline constexpr int kCellBytes = kStripRows * kCellRowBytes;
inline constexpr int kOctet = 8;  // neighbours along K, which one field of a unit holds

// Rows and columns are padded to these, with zero codes and scales. A K block of `a @ w` then never
// reaches another expert's rows.
inline constexpr int kRowMultiple = 64;
inline constexpr int kBlockShift = 7;
inline constexpr int kBlockK = 1 << kBlockShift;

// A unit is eight 16-bit elements, each of several fields. Field f of element e of unit u is the
// code of column 32 f + 8 u + e of its cell. So one mask gives a pair of neighbours, ldmatrix gives
// the fragments of an MMA with or without transposing, and lanes that each load a whole unit need
// neighbouring activations.
struct Place {
  unsigned cell;
  unsigned unit;
  unsigned shift;  // of the field, in bits
};

WF_HOST_DEVICE constexpr Place place_of(unsigned column, int bits) {
  const unsigned chunk = column / 32;
  return bits == 4 ? Place{chunk / 4, column / kOctet % 4, chunk % 4 * 4}
                   : Place{chunk / 2, column / kOctet % 4, chunk % 2 * 8};
}

// Where a row's value lies among the 16 of a record. A lane of an MMA holds rows r and r + 8.
WF_HOST_DEVICE constexpr unsigned slot_of(unsigned row) { return row % 8 * 2 + row / 8 % 2; }

}  // namespace packed

// All that a planner needs to know of a packed weight.
struct PackedFormat {
  PackedCode code;
  ScaleType scale_type;
  uint8_t group_shift;  // log2 of a record's columns. A longer group has several equal records
  bool has_zeros;
  bool has_order;

  bool operator==(const PackedFormat&) const = default;

  [[nodiscard]] WF_HOST_DEVICE constexpr int bits() const { return bits_of(code); }
  [[nodiscard]] WF_HOST_DEVICE constexpr int block_cells() const { return bits() / 4; }
  [[nodiscard]] WF_HOST_DEVICE constexpr int block_groups() const {
    return packed::kBlockK >> group_shift;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int zeros_in_record() const {
    return packed::kStripRows * size_of(scale_type);
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr bool has_global_scales() const {
    return code == PackedCode::kNvfp4;
  }

  [[nodiscard]] WF_HOST_DEVICE constexpr int record_bytes() const {
    return zeros_in_record() + (has_zeros ? packed::kStripRows : 0);
  }
};

struct PackedWeight {
  uint8_t* data = nullptr;
  PackedFormat format = {};
  int batches = 0;
  int rows = 0;
  int columns = 0;

  // These follow from the above.
  int strips = 0;  // of one batch
  int blocks = 0;  // of packed::kBlockK columns
  int record_bytes = 0;
  int records = 0;        // its offset in a strip
  int global_scales = 0;  // the same; a float for each slot
  int strip_bytes = 0;

  static constexpr PackedWeight of(PackedFormat format, int batches, int rows, int columns) {
    PackedWeight weight = {nullptr, format, batches, rows, columns};
    weight.strips = round_up(rows, packed::kRowMultiple) / packed::kStripRows;
    weight.blocks = ceil_div(columns, packed::kBlockK);
    weight.record_bytes = format.record_bytes();
    weight.records = weight.blocks * format.block_cells() * packed::kCellBytes;
    weight.global_scales =
        weight.records + weight.blocks * format.block_groups() * weight.record_bytes;
    weight.strip_bytes = round_up(
        weight.global_scales + (format.has_global_scales() ? 4 * packed::kStripRows : 0), 128);
    return weight;
  }

  [[nodiscard]] WF_HOST_DEVICE int64_t all_strips() const { return int64_t{batches} * strips; }
  [[nodiscard]] WF_HOST_DEVICE uint8_t* strip(int64_t index) const {
    return data + index * strip_bytes;
  }

  // The largest magnitude of a scale times its global scale, as a float's bits. Kernels divide by
  // it to stay in fp16's range. It is not finite if any scale is not.
  [[nodiscard]] WF_HOST_DEVICE uint32_t* largest(int batch) const {
    return reinterpret_cast<uint32_t*>(strip(all_strips())) + batch;
  }

  // With act-order, packed column i is column order[i] of the weight.
  [[nodiscard]] WF_HOST_DEVICE int32_t* order(int batch) const {
    return reinterpret_cast<int32_t*>(largest(batches)) + int64_t{batch} * columns;
  }
  [[nodiscard]] WF_HOST_DEVICE int32_t* inverse_order(int batch) const {
    return order(batches + batch);
  }

  [[nodiscard]] constexpr int64_t bytes() const {
    const int64_t words = int64_t{batches} * (1 + (format.has_order ? 2 * int64_t{columns} : 0));
    return int64_t{batches} * strips * strip_bytes + 4 * words;
  }
};

}  // namespace wavefit
