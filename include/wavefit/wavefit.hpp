// A thin C++20 layer over wavefit.h: builders for its structs, and exceptions for its statuses.
#pragma once

#if __cplusplus < 202002L
#error "wavefit.hpp needs C++20: link wavefit::cpp, or compile with -std=c++20"
#endif

#include <algorithm>
#include <array>
#include <initializer_list>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "wavefit/wavefit.h"

// The library's own C++ names are hidden. This keeps the two apart in a program that has both.
namespace wavefit::inline v1 {

using Buffer = wavefit_buffer;
using Device = wavefit_device;
using Tensor = wavefit_tensor;
using Weight4bit = wavefit_weight_4bit;
using ScaledWeight = wavefit_scaled_weight;
using Sizes = std::initializer_list<int64_t>;

class Error : public std::runtime_error {
 public:
  Error(wavefit_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  [[nodiscard]] wavefit_status status() const { return status_; }

 private:
  wavefit_status status_;
};

inline void check(wavefit_status status) {
  if (status != WAVEFIT_OK) throw Error(status, wavefit_last_error());
}

namespace detail {

template <class Struct>
Struct sized() {
  Struct value{};
  value.struct_size = sizeof(Struct);
  return value;
}

template <class Struct>
void set_sizes(Struct& target, std::span<const int64_t> sizes) {
  if (sizes.size() > WAVEFIT_MAX_RANK) {
    throw Error(WAVEFIT_INVALID_VALUE,
                "sizes has rank " + std::to_string(sizes.size()) + ", but the limit is 8");
  }
  target.rank = static_cast<int32_t>(sizes.size());
  std::ranges::copy(sizes, target.sizes);
}

}  // namespace detail

constexpr Device cpu() { return {WAVEFIT_CPU, 0}; }
constexpr Device cuda(int32_t index = 0) { return {WAVEFIT_CUDA, index}; }
constexpr Device hip(int32_t index = 0) { return {WAVEFIT_HIP, index}; }

// Zero if the back end is unavailable; wavefit_last_error() then says why.
inline int32_t device_count(wavefit_device_type type) {
  int32_t count = 0;
  const wavefit_status status = wavefit_device_count(type, &count);
  if (status != WAVEFIT_UNAVAILABLE) check(status);
  return count;
}

inline wavefit_device_info describe(Device device) {
  auto info = detail::sized<wavefit_device_info>();
  check(wavefit_describe_device(device, &info));
  return info;
}

inline void init(Device device) { check(wavefit_init(device)); }

// A contiguous, row-major view. Operations write only through their outputs.
inline Tensor tensor(const void* data, wavefit_dtype dtype, std::span<const int64_t> sizes,
                     Device device = cpu()) {
  Tensor view{};
  view.data = const_cast<void*>(data);
  view.dtype = dtype;
  view.device = device;
  detail::set_sizes(view, sizes);
  uint64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.strides[axis] = static_cast<int64_t>(stride);
    stride *= static_cast<uint64_t>(view.sizes[axis]);
  }
  return view;
}

inline Tensor tensor(const void* data, wavefit_dtype dtype, Sizes sizes, Device device = cpu()) {
  return tensor(data, dtype, std::span(sizes), device);
}

struct Format4bit {
  wavefit_code_4bit code = WAVEFIT_NF4;
  int32_t block_size = 64;
  bool nested = true;
};

// A weight with no memory yet: bind some, or set its buffers one by one.
inline Weight4bit weight_4bit(std::span<const int64_t> sizes, Format4bit format = {},
                              Device device = cpu()) {
  auto weight = detail::sized<Weight4bit>();
  weight.code = format.code;
  weight.block_size = format.block_size;
  weight.nested = format.nested ? 1 : 0;
  weight.device = device;
  detail::set_sizes(weight, sizes);
  return weight;
}

inline Weight4bit weight_4bit(Sizes sizes, Format4bit format = {}, Device device = cpu()) {
  return weight_4bit(std::span(sizes), format, device);
}

inline size_t storage_bytes(const Weight4bit& weight) {
  size_t bytes = 0;
  check(wavefit_weight_4bit_bytes(&weight, &bytes));
  return bytes;
}

inline void bind_storage(Weight4bit& weight, Buffer memory) {
  check(wavefit_weight_4bit_bind(&weight, memory));
}

struct Quantize4bitOptions {
  void* stream = nullptr;
  Buffer workspace = {};
};

inline size_t quantize_4bit_workspace(const Tensor& w, const Weight4bit& weight) {
  size_t bytes = 0;
  check(wavefit_quantize_4bit_workspace(&w, &weight, nullptr, &bytes));
  return bytes;
}

inline void quantize_4bit(const Tensor& w, const Weight4bit& weight,
                          const Quantize4bitOptions& options = {}) {
  auto c_options = detail::sized<wavefit_quantize_4bit_options>();
  c_options.stream = options.stream;
  c_options.workspace = options.workspace;
  check(wavefit_quantize_4bit(&w, &weight, &c_options));
}

struct Dequantize4bitOptions {
  void* stream = nullptr;
};

inline void dequantize_4bit(const Weight4bit& weight, const Tensor& out,
                            const Dequantize4bitOptions& options = {}) {
  auto c_options = detail::sized<wavefit_dequantize_4bit_options>();
  c_options.stream = options.stream;
  check(wavefit_dequantize_4bit(&weight, &out, &c_options));
}

struct PackedFormat {
  wavefit_code_4bit code = WAVEFIT_PACKED_INT4;
  int32_t group_size = 0;  // 0 is the format's own for MXFP4 and NVFP4, and all of K for integers
  wavefit_dtype scale_dtype = WAVEFIT_FP16;  // of integers
  bool has_zeros = false;
  bool has_order = false;
};

// A packed weight of [N, K] or [G, N, K], with no memory yet: bind some, and then pack it.
inline Weight4bit packed_weight(std::span<const int64_t> sizes, PackedFormat format,
                                Device device = cpu()) {
  if (format.group_size == 0) {
    const int64_t k = sizes.empty() ? 1 : std::clamp<int64_t>(sizes.back(), 1, INT32_MAX);
    format.group_size = format.code == WAVEFIT_PACKED_MXFP4   ? 32
                        : format.code == WAVEFIT_PACKED_NVFP4 ? 16
                                                              : static_cast<int32_t>(k);
  }
  Weight4bit weight = weight_4bit(sizes, {format.code, format.group_size, false}, device);
  weight.scale_dtype = format.scale_dtype;
  weight.has_zeros = format.has_zeros ? 1 : 0;
  weight.has_order = format.has_order ? 1 : 0;
  return weight;
}

inline Weight4bit packed_weight(Sizes sizes, PackedFormat format, Device device = cpu()) {
  return packed_weight(std::span(sizes), format, device);
}

// wavefit_plain_weight gives each one's type and shape.
struct PlainParts {
  const Tensor* codes = nullptr;
  const Tensor* scales = nullptr;
  const Tensor* zeros = nullptr;
  const Tensor* global_scales = nullptr;
  const Tensor* order = nullptr;
  bool nibbles = false;
};

struct PackOptions {
  void* stream = nullptr;
};

namespace detail {

inline wavefit_plain_weight to_c(const PlainParts& parts) {
  return {sizeof(wavefit_plain_weight), parts.codes, parts.scales,          parts.zeros,
          parts.global_scales,          parts.order, parts.nibbles ? 1 : 0, 0};
}

inline wavefit_pack_options to_c(const PackOptions& options) {
  return {sizeof(wavefit_pack_options), options.stream};
}

}  // namespace detail

inline void pack(const PlainParts& parts, const Weight4bit& weight,
                 const PackOptions& options = {}) {
  const auto c_parts = detail::to_c(parts);
  const auto c_options = detail::to_c(options);
  check(wavefit_pack(&c_parts, &weight, &c_options));
}

// Fills those parts that are not null.
inline void unpack(const Weight4bit& weight, const PlainParts& parts,
                   const PackOptions& options = {}) {
  const auto c_parts = detail::to_c(parts);
  const auto c_options = detail::to_c(options);
  check(wavefit_unpack(&weight, &c_parts, &c_options));
}

// Fills `shard` with the part of `weight` that starts at `first`.
inline void cut_shard(const Weight4bit& weight, std::span<const int64_t> first,
                      const Weight4bit& shard, const PackOptions& options = {}) {
  if (std::ssize(first) != weight.rank) {
    throw Error(WAVEFIT_INVALID_VALUE, "first has " + std::to_string(first.size()) +
                                           " entries, but the weight has " +
                                           std::to_string(weight.rank) + " axes");
  }
  const auto c_options = detail::to_c(options);
  check(wavefit_cut_shard(&weight, first.data(), &shard, &c_options));
}

inline void cut_shard(const Weight4bit& weight, Sizes first, const Weight4bit& shard,
                      const PackOptions& options = {}) {
  cut_shard(weight, std::span(first), shard, options);
}

struct Gemm4bitOptions {
  const Tensor* bias = nullptr;
  void* stream = nullptr;
  Buffer workspace = {};
  bool transpose = true;
  bool batch_invariant = false;
  bool accumulate = false;
};

namespace detail {

inline wavefit_gemm_4bit_options to_c(const Gemm4bitOptions& options) {
  auto c_options = sized<wavefit_gemm_4bit_options>();
  c_options.stream = options.stream;
  c_options.workspace = options.workspace;
  c_options.untransposed = options.transpose ? 0 : 1;
  c_options.batch_invariant = options.batch_invariant ? 1 : 0;
  c_options.accumulate = options.accumulate ? 1 : 0;
  return c_options;
}

}  // namespace detail

inline size_t gemm_4bit_workspace(const Tensor& a, const Weight4bit& weight, const Tensor& out,
                                  const Gemm4bitOptions& options = {}) {
  const auto c_options = detail::to_c(options);
  size_t bytes = 0;
  check(wavefit_gemm_4bit_workspace(&a, &weight, options.bias, &out, &c_options, &bytes));
  return bytes;
}

inline void gemm_4bit(const Tensor& a, const Weight4bit& weight, const Tensor& out,
                      const Gemm4bitOptions& options = {}) {
  const auto c_options = detail::to_c(options);
  check(wavefit_gemm_4bit(&a, &weight, options.bias, &out, &c_options));
}

// The same memory with its last two axes swapped, such as a weight of [N, K] to use as `b`.
inline Tensor transposed(Tensor view) {
  if (view.rank < 2 || view.rank > WAVEFIT_MAX_RANK) {
    throw Error(WAVEFIT_INVALID_VALUE,
                "view has rank " + std::to_string(view.rank) + ", but must have 2 to 8 axes");
  }
  std::swap(view.sizes[view.rank - 2], view.sizes[view.rank - 1]);
  std::swap(view.strides[view.rank - 2], view.strides[view.rank - 1]);
  return view;
}

struct GemmOptions {
  const Tensor* bias = nullptr;
  void* stream = nullptr;
  Buffer workspace = {};
  bool accumulate = false;
  bool batch_invariant = false;
  bool always_check = false;
};

struct GroupedGemmOptions {
  const Tensor* offs = nullptr;
  const Tensor* bias = nullptr;
  void* stream = nullptr;
  Buffer workspace = {};
  bool accumulate = false;
  bool batch_invariant = false;
  bool always_check = false;
  bool transpose = true;  // of 4-bit experts
};

struct GemmListOptions {
  std::span<const Tensor> bias = {};  // NOLINT(readability-redundant-member-init)
  void* stream = nullptr;
  Buffer workspace = {};
  bool accumulate = false;
  bool batch_invariant = false;
  bool always_check = false;
};

namespace detail {

template <class Struct, class Options>
Struct product_options(const Options& options) {
  auto c_options = sized<Struct>();
  c_options.stream = options.stream;
  c_options.workspace = options.workspace;
  c_options.accumulate = options.accumulate ? 1 : 0;
  c_options.batch_invariant = options.batch_invariant ? 1 : 0;
  c_options.always_check = options.always_check ? 1 : 0;
  if constexpr (requires { options.transpose; }) c_options.untransposed = options.transpose ? 0 : 1;
  if constexpr (requires { options.fast_accum; }) c_options.fast_accum = options.fast_accum ? 1 : 0;
  return c_options;
}

// Gives the list's bias, or null.
inline const Tensor* check_list(std::span<const Tensor> a, std::span<const Tensor> b,
                                std::span<const Tensor> out, std::span<const Tensor> bias) {
  const auto require = [&](std::span<const Tensor> list, const char* name) {
    if (list.size() == a.size()) return;
    throw Error(WAVEFIT_INVALID_VALUE, name + (" has " + std::to_string(list.size())) +
                                           " entries, but a has " + std::to_string(a.size()));
  };
  require(b, "b");
  require(out, "out");
  if (bias.empty()) return nullptr;
  require(bias, "bias");
  return bias.data();
}

}  // namespace detail

inline size_t gemm_workspace(const Tensor& a, const Tensor& b, const Tensor& out,
                             const GemmOptions& options = {}) {
  const auto c_options = detail::product_options<wavefit_gemm_options>(options);
  size_t bytes = 0;
  check(wavefit_gemm_workspace(&a, &b, options.bias, &out, &c_options, &bytes));
  return bytes;
}

inline void gemm(const Tensor& a, const Tensor& b, const Tensor& out,
                 const GemmOptions& options = {}) {
  const auto c_options = detail::product_options<wavefit_gemm_options>(options);
  check(wavefit_gemm(&a, &b, options.bias, &out, &c_options));
}

inline size_t grouped_gemm_workspace(const Tensor& a, const Tensor& b, const Tensor& out,
                                     const GroupedGemmOptions& options = {}) {
  const auto c_options = detail::product_options<wavefit_grouped_gemm_options>(options);
  size_t bytes = 0;
  check(
      wavefit_grouped_gemm_workspace(&a, &b, options.offs, options.bias, &out, &c_options, &bytes));
  return bytes;
}

inline void grouped_gemm(const Tensor& a, const Tensor& b, const Tensor& out,
                         const GroupedGemmOptions& options = {}) {
  const auto c_options = detail::product_options<wavefit_grouped_gemm_options>(options);
  check(wavefit_grouped_gemm(&a, &b, options.offs, options.bias, &out, &c_options));
}

inline size_t grouped_gemm_workspace(const Tensor& a, const Weight4bit& b, const Tensor& out,
                                     const GroupedGemmOptions& options = {}) {
  const auto c_options = detail::product_options<wavefit_grouped_gemm_options>(options);
  size_t bytes = 0;
  check(wavefit_grouped_gemm_4bit_workspace(&a, &b, options.offs, options.bias, &out, &c_options,
                                            &bytes));
  return bytes;
}

inline void grouped_gemm(const Tensor& a, const Weight4bit& b, const Tensor& out,
                         const GroupedGemmOptions& options = {}) {
  const auto c_options = detail::product_options<wavefit_grouped_gemm_options>(options);
  check(wavefit_grouped_gemm_4bit(&a, &b, options.offs, options.bias, &out, &c_options));
}

inline size_t gemm_list_workspace(std::span<const Tensor> a, std::span<const Tensor> b,
                                  std::span<const Tensor> out,
                                  const GemmListOptions& options = {}) {
  const Tensor* bias = detail::check_list(a, b, out, options.bias);
  const auto c_options = detail::product_options<wavefit_gemm_options>(options);
  size_t bytes = 0;
  check(wavefit_gemm_list_workspace(a.size(), a.data(), b.data(), bias, out.data(), &c_options,
                                    &bytes));
  return bytes;
}

inline void gemm_list(std::span<const Tensor> a, std::span<const Tensor> b,
                      std::span<const Tensor> out, const GemmListOptions& options = {}) {
  const Tensor* bias = detail::check_list(a, b, out, options.bias);
  const auto c_options = detail::product_options<wavefit_gemm_options>(options);
  check(wavefit_gemm_list(a.size(), a.data(), b.data(), bias, out.data(), &c_options));
}

inline wavefit_dtype fp8_dtype(const char* arch = nullptr) {
  int32_t dtype = 0;
  check(wavefit_fp8_dtype(arch, &dtype));
  return static_cast<wavefit_dtype>(dtype);
}

inline ScaledWeight plain_weight(const Tensor& w) {
  auto weight = detail::sized<ScaledWeight>();
  weight.tensor = w;
  return weight;
}

inline size_t preshuffled_bytes(const Tensor& w) {
  size_t bytes = 0;
  check(wavefit_preshuffled_bytes(&w, &bytes));
  return bytes;
}

// Adopts `memory`, which holds a preshuffled weight with the sizes, type and device of `w`.
inline ScaledWeight preshuffled_weight(const Tensor& w, Buffer memory) {
  ScaledWeight weight = plain_weight(w);
  weight.tensor.data = memory.data;
  weight.bytes = memory.bytes;
  weight.layout = WAVEFIT_PRESHUFFLED_V1;
  return weight;
}

struct ConvertOptions {
  void* stream = nullptr;
};

namespace detail {

inline wavefit_convert_options to_c(const ConvertOptions& options) {
  return {sizeof(wavefit_convert_options), options.stream};
}

}  // namespace detail

// `memory` starts on 16 bytes, and has preshuffled_bytes(w).
inline ScaledWeight preshuffle(const Tensor& w, Buffer memory, const ConvertOptions& options = {}) {
  const ScaledWeight weight = preshuffled_weight(w, memory);
  const auto c_options = detail::to_c(options);
  check(wavefit_preshuffle(&w, &weight, &c_options));
  return weight;
}

inline void unshuffle(const ScaledWeight& weight, const Tensor& out,
                      const ConvertOptions& options = {}) {
  const auto c_options = detail::to_c(options);
  check(wavefit_unshuffle(&weight, &out, &c_options));
}

inline void to_fnuz(const Tensor& w, const Tensor& scales, const Tensor& out,
                    const Tensor& out_scales, const ConvertOptions& options = {}) {
  const auto c_options = detail::to_c(options);
  check(wavefit_to_fnuz(&w, &scales, &out, &out_scales, &c_options));
}

struct ScaledGemmOptions {
  const Tensor* scale_a = nullptr;
  const Tensor* scale_b = nullptr;
  const Tensor* bias = nullptr;
  void* stream = nullptr;
  Buffer workspace = {};
  bool accumulate = false;
  bool batch_invariant = false;
  bool always_check = false;
  bool fast_accum = false;
};

inline size_t scaled_gemm_workspace(const Tensor& a, const ScaledWeight& weight, const Tensor& out,
                                    const ScaledGemmOptions& options = {}) {
  const auto c_options = detail::product_options<wavefit_scaled_gemm_options>(options);
  size_t bytes = 0;
  check(wavefit_scaled_gemm_workspace(&a, &weight, options.scale_a, options.scale_b, options.bias,
                                      &out, &c_options, &bytes));
  return bytes;
}

inline void scaled_gemm(const Tensor& a, const ScaledWeight& weight, const Tensor& out,
                        const ScaledGemmOptions& options = {}) {
  const auto c_options = detail::product_options<wavefit_scaled_gemm_options>(options);
  check(wavefit_scaled_gemm(&a, &weight, options.scale_a, options.scale_b, options.bias, &out,
                            &c_options));
}

inline size_t grouped_scaled_gemm_workspace(const Tensor& a, const ScaledWeight& weight,
                                            const Tensor* offs, const Tensor& out,
                                            const ScaledGemmOptions& options = {}) {
  const auto c_options = detail::product_options<wavefit_scaled_gemm_options>(options);
  size_t bytes = 0;
  check(wavefit_grouped_scaled_gemm_workspace(&a, &weight, options.scale_a, options.scale_b, offs,
                                              options.bias, &out, &c_options, &bytes));
  return bytes;
}

inline void grouped_scaled_gemm(const Tensor& a, const ScaledWeight& weight, const Tensor* offs,
                                const Tensor& out, const ScaledGemmOptions& options = {}) {
  const auto c_options = detail::product_options<wavefit_scaled_gemm_options>(options);
  check(wavefit_grouped_scaled_gemm(&a, &weight, options.scale_a, options.scale_b, offs,
                                    options.bias, &out, &c_options));
}

// These quantise `a` first. `options.scale_a` is then null, or a static scale.
inline size_t gemm_8bit_workspace(const Tensor& a, const ScaledWeight& weight, const Tensor& out,
                                  const ScaledGemmOptions& options = {}) {
  const auto c_options = detail::product_options<wavefit_scaled_gemm_options>(options);
  size_t bytes = 0;
  check(wavefit_gemm_8bit_workspace(&a, &weight, options.scale_a, options.scale_b, options.bias,
                                    &out, &c_options, &bytes));
  return bytes;
}

inline void gemm_8bit(const Tensor& a, const ScaledWeight& weight, const Tensor& out,
                      const ScaledGemmOptions& options = {}) {
  const auto c_options = detail::product_options<wavefit_scaled_gemm_options>(options);
  check(wavefit_gemm_8bit(&a, &weight, options.scale_a, options.scale_b, options.bias, &out,
                          &c_options));
}

inline size_t grouped_gemm_8bit_workspace(const Tensor& a, const ScaledWeight& weight,
                                          const Tensor* offs, const Tensor& out,
                                          const ScaledGemmOptions& options = {}) {
  const auto c_options = detail::product_options<wavefit_scaled_gemm_options>(options);
  size_t bytes = 0;
  check(wavefit_grouped_gemm_8bit_workspace(&a, &weight, options.scale_a, options.scale_b, offs,
                                            options.bias, &out, &c_options, &bytes));
  return bytes;
}

inline void grouped_gemm_8bit(const Tensor& a, const ScaledWeight& weight, const Tensor* offs,
                              const Tensor& out, const ScaledGemmOptions& options = {}) {
  const auto c_options = detail::product_options<wavefit_scaled_gemm_options>(options);
  check(wavefit_grouped_gemm_8bit(&a, &weight, options.scale_a, options.scale_b, offs, options.bias,
                                  &out, &c_options));
}

struct TransposeOptions {
  // Empty swaps the last two axes. The initialiser spares callers who omit it a warning.
  std::span<const int32_t> perm = {};  // NOLINT(readability-redundant-member-init)
  void* stream = nullptr;
  int32_t bits = 0;
  bool low_nibble_first = false;
};

inline void transpose(const Tensor& x, const Tensor& out, const TransposeOptions& options = {}) {
  if (!options.perm.empty() && std::ssize(options.perm) != x.rank) {
    throw Error(WAVEFIT_INVALID_VALUE, "perm has " + std::to_string(options.perm.size()) +
                                           " entries, but x has " + std::to_string(x.rank) +
                                           " axes");
  }
  auto c_options = detail::sized<wavefit_transpose_options>();
  c_options.stream = options.stream;
  c_options.bits = options.bits;
  c_options.low_nibble_first = options.low_nibble_first ? 1 : 0;
  check(wavefit_transpose(&x, options.perm.empty() ? nullptr : options.perm.data(), &out,
                          &c_options));
}

struct CastTransposeOptions {
  void* stream = nullptr;
};

inline void cast_transpose(const Tensor& x, const Tensor& scale, const Tensor& y, const Tensor& y_t,
                           const Tensor& amax, const CastTransposeOptions& options = {}) {
  auto c_options = detail::sized<wavefit_cast_transpose_options>();
  c_options.stream = options.stream;
  check(wavefit_cast_transpose(&x, &scale, &y, &y_t, &amax, &c_options));
}

struct Quantize8bitOptions {
  void* stream = nullptr;
  Buffer workspace = {};
};

inline size_t quantize_8bit_workspace(const Tensor& a, wavefit_scaling scaling, const Tensor& out,
                                      const Tensor& scales) {
  size_t bytes = 0;
  check(wavefit_quantize_8bit_workspace(&a, scaling, &out, &scales, nullptr, &bytes));
  return bytes;
}

inline void quantize_8bit(const Tensor& a, wavefit_scaling scaling, const Tensor& out,
                          const Tensor& scales, const Quantize8bitOptions& options = {}) {
  auto c_options = detail::sized<wavefit_quantize_8bit_options>();
  c_options.stream = options.stream;
  c_options.workspace = options.workspace;
  check(wavefit_quantize_8bit(&a, scaling, &out, &scales, &c_options));
}

struct MergedGemmOptions {
  std::array<const Tensor*, WAVEFIT_MAX_MERGED> biases = {};
  wavefit_activation activation = WAVEFIT_NO_ACTIVATION;
  void* stream = nullptr;
  Buffer workspace = {};
};

struct RowOptions {
  const Tensor* scales = nullptr;  // with these, `out` is quantised
  void* stream = nullptr;
  Buffer prefetch = {};
};

// wavefit_attention_options says what each means.
struct AttentionOptions {
  const Tensor* starts = nullptr;
  const Tensor* cos = nullptr;
  const Tensor* sin = nullptr;
  const Tensor* q_norm = nullptr;
  const Tensor* k_norm = nullptr;
  float eps = 1e-6F;
  float scale = 0;
  int32_t window = 0;
  void* stream = nullptr;
  Buffer workspace = {};
  Buffer prefetch = {};
};

using Weights4bit = std::initializer_list<const Weight4bit*>;

namespace detail {

inline wavefit_merged_gemm_options to_c(const MergedGemmOptions& options) {
  return {sizeof(wavefit_merged_gemm_options), options.stream, options.workspace,
          options.activation, 0};
}

inline wavefit_row_options to_c(const RowOptions& options) {
  return {sizeof(wavefit_row_options), options.stream, options.prefetch};
}

inline wavefit_attention_options to_c(const AttentionOptions& options) {
  return {sizeof(wavefit_attention_options),
          options.stream,
          options.workspace,
          options.prefetch,
          options.starts,
          options.cos,
          options.sin,
          options.q_norm,
          options.k_norm,
          options.eps,
          options.scale,
          options.window,
          0};
}

}  // namespace detail

inline size_t merged_gemm_4bit_workspace(const Tensor& a, Weights4bit weights, const Tensor& out,
                                         const MergedGemmOptions& options = {}) {
  const auto c_options = detail::to_c(options);
  size_t bytes = 0;
  check(wavefit_merged_gemm_4bit_workspace(&a, weights.size(), weights.begin(),
                                           options.biases.data(), &out, &c_options, &bytes));
  return bytes;
}

inline void merged_gemm_4bit(const Tensor& a, Weights4bit weights, const Tensor& out,
                             const MergedGemmOptions& options = {}) {
  const auto c_options = detail::to_c(options);
  check(wavefit_merged_gemm_4bit(&a, weights.size(), weights.begin(), options.biases.data(), &out,
                                 &c_options));
}

inline void rms_norm(const Tensor& x, const Tensor& weight, float eps, const Tensor& out,
                     const RowOptions& options = {}) {
  const auto c_options = detail::to_c(options);
  check(wavefit_rms_norm(&x, &weight, eps, &out, options.scales, &c_options));
}

inline void swiglu(const Tensor& gate, const Tensor& up, const Tensor& out,
                   const RowOptions& options = {}) {
  const auto c_options = detail::to_c(options);
  check(wavefit_swiglu(&gate, &up, &out, options.scales, &c_options));
}

inline size_t decode_attention_workspace(const Tensor& q, const Tensor& k, const Tensor& v,
                                         const Tensor& k_cache, const Tensor& v_cache,
                                         const Tensor& positions, const Tensor& out,
                                         const AttentionOptions& options = {}) {
  const auto c_options = detail::to_c(options);
  size_t bytes = 0;
  check(wavefit_decode_attention_workspace(&q, &k, &v, &k_cache, &v_cache, &positions, &out,
                                           &c_options, &bytes));
  return bytes;
}

inline void decode_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                             const Tensor& k_cache, const Tensor& v_cache, const Tensor& positions,
                             const Tensor& out, const AttentionOptions& options = {}) {
  const auto c_options = detail::to_c(options);
  check(wavefit_decode_attention(&q, &k, &v, &k_cache, &v_cache, &positions, &out, &c_options));
}

