// Packs, unpacks and cuts packed weights.
#include <vector>

#include "api/boundary.h"
#include "api/matmul_checks.h"
#include "api/weight4.h"
#include "backends/devices.h"
#include "ops/pack/launch.h"

namespace wavefit {
namespace {

const PackedWeight& require_packed(const CheckedWeight4& weight, const char* name) {
  if (!weight.operand.packed)
    refuse(name, ".code is ", weight.view.code, ", but must be that of a packed weight");
  return *weight.operand.packed;
}

// The plain arrays of a weight, checked. Unpacking may leave any of them out.
class CheckedPlain {
 public:
  CheckedPlain(const wavefit_plain_weight* given, const CheckedWeight4& weight, bool is_written)
      : weight_(weight), is_written_(is_written) {
    const wavefit_plain_weight view = read_sized(given, "plain");
    const PackedWeight& packed = require_packed(weight, "weight");
    const PackedFormat& format = packed.format;
    if (view.nibbles != 0 && format.bits() == 8)
      refuse("plain.nibbles is set, but the codes have 8 bits");
    const int group_size = weight.view.block_size;
    const int groups = ceil_div(packed.columns, group_size);
    const int code_bytes = view.nibbles != 0 ? ceil_div(packed.columns, 2) : packed.columns;
    plain = {
        .codes = take(view.codes, "codes", true, WAVEFIT_BITS8, packed.rows, code_bytes),
        .scales =
            take(view.scales, "scales", true, dtype_of(format.scale_type), packed.rows, groups),
        .zeros = take(view.zeros, "zeros", format.has_zeros, WAVEFIT_BITS8, packed.rows, groups),
        .global_scales = take(view.global_scales, "global_scales", format.has_global_scales(),
                              WAVEFIT_FP32, packed.rows, kAbsent),
        .order =
            take(view.order, "order", format.has_order, WAVEFIT_INT32, kAbsent, packed.columns),
        .group_size = group_size,
        .nibbles = view.nibbles != 0};
  }

  PlainWeight plain = {};
  std::vector<Footprint> footprints;

 private:
  static constexpr int kAbsent = -1;

  MatrixStack take(const wavefit_tensor* view, const char* name, bool belongs, int32_t dtype,
                   int rows, int columns) {
    if (view == nullptr && (!belongs || is_written_)) return {};
    if (!belongs) refuse(name, " is given, but the weight's format has none");
    const CheckedTensor tensor = check_tensor(view, name, weight_.view.device, "the weight");
    require_dtype(tensor, dtype, "");
    const bool has_batches = weight_.view.rank == 3;
    std::vector<int64_t> sizes(weight_.view.sizes, weight_.view.sizes + (has_batches ? 1 : 0));
    if (rows != kAbsent) sizes.push_back(rows);
    if (columns != kAbsent) sizes.push_back(columns);
    require_shape(tensor, {sizes});
    if (is_written_) require_distinct_elements(tensor);
    footprints.push_back(tensor.footprint);
    return {view->data, has_batches ? stride_from_end(tensor, -view->rank) : 0,
            rows == kAbsent ? 0 : stride_from_end(tensor, columns == kAbsent ? -1 : -2),
            columns == kAbsent ? 0 : stride_from_end(tensor, -1)};
  }

  const CheckedWeight4& weight_;
  bool is_written_;
};

void check_cut(const CheckedWeight4& whole, const int64_t* first, const CheckedWeight4& part) {
  const PackedWeight& from = require_packed(whole, "weight");
  const PackedWeight& to = require_packed(part, "shard");
  PackedFormat format = to.format;
  format.group_shift = from.format.group_shift;
  if (format != from.format || part.view.rank != whole.view.rank ||
      part.view.device.type != whole.view.device.type ||
      part.view.device.index != whole.view.device.index)
    refuse("shard must have the weight's code, scale type, zero points, order, rank and device");
  for (int axis = 0; axis < whole.view.rank; ++axis) {
    if (first[axis] >= 0 && first[axis] <= whole.view.sizes[axis] - part.view.sizes[axis]) continue;
    refuse("a shard of shape ", part.shape(), " that starts at ", first[axis], " along axis ", axis,
           " does not lie in a weight of shape ", whole.shape());
  }
  if (from.format.has_order && to.columns != from.columns)
    refuse("a weight with act-order cannot be cut along K, since its groups lie all over K");
  const int64_t column = first[whole.view.rank - 1];
  const int group = whole.view.block_size;
  const bool in_one_group = column % group + to.columns <= group;
  if (!in_one_group && column % group != 0)
    refuse("a shard starts at column ", column, ", but must start at a multiple of ", group);
  const bool covers_shard = in_one_group && part.view.block_size >= to.columns;
  if (part.view.block_size != group && !covers_shard)
    refuse("shard.block_size is ", part.view.block_size, ", but the weight's is ", group);
}

}  // namespace
}  // namespace wavefit

using namespace wavefit;

wavefit_status wavefit_pack(const wavefit_plain_weight* plain, const wavefit_weight_4bit* weight,
                            const wavefit_pack_options* options) {
  return guarded([&] {
    const CheckedWeight4 to = check_weight4(weight);
    const CheckedPlain from(plain, to, false);
    require_apart(to.footprints[0], from.footprints);
    pack(find_gpu(to.view.device), {from.plain, {}, 0, 0, 0}, require_packed(to, "weight"),
         {read_options(options).stream, from.footprints, to.footprints});
  });
}

wavefit_status wavefit_unpack(const wavefit_weight_4bit* weight, const wavefit_plain_weight* plain,
                              const wavefit_pack_options* options) {
  return guarded([&] {
    const CheckedWeight4 from = check_weight4(weight);
    const CheckedPlain to(plain, from, true);
    require_all_apart(to.footprints, from.footprints);
    unpack(find_gpu(from.view.device), {require_packed(from, "weight"), to.plain},
           {read_options(options).stream, from.footprints, to.footprints});
  });
}

wavefit_status wavefit_cut_shard(const wavefit_weight_4bit* weight, const int64_t* first,
                                 const wavefit_weight_4bit* shard,
                                 const wavefit_pack_options* options) {
  return guarded([&] {
    const CheckedWeight4 whole = check_weight4(weight);
    const CheckedWeight4 part = check_weight4(shard);
    check_cut(whole, &required(first, "first"), part);
    require_apart(part.footprints[0], whole.footprints);
    const auto at = [&](int axis) {
      return whole.view.rank + axis < 0 ? 0 : static_cast<int>(first[whole.view.rank + axis]);
    };
    pack(find_gpu(whole.view.device), {{}, require_packed(whole, "weight"), at(-3), at(-2), at(-1)},
         require_packed(part, "shard"),
         {read_options(options).stream, whole.footprints, part.footprints});
  });
}
