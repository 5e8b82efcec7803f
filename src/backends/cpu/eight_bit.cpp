// Casts and quantises to 8 bits, to the same bits as the GPU kernels.
#include <atomic>

#include "backends/cpu/convert.h"
#include "backends/cpu/cpu.h"
#include "backends/cpu/threads.h"

namespace wavefit::cpu {
namespace {

constexpr int64_t kTaskElements = 16384;

// Calls function(offset, value) for each element of a region.
template <class Function>
void for_each_element(const FloatMatrices& matrices, const Region& region,
                      const Function& function) {
  with_type(matrices.type, [&]<class T>(T) {
    const auto* elements = reinterpret_cast<const T*>(matrices.bytes.begin);
    for (int row = 0; row < region.rows; ++row) {
      const int64_t first = region.offset + row * matrices.columns;
      for (int64_t i = first; i < first + region.columns; ++i) function(i, to_float(elements[i]));
    }
  });
}

float amax_of(const FloatMatrices& matrices, const Region& region) {
  return with_type(matrices.type, [&]<class T>(T) {
    const T* elements = reinterpret_cast<const T*>(matrices.bytes.begin) + region.offset;
    float amax = 0.0F;
    for (int row = 0; row < region.rows; ++row)
      amax = largest_magnitude(elements + row * matrices.columns, region.columns, amax);
    return amax;
  });
}

template <class Task>
void for_each_share(const FloatMatrices& matrices, const Task& task) {
  const int64_t count = matrices.elements();
  run_tasks(ceil_div(count, kTaskElements), [&](int64_t i) {
    task(Region{i * kTaskElements, 1, lesser(count - i * kTaskElements, kTaskElements)});
  });
}

float amax_of(const FloatMatrices& matrices) {
  std::atomic<uint32_t> amax = 0;
  for_each_share(matrices, [&](const Region& share) {
    const uint32_t own = magnitude_bits(amax_of(matrices, share));
    uint32_t known = amax;
    while (known < own && !amax.compare_exchange_weak(known, own)) {
    }
  });
  return bit_cast<float>(amax.load());
}

void round_region(const Quantize8Operands& operands, const Region& region, float scale) {
  const Format8 format = format_of(operands.a.target);
  for_each_element(operands.a, region, [&](int64_t offset, float value) {
    operands.out[offset] = format.type == Type8::kInt8 ? round_to_int8(value / scale)
                                                       : round_to_fp8(value / scale, format);
  });
}

}  // namespace

void cast_transpose(const CastTransposeOperands& operands) {
  const FloatMatrices& x = operands.x;
  const Format8 format = format_of(x.target);
  const float scale = operands.scale_address == nullptr ? operands.scale : *operands.scale_address;
  *operands.amax = amax_of(x);
  for_each_share(x, [&](const Region& share) {
    for_each_element(x, share, [&](int64_t offset, float value) {
      operands.plain[offset] = round_to_fp8(value * scale, format);
    });
  });
  const int64_t sizes[] = {x.count, x.columns, x.rows};
  const int64_t strides[] = {x.rows * x.columns, 1, x.columns};
  transpose(simplify(sizes, strides, 8, 1, 1), {operands.plain, operands.transposed, {}, false});
}

void quantize8(const Quantize8Operands& operands, const RegionGrid& grid) {
  const Format8 format = format_of(operands.a.target);
  if (operands.scaling == Scaling::kTensor) {
    const float scale = *operands.scales = scale_for(amax_of(operands.a), format);
    for_each_share(operands.a, [&](const Region& share) { round_region(operands, share, scale); });
    return;
  }
  run_tasks(grid.count, [&](int64_t index) {
    const Region region = grid.region(index);
    operands.scales[index] = scale_for(amax_of(operands.a, region), format);
    round_region(operands, region, operands.scales[index]);
  });
}

}  // namespace wavefit::cpu