// A weight of [E, N, K]. wavefit_experts says what each means.
struct Experts {
  const Weight4bit* quantized = nullptr;
  const ScaledWeight* values = nullptr;
  const Tensor* scale = nullptr;
  const Tensor* bias = nullptr;
  const Tensor* gate = nullptr;
};

// What the forward and the backward pass both take: see wavefit_moe and its options.
struct ExpertLayer {
  Tensor x;
  Tensor indices;
  Tensor weights;
  Experts up;
  Experts down;
  const Tensor* saved = nullptr;
  wavefit_activation activation = WAVEFIT_SWIGLU;
  bool interleaved = false;
  float alpha = 0;
  float limit = 0;
  bool batch_invariant = false;
};

struct MoeOptions {
  void* stream = nullptr;
  Buffer workspace = {};
};

struct MoeGradients {
  const Tensor* x = nullptr;
  const Tensor* weights = nullptr;
  const Tensor* up = nullptr;
  const Tensor* up_bias = nullptr;
  const Tensor* down = nullptr;
  const Tensor* down_bias = nullptr;
  const Tensor* gate = nullptr;
  const Tensor* down_outputs = nullptr;
  const Tensor* down_inputs = nullptr;
  const Tensor* offsets = nullptr;
};

namespace detail {

inline wavefit_experts to_c(const Experts& own) {
  return {sizeof(wavefit_experts), own.quantized, own.values, own.scale, own.bias, own.gate};
}

inline wavefit_moe_options to_c(const ExpertLayer& layer, const MoeOptions& options) {
  return {sizeof(wavefit_moe_options),
          options.stream,
          options.workspace,
          layer.activation,
          layer.interleaved ? 1 : 0,
          layer.alpha,
          layer.limit,
          layer.batch_invariant ? 1 : 0,
          0};
}

inline wavefit_moe_gradients to_c(const MoeGradients& own) {
  return {sizeof(wavefit_moe_gradients),
          own.x,
          own.weights,
          own.up,
          own.up_bias,
          own.down,
          own.down_bias,
          own.gate,
          own.down_outputs,
          own.down_inputs,
          own.offsets};
}

template <class Function, class... Rest>
void call_with(Function function, const ExpertLayer& layer, Rest... rest) {
  const wavefit_experts up = to_c(layer.up);
  const wavefit_experts down = to_c(layer.down);
  check(function(&layer.x, &layer.indices, &layer.weights, &up, &down, layer.saved, rest...));
}

}  // namespace detail

