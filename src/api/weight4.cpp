#include "api/weight4.h"

#include <bit>
#include <numeric>

#include "api/boundary.h"
#include "ops/matmul/gemm4/plan.h"

namespace wavefit {
namespace {

struct BufferNeed {
  wavefit_buffer wavefit_weight_4bit::* member;
  const char* name;
  int64_t bytes;
  int alignment;
};

// In the order of ScaleType.
constexpr int32_t kScaleDtypes[] = {WAVEFIT_BF16, WAVEFIT_FP16, WAVEFIT_FP32, WAVEFIT_BITS8,
                                    WAVEFIT_E4M3FN};

bool is_packed(int32_t code) {
  if (code < WAVEFIT_NF4 || code > WAVEFIT_PACKED_NVFP4)
    refuse("weight.code is ", code, ", but must be a wavefit_code_4bit");
  return code >= WAVEFIT_PACKED_INT4;
}

// 0 if it may be any.
int fixed_group_size(int32_t code) {
  return code == WAVEFIT_PACKED_MXFP4 ? 32 : code == WAVEFIT_PACKED_NVFP4 ? 16 : 0;
}

PackedFormat packed_format(const wavefit_weight_4bit& weight, int64_t columns) {
  const auto code = static_cast<PackedCode>(weight.code - WAVEFIT_PACKED_INT4);
  int group = weight.block_size;
  ScaleType scale_type = code == PackedCode::kMxfp4 ? ScaleType::kE8m0 : ScaleType::kE4m3;
  if (weight.nested != 0) refuse("weight.nested is set, but ", name_of(code), " is never nested");
  if (is_integer(code)) {
    if (group < 1 || (group % 32 != 0 && group < columns))
      refuse("the group size is ", group, ", but must be a multiple of 32 or all of K = ", columns);
    if (group >= columns) group = packed::kBlockK;
    scale_type = static_cast<ScaleType>(float_type(weight.scale_dtype, "weight.scale_dtype"));
  } else if (group != fixed_group_size(weight.code)) {
    refuse("the group size is ", group, ", but that of ", name_of(code), " is ",
           fixed_group_size(weight.code));
  } else if (weight.has_zeros != 0) {
    refuse("weight.has_zeros is set, but ", name_of(code), " has no zero points");
  }
  const int shift = std::countr_zero<unsigned>(std::gcd(group, packed::kBlockK));
  return {code, scale_type, static_cast<uint8_t>(shift), weight.has_zeros != 0,
          weight.has_order != 0};
}

PackedWeight packed_weight(const wavefit_weight_4bit& weight) {
  const Shape shape = checked_shape(weight.sizes, weight.rank, "weight");
  if (weight.rank != 2 && weight.rank != 3)
    refuse("weight has shape ", shape, ", but a packed one must have two or three axes");
  weight_element_count(shape);
  const int64_t batches = weight.rank == 3 ? weight.sizes[0] : 1;
  const int64_t rows = shape.sizes.last(2)[0];
  const int64_t columns = shape.sizes.back();
  if (batches > kMaxGroups || max(batches, 1) * rows > kMaxGemm4Extent || columns > kMaxGemm4Extent)
    refuse("weight has shape ", shape, ", but the limits are ", kMaxGroups,
           " matrices, 2^26 rows in all, and 2^26 columns");
  return PackedWeight::of(packed_format(weight, columns), static_cast<int>(batches),
                          static_cast<int>(rows), static_cast<int>(columns));
}

// Checks everything but the buffers, and says what each of them must hold.
std::array<BufferNeed, 5> buffer_needs(const wavefit_weight_4bit& weight) {
  using Weight = wavefit_weight_4bit;
  const bool packed = is_packed(weight.code);
  if (!packed) check_block_size(weight.block_size);
  const int64_t count = weight_element_count(checked_shape(weight.sizes, weight.rank, "weight"));
  const int64_t bytes = packed ? packed_weight(weight).bytes() : ceil_div(count, 2);
  const int64_t blocks = packed ? 0 : ceil_div(count, weight.block_size);
  const int scale = weight.nested != 0 ? 1 : 4;
  const int64_t nested = weight.nested != 0 ? 4 : 0;
  return {{{&Weight::packed, "weight.packed", count == 0 ? 0 : bytes, packed ? kChunkBytes : 1},
           {&Weight::absmax, "weight.absmax", scale * blocks, scale},
           {&Weight::nested_absmax, "weight.nested_absmax",
            nested * ceil_div(blocks, kNestedBlocks), 4},
           {&Weight::nested_code, "weight.nested_code", nested * kNestedCodeSize, 4},
           {&Weight::nested_offset, "weight.nested_offset", nested, 4}}};
}

size_t storage_bytes(const wavefit_weight_4bit& weight) {
  size_t bytes = 0;
  for (const BufferNeed& need : buffer_needs(weight)) bytes += round_up(need.bytes, kChunkBytes);
  return bytes;
}

void check_buffer(wavefit_buffer buffer, const char* name, size_t bytes, int alignment) {
  if (bytes == 0) return;
  if (buffer.data == nullptr) refuse(name, " is null, but must hold ", bytes, " bytes");
  if (buffer.bytes < bytes)
    refuse(name, " has ", buffer.bytes, " bytes, but the weight's shape needs ", bytes);
  if (!is_aligned(buffer.data, alignment)) {
    refuse(name, " is at ", buffer.data, ", but must be aligned to ", alignment, " bytes");
  }
}

}  // namespace

void check_block_size(int32_t block_size) {
  if (block_size < kMinBlockSize || block_size > kMaxBlockSize ||
      !std::has_single_bit(static_cast<uint32_t>(block_size))) {
    refuse("block_size is ", block_size, ", but must be a power of two from 32 to 4096");
  }
}

int64_t weight_element_count(Shape shape) {
  const int64_t count = element_count(shape);
  if (count > kMaxWeightElements)
    refuse("weight has shape ", shape, ", but the limit is 2^36 elements");
  return count;
}

CheckedWeight4 check_weight4(const wavefit_weight_4bit* weight) {
  CheckedWeight4 checked = {read_sized(weight, "weight"), {}, {}};
  wavefit_weight_4bit& view = checked.view;
  Footprint* next = checked.footprints.data();
  for (const BufferNeed& need : buffer_needs(view)) {
    wavefit_buffer& buffer = view.*need.member;
    check_buffer(buffer, need.name, need.bytes, need.alignment);
    if (need.bytes == 0) buffer = {};
    *next++ = footprint(buffer.data, need.bytes, need.name);
  }
  if (is_packed(view.code)) {
    checked.operand.packed.emplace(packed_weight(view)).data =
        static_cast<uint8_t*>(view.packed.data);
    return checked;
  }
  checked.operand.bnb = {.packed = static_cast<uint8_t*>(view.packed.data),
                         .absmax = view.absmax.data,
                         .nested_absmax = static_cast<float*>(view.nested_absmax.data),
                         .nested_code = static_cast<float*>(view.nested_code.data),
                         .nested_offset = static_cast<float*>(view.nested_offset.data),
                         .count = element_count(checked.shape()),
                         .block_shift = std::countr_zero(static_cast<uint32_t>(view.block_size)),
                         .code = view.code == WAVEFIT_NF4 ? Code4::kNf4 : Code4::kFp4};
  return checked;
}

int block_size_of(const wavefit_problem& problem) {
  const int block_size = problem.block_size == 0 ? 64 : problem.block_size;
  check_block_size(block_size);
  return block_size;
}

QuantizedWeight described_weight(const wavefit_problem& problem, Shape stored) {
  QuantizedWeight weight;
  if (problem.code == 0 || !is_packed(problem.code)) {
    weight.bnb.count = weight_element_count(stored);
    weight.bnb.block_shift = std::countr_zero<unsigned>(block_size_of(problem));
    return weight;
  }
  wavefit_weight_4bit view = {};
  view.code = problem.code;
  view.block_size = problem.block_size != 0 ? problem.block_size : fixed_group_size(problem.code);
  if (view.block_size == 0) view.block_size = packed::kBlockK;
  view.scale_dtype = problem.dtype;
  view.has_zeros = problem.zeros;
  view.rank = 3;
  std::ranges::copy(stored.sizes, view.sizes);
  weight.packed = packed_weight(view);
  return weight;
}

int32_t dtype_of(ScaleType type) { return kScaleDtypes[static_cast<int>(type)]; }

}  // namespace wavefit

using namespace wavefit;

wavefit_status wavefit_weight_4bit_bytes(const wavefit_weight_4bit* weight, size_t* bytes) {
  return guarded([&] { required(bytes, "bytes") = storage_bytes(read_sized(weight, "weight")); });
}

wavefit_status wavefit_weight_4bit_bind(wavefit_weight_4bit* weight, wavefit_buffer memory) {
  return guarded([&] {
    wavefit_weight_4bit bound = read_sized(weight, "weight");
    check_buffer(memory, "memory", storage_bytes(bound), kChunkBytes);
    char* next = static_cast<char*>(memory.data);
    for (const BufferNeed& need : buffer_needs(bound)) {
      bound.*need.member = {need.bytes == 0 ? nullptr : next, static_cast<size_t>(need.bytes)};
      next += round_up(need.bytes, kChunkBytes);
    }
    std::memcpy(weight, &bound, known_bytes(weight, "weight"));
  });
}
