#include "api/tensors.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <utility>

#include "api/boundary.h"

namespace wavefit {
namespace {

constexpr int64_t kMaxElements = int64_t{1} << 48;

// In the order of wavefit_dtype.
constexpr struct {
  const char* name;
  int bytes;
} kDtypes[] = {{"bf16", 2},     {"fp16", 2},     {"fp32", 4},  {"e4m3fn", 1}, {"e5m2", 1},
               {"e4m3fnuz", 1}, {"e5m2fnuz", 1}, {"int8", 1},  {"bits8", 1},  {"bits16", 2},
               {"bits32", 4},   {"bits64", 8},   {"int32", 4}, {"int64", 8}};

std::string name_of(wavefit_device device) {
  if (device.type == WAVEFIT_CPU && device.index == 0) return "cpu";
  if (device.type == WAVEFIT_CUDA) return concat("cuda:", device.index);
  if (device.type == WAVEFIT_HIP) return concat("hip:", device.index);
  return concat("device ", device.index, " of type ", device.type);
}

Shape strides_of(const CheckedTensor& tensor) {
  return {{tensor.view.strides, tensor.shape.sizes.size()}};
}

}  // namespace

bool Shape::operator==(const Shape& other) const { return std::ranges::equal(sizes, other.sizes); }

std::ostream& operator<<(std::ostream& stream, Shape shape) {
  stream << '[';
  for (size_t axis = 0; axis < shape.sizes.size(); ++axis)
    stream << (axis == 0 ? "" : ", ") << shape.sizes[axis];
  return stream << ']';
}

Shape checked_shape(const int64_t* sizes, int32_t rank, const char* name) {
  if (rank < 0 || rank > WAVEFIT_MAX_RANK)
    refuse(name, " has rank ", rank, ", but the limit is ", WAVEFIT_MAX_RANK);
  const Shape shape = {{sizes, static_cast<size_t>(rank)}};
  int64_t product = 1;  // without the zeros, so that no part of it overflows later
  for (const int64_t size : shape.sizes) {
    if (size < 0) refuse(name, " has shape ", shape, ", but no size may be negative");
    if (__builtin_mul_overflow(product, max(size, 1), &product) || product > kMaxElements) {
      refuse(name, " has shape ", shape, ", but the limit is 2^48 elements");
    }
  }
  return shape;
}

int64_t element_count(Shape shape) {
  int64_t count = 1;
  for (const int64_t size : shape.sizes) count *= size;
  return count;
}

FloatType float_type(int32_t dtype, const char* name) {
  if (dtype == WAVEFIT_BF16) return FloatType::kBf16;
  if (dtype == WAVEFIT_FP16) return FloatType::kFp16;
  if (dtype == WAVEFIT_FP32) return FloatType::kFp32;
  element_bytes(dtype, name);
  fail(WAVEFIT_INVALID_TYPE, name, " is ", dtype_name(dtype), ", but must be bf16, fp16 or fp32");
}

int element_bytes(int32_t dtype, const char* name) {
  if (dtype < 1 || dtype > std::ssize(kDtypes))
    fail(WAVEFIT_INVALID_TYPE, name, " has dtype ", dtype, ", but must have a wavefit_dtype");
  return kDtypes[dtype - 1].bytes;
}

const char* dtype_name(int32_t dtype) { return kDtypes[dtype - 1].name; }

int alignment_of(const void* data) {
  return 1 << std::countr_zero(reinterpret_cast<uintptr_t>(data) | 16U);
}

ByteRange CheckedTensor::bytes() const {
  if (count == 0) return {};
  const auto* first = static_cast<const uint8_t*>(view.data) -
                      (reinterpret_cast<uintptr_t>(view.data) - footprint.begin);
  return {first, first + (footprint.end - footprint.begin)};
}

Footprint footprint(const void* data, int64_t bytes, const char* name) {
  const auto begin = reinterpret_cast<uintptr_t>(data);
  return {name, begin, begin + static_cast<uintptr_t>(bytes)};
}

void require_apart(const Footprint& written, std::span<const Footprint> others) {
  for (const Footprint& other : others) {
    if (max(written.begin, other.begin) < min(written.end, other.end)) {
      refuse(written.name, " overlaps ", other.name, " in memory, but must lie apart from it");
    }
  }
}

void require_all_apart(std::span<const Footprint> written, std::span<const Footprint> read) {
  for (size_t i = 0; i < written.size(); ++i) {
    require_apart(written[i], read);
    require_apart(written[i], written.first(i));
  }
}

CheckedTensor check_tensor(const wavefit_tensor* tensor, const char* name, wavefit_device device,
                           const char* device_owner) {
  const wavefit_tensor& view = required(tensor, name);
  const Shape shape = checked_shape(view.sizes, view.rank, name);
  CheckedTensor checked = {
      view, shape, element_count(shape), element_bytes(view.dtype, name), {name}};
  if (view.device.type != device.type || view.device.index != device.index) {
    refuse(name, " is on ", name_of(view.device), ", but ", device_owner, " is on ",
           name_of(device));
  }
  if (checked.count == 0) return checked;

  const int element = checked.element_bytes;
  if (view.data == nullptr) refuse(name, ".data is null, but its shape is ", shape);
  if (!is_aligned(view.data, element)) {
    refuse(name, ".data is ", view.data, ", but must be aligned to its ", element,
           "-byte elements");
  }
  checked.footprint = footprint(view.data, element, name);
  for (int axis = 0; axis < view.rank; ++axis) {
    int64_t reach = 0;
    if (__builtin_mul_overflow(view.sizes[axis] - 1, view.strides[axis], &reach) ||
        reach > kMaxElements || reach < -kMaxElements) {
      refuse(name, " has strides ", strides_of(checked), ", but may span at most 2^48 elements");
    }
    (reach < 0 ? checked.footprint.begin : checked.footprint.end) +=
        static_cast<uintptr_t>(reach * element);
  }
  return checked;
}

void require_shape(const CheckedTensor& tensor, Shape shape) {
  if (tensor.shape != shape)
    refuse(tensor.footprint.name, " has shape ", tensor.shape, ", but must have shape ", shape);
}

void require_dtype(const CheckedTensor& tensor, int32_t dtype, const char* why) {
  if (tensor.view.dtype == dtype) return;
  fail(WAVEFIT_INVALID_TYPE, tensor.footprint.name, " is ", dtype_name(tensor.view.dtype),
       ", but must be ", dtype_name(dtype), why);
}

void require_contiguous(const CheckedTensor& tensor) {
  int64_t expected = 1;
  for (int axis = tensor.view.rank - 1; axis >= 0 && tensor.count > 0; --axis) {
    if (tensor.view.sizes[axis] > 1 && tensor.view.strides[axis] != expected) {
      refuse(tensor.footprint.name, " has shape ", tensor.shape, " and strides ",
             strides_of(tensor), ", but must be contiguous");
    }
    expected *= tensor.view.sizes[axis];
  }
}

Matrix as_matrix(const CheckedTensor& tensor) {
  const wavefit_tensor& view = tensor.view;
  const int last = view.rank - 1;
  // A stride that is never used is set to the one that kernels like best.
  Matrix matrix = {view.data, round_up(view.sizes[last], 8),
                   view.sizes[last] > 1 ? view.strides[last] : 1};
  int64_t rows = 1;
  for (int axis = last - 1; axis >= 0 && tensor.count > 0; --axis) {
    if (view.sizes[axis] == 1) continue;
    if (rows == 1) matrix.row_stride = view.strides[axis];
    if (view.strides[axis] != rows * matrix.row_stride) {
      refuse(tensor.footprint.name, " has shape ", tensor.shape, " and strides ",
             strides_of(tensor), ", but its rows must be evenly spaced");
    }
    rows *= view.sizes[axis];
  }
  return matrix;
}

void require_distinct_elements(const CheckedTensor& tensor) {
  if (tensor.count == 0) return;
  const wavefit_tensor& view = tensor.view;
  // Each axis must step past all that the axes with shorter steps reach.
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.sizes[axis] == 1) continue;
    const int64_t step = std::abs(view.strides[axis]);
    int64_t reach = 0;
    for (int other = 0; other < view.rank; ++other) {
      if (other != axis && view.sizes[other] > 1 && std::abs(view.strides[other]) <= step)
        reach += (view.sizes[other] - 1) * std::abs(view.strides[other]);
    }
    if (step <= reach) {
      refuse(tensor.footprint.name, " has shape ", tensor.shape, " and strides ",
             strides_of(tensor), ", but its elements must lie apart");
    }
  }
}

void require_eps(float eps) {
  if (!is_finite(eps) || eps < 0) refuse("eps is ", eps, ", but must be finite and not negative");
}

CheckedWorkspace check_workspace(wavefit_buffer workspace, int64_t needed) {
  if (needed == 0) return {nullptr, {"workspace"}};
  const size_t bytes = workspace.data == nullptr ? 0 : workspace.bytes;
  if (std::cmp_less(bytes, needed)) {
    fail(WAVEFIT_SHORT_WORKSPACE, "workspace has ", bytes, " bytes, but this call needs ", needed);
  }
  const Footprint used = footprint(workspace.data, needed, "workspace");
  return {
      static_cast<char*>(workspace.data) + (round_up(used.begin, kWorkspaceAlignment) - used.begin),
      used};
}

}  // namespace wavefit