inline size_t moe_workspace(const ExpertLayer& layer, const Tensor& out) {
  const auto c_options = detail::to_c(layer, {});
  size_t bytes = 0;
  detail::call_with(wavefit_moe_workspace, layer, &out, &c_options, &bytes);
  return bytes;
}

inline void moe(const ExpertLayer& layer, const Tensor& out, const MoeOptions& options) {
  const auto c_options = detail::to_c(layer, options);
  detail::call_with(wavefit_moe, layer, &out, &c_options);
}

inline size_t moe_backward_workspace(const ExpertLayer& layer, const Tensor& grad_out,
                                     const MoeGradients& gradients) {
  const auto c_options = detail::to_c(layer, {});
  const auto wanted = detail::to_c(gradients);
  size_t bytes = 0;
  detail::call_with(wavefit_moe_backward_workspace, layer, &grad_out, &wanted, &c_options, &bytes);
  return bytes;
}

inline void moe_backward(const ExpertLayer& layer, const Tensor& grad_out,
                         const MoeGradients& gradients, const MoeOptions& options) {
  const auto c_options = detail::to_c(layer, options);
  const auto wanted = detail::to_c(gradients);
  detail::call_with(wavefit_moe_backward, layer, &grad_out, &wanted, &c_options);
}

// While it lives, this thread's calls on CPU operands run `target`'s kernels in the simulator.
class Simulation {
 public:
  explicit Simulation(const char* target) {
    check(wavefit_simulation_create(target, &own_));
    wavefit_simulation* outer = wavefit_simulation_select(own_);
    if (open_->empty()) open_->push_back(outer);
    open_->push_back(own_);
  }
  Simulation(const Simulation&) = delete;
  Simulation& operator=(const Simulation&) = delete;
  ~Simulation() {
    std::erase(*open_, own_);
    if (open_ == of_this_thread()) wavefit_simulation_select(open_->back());
    if (open_->size() == 1) open_->clear();
    wavefit_simulation_destroy(own_);
  }

  [[nodiscard]] const wavefit_report& report() const {
    const wavefit_report* totals = nullptr;
    check(wavefit_simulation_report(own_, &totals));
    return *totals;
  }

 private:
  // What was selected at first, and then the open simulations, which may end in any order.
  using Stack = std::vector<wavefit_simulation*>;

  static const std::shared_ptr<Stack>& of_this_thread() {
    thread_local const auto stack = std::make_shared<Stack>();
    return stack;
  }

  wavefit_simulation* own_ = nullptr;
  std::shared_ptr<Stack> open_ = of_this_thread();
};

inline wavefit_problem problem(const char* op, Sizes sizes, wavefit_dtype dtype) {
  auto result = detail::sized<wavefit_problem>();
  result.op = op;
  result.dtype = dtype;
  detail::set_sizes(result, sizes);
  return result;
}

using Plan = std::shared_ptr<const wavefit_plan>;

inline Plan plan(const wavefit_problem& problem, const char* arch = nullptr) {
  const wavefit_plan* result = nullptr;
  check(wavefit_plan_create(&problem, arch, &result));
  return {result, wavefit_plan_destroy};
}

}  // namespace wavefit::inline v1
