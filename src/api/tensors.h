// Checks that every operation makes of its tensors. `name` is the argument's, for messages.
#pragma once

#include <array>
#include <cstdint>
#include <ostream>
#include <span>

#include "backends/plan.h"
#include "core/footprint.h"
#include "core/matrix.h"
#include "wavefit/wavefit.h"

namespace wavefit {

struct Shape {
  std::span<const int64_t> sizes;

  bool operator==(const Shape& other) const;
};

std::ostream& operator<<(std::ostream& stream, Shape shape);

// Refuses a rank outside 0 to 8, a negative size, and more than 2^48 elements.
Shape checked_shape(const int64_t* sizes, int32_t rank, const char* name);
int64_t element_count(Shape shape);

FloatType float_type(int32_t dtype, const char* name);
int element_bytes(int32_t dtype, const char* name);
const char* dtype_name(int32_t dtype);

// The largest power of two, up to 16, that divides the address.
int alignment_of(const void* data);

Footprint footprint(const void* data, int64_t bytes, const char* name);
void require_apart(const Footprint& written, std::span<const Footprint> others);

// Each of `written` must lie apart from the others and from all of `read`.
void require_all_apart(std::span<const Footprint> written, std::span<const Footprint> read);

struct CheckedTensor {
  const wavefit_tensor& view;
  Shape shape;
  int64_t count;
  int element_bytes;
  Footprint footprint;

  [[nodiscard]] FloatType float_type() const {
    return wavefit::float_type(view.dtype, footprint.name);
  }
  [[nodiscard]] ByteRange bytes() const;
};

// The tensor must be on `device`, which is that of the argument `device_owner`.
CheckedTensor check_tensor(const wavefit_tensor* tensor, const char* name, wavefit_device device,
                           const char* device_owner);

void require_shape(const CheckedTensor& tensor, Shape shape);

// `why` ends the message.
void require_dtype(const CheckedTensor& tensor, int32_t dtype, const char* why);
void require_contiguous(const CheckedTensor& tensor);

// Joins all axes but the last into rows. Refuses if no single stride reaches them all.
Matrix as_matrix(const CheckedTensor& tensor);
void require_distinct_elements(const CheckedTensor& tensor);

// Of an RMSNorm.
void require_eps(float eps);

// The aligned start of a workspace that is large enough, and its footprint.
struct CheckedWorkspace {
  void* data;
  Footprint footprint;
};

CheckedWorkspace check_workspace(wavefit_buffer workspace, int64_t needed);

}  // namespace wavefit
