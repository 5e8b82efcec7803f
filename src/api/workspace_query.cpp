#include "api/workspace_query.h"

#include "ops/matmul/common/matmul.h"

namespace wavefit {
namespace {

alignas(256) char placeholder;

// An empty tensor may have null data in a call too.
bool lacks_data(const wavefit_tensor& tensor) {
  const int rank = clamp(tensor.rank, 0, WAVEFIT_MAX_RANK);
  return tensor.data == nullptr && tensor.dtype != 0 &&
         std::count(tensor.sizes, tensor.sizes + rank, 0) == 0;
}

}  // namespace

void Placeholders::fill(wavefit_tensor& tensor) {
  if (!lacks_data(tensor)) return;
  tensor.data = &placeholder;
  are_used_ = true;
}

const wavefit_tensor* Placeholders::operator()(const wavefit_tensor* tensors, size_t count) {
  if (tensors == nullptr || count > kMaxGroups ||
      std::none_of(tensors, tensors + count, lacks_data))
    return tensors;
  std::vector<wavefit_tensor>& copies = tensors_.emplace_front(tensors, tensors + count);
  for (wavefit_tensor& tensor : copies) fill(tensor);
  return copies.data();
}

const wavefit_weight_4bit* Placeholders::operator()(const wavefit_weight_4bit* weight) {
  wavefit_weight_4bit& copy = weight_4bit_ = read_sized(weight, "weight");
  if (copy.packed.data != nullptr) return weight;
  copy.struct_size = sizeof(copy);
  copy.packed = copy.absmax = copy.nested_absmax = copy.nested_code =
      copy.nested_offset = {&placeholder, SIZE_MAX};
  return &copy;
}

const wavefit_scaled_weight* Placeholders::operator()(const wavefit_scaled_weight* weight) {
  wavefit_scaled_weight& copy = scaled_weight_ = read_sized(weight, "weight");
  if (!lacks_data(copy.tensor)) return weight;
  fill(copy.tensor);
  copy.struct_size = sizeof(copy);
  copy.bytes = SIZE_MAX;
  return &copy;
}

}  // namespace wavefit
