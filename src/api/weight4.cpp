#include "api/weight4.h"

#include <bit>

#include "api/boundary.h"

namespace wavefit {
namespace {

struct BufferNeed {
  wavefit_buffer wavefit_weight_4bit::* member;
  const char* name;
  int64_t bytes;
  int alignment;
};

// Checks everything but the buffers, and says what each of them must hold.
std::array<BufferNeed, 5> buffer_needs(const wavefit_weight_4bit& weight) {
  if (weight.code != WAVEFIT_NF4 && weight.code != WAVEFIT_FP4) {
    refuse("weight.code is ", weight.code, ", but must be WAVEFIT_NF4 or WAVEFIT_FP4");
  }
  check_block_size(weight.block_size);
  const int64_t count = weight_element_count(checked_shape(weight.sizes, weight.rank, "weight"));
  const int64_t blocks = ceil_div(count, weight.block_size);
  const int scale = weight.nested != 0 ? 1 : 4;
  const int64_t nested = weight.nested != 0 ? 4 : 0;
  using Weight = wavefit_weight_4bit;
  return {{{&Weight::packed, "weight.packed", ceil_div(count, 2), 1},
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
  checked.operand = {.packed = static_cast<uint8_t*>(view.packed.data),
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
