#include "ops/transpose/permutation.h"

#include <algorithm>

namespace wavefit {
namespace {

// Doubles the element, if the innermost axis is contiguous on both sides and everything stays
// whole.
bool widen(Permutation& p) {
  const int wider_bytes = 2 * p.bits / 8;
  if (wider_bytes > min(p.alignment, p.out_alignment)) return false;
  if (p.axes[0].in_stride != 1 || p.axes[0].size % 2 != 0) return false;
  const std::span outer(p.axes.begin() + 1, p.axes.begin() + p.rank);
  if (std::ranges::any_of(outer, [](const auto& axis) { return axis.in_stride % 2 != 0; }))
    return false;
  p.bits *= 2;
  p.axes[0].size /= 2;
  for (Permutation::Axis& axis : outer) axis.in_stride /= 2;
  return true;
}

void merge(Permutation& p) {
  int kept = 0;
  for (int i = 0; i < p.rank; ++i) {
    const Permutation::Axis axis = p.axes[i];
    if (axis.size == 1) continue;
    if (kept > 0 && axis.in_stride == p.axes[kept - 1].in_stride * p.axes[kept - 1].size) {
      p.axes[kept - 1].size *= axis.size;
    } else {
      p.axes[kept++] = axis;
    }
  }
  if (kept == 0) p.axes[kept++] = {1, 1, 1};
  p.rank = kept;
}

}  // namespace

int64_t Permutation::count() const { return axes[rank - 1].size * axes[rank - 1].out_stride; }

int Permutation::axis_with_in_stride(int64_t stride) const {
  for (int i = 0; i < rank; ++i) {
    if (axes[i].in_stride == stride) return i;
  }
  return -1;
}

Permutation simplify(std::span<const int64_t> sizes, std::span<const int64_t> in_strides, int bits,
                     int in_alignment, int out_alignment) {
  Permutation p = {bits, static_cast<int>(sizes.size()), {}, in_alignment, out_alignment};
  for (int i = 0; i < p.rank; ++i)
    p.axes[i] = {sizes[p.rank - 1 - i], in_strides[p.rank - 1 - i], 0};
  merge(p);
  while (widen(p)) merge(p);
  int64_t stride = 1;
  for (int i = 0; i < p.rank; ++i) {
    p.axes[i].out_stride = stride;
    stride *= p.axes[i].size;
  }
  return p;
}

}  // namespace wavefit
