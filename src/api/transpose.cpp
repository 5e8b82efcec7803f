#include "api/transpose.h"

#include <numeric>

#include "api/boundary.h"
#include "api/explain.h"
#include "backends/devices.h"
#include "ops/transpose/launch.h"

namespace wavefit {
namespace {

using Axes = std::array<int64_t, WAVEFIT_MAX_RANK>;

Axes checked_perm(const int32_t* given, Shape shape) {
  const size_t rank = shape.sizes.size();
  Axes axes{};
  std::iota(axes.begin(), axes.end(), 0);
  if (given == nullptr) {
    if (rank < 2)
      refuse("x has shape ", shape, ", but needs two axes to swap when there is no perm");
    std::swap(axes[rank - 2], axes[rank - 1]);
    return axes;
  }
  Axes perm{};
  std::copy_n(given, rank, perm.begin());
  if (!std::is_permutation(perm.begin(), perm.begin() + rank, axes.begin())) {
    refuse("perm is ", Shape{{perm.data(), rank}}, ", but must name each of the ", rank,
           " axes of x once");
  }
  return perm;
}

void transpose(const wavefit_tensor* x_view, const int32_t* perm, const wavefit_tensor* out_view,
               const wavefit_transpose_options& options) {
  const wavefit_device device = required(x_view, "x").device;
  const CheckedTensor x = check_tensor(x_view, "x", device, "x");
  const CheckedTensor out = check_tensor(out_view, "out", device, "x");
  const CheckedTranspose checked =
      check_transpose({x.shape, x.view.strides, perm, x.element_bytes, options.bits,
                       alignment_of(x.view.data), alignment_of(out.view.data)});
  require_shape(out, {{checked.out_sizes.data(), x.shape.sizes.size()}});
  require_dtype(out, x.view.dtype, " like x");
  require_contiguous(out);
  require_apart(out.footprint, {&x.footprint, 1});

  Gpu* gpu = find_gpu(device);
  const Permutation& permutation = checked.permutation;
  if (logging_plans())
    log_plan("transpose", x.shape, x.view.dtype, arch_of(gpu),
             explain_transpose(permutation, arch_of(gpu)));
  const TransposeOperands operands = {static_cast<const uint8_t*>(x.view.data),
                                      static_cast<uint8_t*>(out.view.data), x.bytes(),
                                      options.low_nibble_first == 0};
  wavefit::transpose(gpu, permutation, operands,
                     {options.stream, {&x.footprint, 1}, {&out.footprint, 1}});
}

}  // namespace

CheckedTranspose check_transpose(const TransposeRequest& request) {
  const size_t rank = request.shape.sizes.size();
  const Axes perm = checked_perm(request.perm, request.shape);
  if (element_count(request.shape) > kMaxTransposeElements)
    refuse("x has shape ", request.shape, ", but the limit is 2^38 elements");
  const int own_bits = 8 * request.element_bytes;
  const bool nibbles = request.bits == 4 && own_bits == 8 && rank > 0;
  if (request.bits != 0 && request.bits != own_bits && !nibbles) {
    refuse("bits is ", request.bits, ", but must be the ", own_bits,
           " of x's elements, or 4 for an array of bytes");
  }
  if (nibbles && element_count(request.shape) > 0 && request.shape.sizes.back() > 1 &&
      request.strides[rank - 1] != 1) {
    refuse("x has a last stride of ", request.strides[rank - 1], ", but with 4 bits it must be 1");
  }

  Axes sizes{};
  Axes strides{};
  for (size_t i = 0; i < rank; ++i) {
    const auto axis = static_cast<size_t>(perm[i]);
    sizes[i] = request.shape.sizes[axis];
    strides[i] = sizes[i] > 1 ? request.strides[axis] * (nibbles ? 2 : 1) : 0;
    if (nibbles && axis == rank - 1) {
      sizes[i] *= 2;
      strides[i] = 1;
    }
  }
  CheckedTranspose checked = {{}, sizes};
  if (nibbles) {
    if (sizes[rank - 1] % 2 != 0) {
      refuse("axis ", perm[rank - 1], " of x has size ", sizes[rank - 1],
             ", but with 4 bits the axis that goes last must be even");
    }
    checked.out_sizes[rank - 1] /= 2;
  }
  checked.permutation =
      simplify({sizes.data(), rank}, {strides.data(), rank}, nibbles ? 4 : own_bits,
               request.in_alignment, request.out_alignment);
  return checked;
}

}  // namespace wavefit

using namespace wavefit;

wavefit_status wavefit_transpose(const wavefit_tensor* x, const int32_t* perm,
                                 const wavefit_tensor* out,
                                 const wavefit_transpose_options* options) {
  return guarded([&] { transpose(x, perm, out, read_options(options)); });
}
