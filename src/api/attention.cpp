// Attention for one new token.
#include <cmath>

#include "api/matmul_checks.h"
#include "api/workspace_query.h"
#include "backends/devices.h"
#include "ops/attention/launch.h"

namespace wavefit {
namespace {

struct AttentionArguments {
  const wavefit_tensor* q;
  const wavefit_tensor* k;
  const wavefit_tensor* v;
  const wavefit_tensor* k_cache;
  const wavefit_tensor* v_cache;
  const wavefit_tensor* positions;
  const wavefit_tensor* out;
};

// One call, checked and planned.
class AttentionCall {
 public:
  AttentionCall(const AttentionArguments& given, const wavefit_attention_options& options)
      : options_(options), device_(required(given.q, "q").device), dtype_(given.q->dtype) {
    const CheckedTensor q = check_tensor(given.q, "q", device_, "q");
    const CheckedTensor keys = check_tensor(given.k_cache, "k_cache", device_, "q");
    take_sizes(q, keys);
    const int64_t batch = p_.batch;
    const int64_t size = p_.head_size;
    p_.q = as_stack(input(given.q, "q", {batch, p_.heads, size}));
    p_.k = as_stack(input(given.k, "k", {batch, p_.kv_heads, size}));
    p_.v = as_stack(input(given.v, "v", {batch, p_.kv_heads, size}));
    p_.out = as_stack(output(given.out, "out", {batch, p_.heads, size}));
    p_.k_cache = take_cache(given.k_cache, "k_cache");
    p_.v_cache = take_cache(given.v_cache, "v_cache");
    p_.positions = take_integers(given.positions, "positions");
    if (options.starts != nullptr) p_.starts = take_integers(options.starts, "starts");
    if (options.cos != nullptr || options.sin != nullptr) {
      if (size % 2 != 0) refuse("the head size is ", size, ", but cos and sin need an even one");
      p_.cos = as_matrix(input(options.cos, "cos", {batch, size}));
      p_.sin = as_matrix(input(options.sin, "sin", {batch, size}));
    }
    if (options.q_norm != nullptr) p_.q_norm = as_matrix(input(options.q_norm, "q_norm", {size}));
    if (options.k_norm != nullptr) p_.k_norm = as_matrix(input(options.k_norm, "k_norm", {size}));
    require_eps(p_.eps = options.eps);
    if (!std::isfinite(options.scale)) refuse("scale is ", options.scale, ", but must be finite");
    p_.scale = options.scale != 0 ? options.scale : 1 / std::sqrt(static_cast<float>(size));
    gpu_ = find_gpu(device_);
    plan_ = plan_attention(p_, aligned_, arch_of(gpu_));
  }

  [[nodiscard]] size_t workspace_bytes() const { return plan_.workspace_bytes(); }

  void run() {
    const CheckedWorkspace workspace = check_workspace(options_.workspace, plan_.workspace_bytes());
    written_.push_back(workspace.footprint);
    require_all_apart(written_, read_);
    // A GPU's positions are not read here, since that would wait for its stream.
    for (int batch = 0; batch < p_.batch && gpu_ == nullptr; ++batch) {
      const int position = p_.positions.data[batch * p_.positions.stride];
      if (position < 0 || position >= p_.capacity)
        refuse("positions[", batch, "] is ", position, ", but the cache holds ", p_.capacity);
    }
    run_attention(gpu_, plan_, p_, workspace.data, options_.prefetch,
                  {options_.stream, read_, written_});
  }

 private:
  void take_sizes(const CheckedTensor& q, const CheckedTensor& keys) {
    if (q.view.rank != 3)
      refuse("q has shape ", q.shape, ", but must be [batch, heads, head size]");
    if (keys.view.rank != 4)
      refuse("k_cache has shape ", keys.shape,
             ", but must be [batch, KV heads, capacity, head size]");
    const int64_t* sizes = q.view.sizes;
    const int64_t kv_heads = keys.view.sizes[1];
    const int64_t capacity = keys.view.sizes[2];
    if (sizes[2] < 1 || sizes[2] > kMaxHeadSize)
      refuse("the head size is ", sizes[2], ", but must be from 1 to ", kMaxHeadSize);
    if (kv_heads < 1 || sizes[1] < 1 || sizes[1] % kv_heads != 0)
      refuse("q has ", sizes[1], " heads, but must have a multiple of the cache's ", kv_heads);
    if (max(sizes[0], 1) * sizes[1] > kMaxAttentionHeads)
      refuse("q has shape ", q.shape, ", but the limit is 2^22 heads in all");
    if (capacity < 1 || capacity > kMaxCacheLength)
      refuse("the cache holds ", capacity, " positions, but must hold from 1 to 2^30");
    if (options_.window < 0) refuse("window is ", options_.window, ", but may not be negative");
    p_.type = q.float_type();
    p_.batch = static_cast<int>(sizes[0]);
    p_.heads = static_cast<int>(sizes[1]);
    p_.kv_heads = static_cast<int>(kv_heads);
    p_.group = p_.heads / p_.kv_heads;
    p_.head_size = static_cast<int>(sizes[2]);
    p_.capacity = static_cast<int>(capacity);
    p_.span = options_.window > 0 ? min(options_.window, p_.capacity) : p_.capacity;
  }

