// The TMA copies that bring a stage of a quantised weight's codes.
#pragma once

#include "ops/matmul/hopper/small/device/weight_scales.h"

namespace wavefit {

// Calls copy(offset in the stage, map, coordinates) for each.
template <class Copy>
WF_DEVICE void for_each_code_box(const SmallDecodingParams& p, StoredPlace origin,
                                 const Copy& copy) {
  if (!p.is_packed) return copy(0, p.a_map, isa::TmaCoords{origin.column >> 1, origin.row});
  constexpr int kCellRows = packed::kCellBytes / kBoxRowBytes;
  const PackedFormat& format = p.packed.format;
  const int strip = origin.row >> 4;
  const auto cell = static_cast<int>(packed::place_of(origin.column, format.bits()).cell);
  const int group = (origin.column & -packed::kBlockK) >> format.group_shift;
  copy(0, p.a_map, isa::TmaCoords{0, cell * kCellRows, strip});
  copy(p.shape.codes.code_bytes, p.record_map,
       isa::TmaCoords{group * (p.packed.record_bytes >> 1), strip});
}

// Memory would otherwise be idle while the previous kernel ends.
WF_DEVICE void prefetch_codes(const SmallDecodingParams& p, StoredPlace origin) {
  for_each_code_box(p, origin, [](int, const TensorMap& map, isa::TmaCoords coords) {
    isa::tma_prefetch(map, coords);
  });
}

WF_DEVICE void copy_codes(const SmallDecodingParams& p, StoredPlace origin, int stage,
                          int barrier) {
  const uint64_t policy = isa::cache_policy(p.shape.mma_a.read_once);
  for_each_code_box(p, origin, [&](int offset, const TensorMap& map, isa::TmaCoords coords) {
    isa::tma_load(stage + offset, map, coords, barrier, policy);
  });
}

}  // namespace wavefit