  using Sizes = std::initializer_list<int64_t>;

  CheckedTensor checked(const wavefit_tensor* view, const char* name, Sizes sizes, int32_t dtype) {
    const CheckedTensor tensor = check_tensor(view, name, device_, "q");
    require_shape(tensor, {sizes});
    require_dtype(tensor, dtype, dtype == dtype_ ? " like q" : "");
    return tensor;
  }

  CheckedTensor input(const wavefit_tensor* view, const char* name, Sizes sizes) {
    const CheckedTensor tensor = checked(view, name, sizes, dtype_);
    read_.push_back(tensor.footprint);
    return tensor;
  }

  CheckedTensor output(const wavefit_tensor* view, const char* name, Sizes sizes) {
    const CheckedTensor tensor = checked(view, name, sizes, dtype_);
    require_distinct_elements(tensor);
    written_.push_back(tensor.footprint);
    return tensor;
  }

  IntVector take_integers(const wavefit_tensor* view, const char* name) {
    const CheckedTensor tensor = checked(view, name, {p_.batch}, WAVEFIT_INT32);
    read_.push_back(tensor.footprint);
    return {static_cast<const int32_t*>(view->data), stride_from_end(tensor, -1)};
  }

  KvCache take_cache(const wavefit_tensor* view, const char* name) {
    const CheckedTensor tensor =
        output(view, name, {p_.batch, p_.kv_heads, p_.capacity, p_.head_size});
    if (tensor.count > 0 && p_.head_size > 1 && view->strides[3] != 1)
      refuse(name, " has a last stride of ", view->strides[3], ", but it must be 1");
    const KvCache cache = {view->data, stride_from_end(tensor, -4), stride_from_end(tensor, -3),
                           stride_from_end(tensor, -2)};
    aligned_ &=
        is_aligned(cache.data, 16) &&
        (cache.batch_stride | cache.head_stride | cache.position_stride | p_.head_size) % 8 == 0;
    return cache;
  }

  wavefit_attention_options options_;
  wavefit_device device_;
  int32_t dtype_;
  AttentionOperands p_{};
  bool aligned_ = true;
  std::vector<Footprint> read_;
  std::vector<Footprint> written_;
  Gpu* gpu_ = nullptr;
  AttentionPlan plan_;
};

}  // namespace
}  // namespace wavefit

using namespace wavefit;

wavefit_status wavefit_decode_attention_workspace(
    const wavefit_tensor* q, const wavefit_tensor* k, const wavefit_tensor* v,
    const wavefit_tensor* k_cache, const wavefit_tensor* v_cache, const wavefit_tensor* positions,
    const wavefit_tensor* out, const wavefit_attention_options* options, size_t* bytes) {
  return query_workspace(bytes, [&](Placeholders& shaped) {
    wavefit_attention_options own = read_options(options);
    for (const wavefit_tensor** each : {&own.starts, &own.cos, &own.sin, &own.q_norm, &own.k_norm})
      *each = shaped(*each);
    return AttentionCall({shaped(q), shaped(k), shaped(v), shaped(k_cache), shaped(v_cache),
                          shaped(positions), shaped(out)},
                         own);
  });
}

wavefit_status wavefit_decode_attention(const wavefit_tensor* q, const wavefit_tensor* k,
                                        const wavefit_tensor* v, const wavefit_tensor* k_cache,
                                        const wavefit_tensor* v_cache,
                                        const wavefit_tensor* positions, const wavefit_tensor* out,
                                        const wavefit_attention_options* options) {
  return guarded([&] {
    AttentionCall({q, k, v, k_cache, v_cache, positions, out}, read_options(options)).run();
  });
}
