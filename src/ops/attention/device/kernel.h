// Decode attention. A workgroup takes some query heads of one KV head, over one split of the cache.
// It reads each key and value once, and none outside the positions that the token sees.
#pragma once

#include "ops/attention/device/rotary.h"
#include "ops/attention/device/softmax_sum.h"
#include "ops/common/device/octet.h"
#include "ops/common/device/prefetch.h"

namespace wavefit {

WF_DEVICE Octet<float> read_octet(int address) {
  return {{isa::load_shared<Words<4>>(address), isa::load_shared<Words<4>>(address + 16)}};
}

template <class T>
WF_DEVICE void store_result(const AttentionParams& p, int batch, int head, int element,
                            const SoftmaxSum& all) {
  const float factor = isa::reciprocal(all.state[1]);
  WF_UNROLL
  for (int i = 0; i < 4; ++i) {
    isa::store_if(element + i < p.head_size, p.out.at<T>(batch, head, element + i),
                  round_to<T>(all.sums[i] * factor));
  }
}

// Each warp has a `Loop`, which can load() its next few positions, read_queries() from shared
// memory, add() the loaded positions to its softmax, and store() that to shared memory.
//
// With a short cache this kernel is all latency. So the cache's loads go out before the queries are
// ready, and the new token is a partial of its own, which never waits for its write to the cache.
template <AttentionVariant V, class Loop>
class DecodeAttention {
 public:
  using Params = AttentionParams;
  static constexpr int kWarps = V.warps();
  static constexpr int kMaxThreads = kWarps * kWarpSize;
  static constexpr int kMinResident = 1;

  WF_DEVICE static void run(const Params& params) {
    const Params& p = isa::reread(params);
    isa::pdl_launch_dependents();
    if (prefetch_if_spare(p.prefetch)) return;
    const Work work = find_work(p);
    const int warp = isa::uniform(isa::thread_x() / kWarpSize);
    const AttentionSharedMap map = map_of(p);
    const int32_t* own_position = p.positions.data + work.batch * p.positions.stride;
    const int32_t* own_start = p.starts.data + work.batch * p.starts.stride;
    isa::prefetch_line(own_position);
    if (p.starts.data != nullptr) isa::prefetch_line(own_start);
    isa::pdl_wait();

    // 1. Send for the new token, and then for the first positions of the cache.
    const auto position = isa::load<int32_t>(own_position);
    const auto start = isa::load_if<int32_t>(p.starts.data != nullptr, own_start);
    const Head head = load_head(p, work, warp);
    // A position outside the cache sees nothing, which makes the result NaN.
    const bool is_inside = position >= 0 && position < p.capacity;
    const int first_seen = is_inside ? p.first_seen(position, start) : 0;
    const int length = is_inside ? position - first_seen : 0;
    Loop loop(p);
    const int share =
        p.splits == 1 ? length : round_up(ceil_div(length, p.splits), loop.warp_positions());
    const int end = first_seen + min((work.split + 1) * share, length);
    int first = first_seen + work.split * share + warp * loop.warp_positions();
    const T* keys = p.k_cache.at<T>(work.batch, work.kv_head, 0);
    const T* values = p.v_cache.at<T>(work.batch, work.kv_head, 0);
    if (first < end) loop.load(p, keys, values, first, end);

    // 2. Rotate the new token into shared memory and the cache.
    const bool takes_token = is_inside && work.split == p.splits - 1;
    store_head(isa::reread(p), work, head, warp, takes_token ? position : -1);
    isa::barrier();
    if (warp < work.heads) share_new_token(p, warp, takes_token);

    // 3. Each warp attends to its positions.
    loop.read_queries(map, work.heads);
    WF_NO_UNROLL
    while (first < end) {
      loop.add(p.scale * kLog2E);
      first += kWarps * loop.warp_positions();
      if (first < end) loop.load(p, keys, values, first, end);
    }

    // 4. Merge the warps' partials.
    loop.store(map, warp, work.heads);
    isa::barrier();
    finish(isa::reread(p), work);
  }

 private:
  using T = Storage<V.type>;
  using Head = NewHead<T, V.head_size == 0 ? kMaxHeadSize : V.head_size>;
  static constexpr int kKey = V.heads;  // the warp that takes it, and its place in shared memory
  static constexpr int kValue = V.heads + 1;
  static_assert(kValue < kWarps);

  struct Work {
    int batch;
    int kv_head;
    int first_head;
    int heads;  // that exist
    int split;
  };

  // Workgroups that read the same positions are neighbours, so that memory serves them once.
  WF_DEVICE static Work find_work(const Params& p) {
    unsigned index = isa::workgroup_x();
    const auto take = [&index](unsigned count) {
      if (count == 1) return 0;
      const unsigned digit = index % count;
      index /= count;
      return static_cast<int>(digit);
    };
    const int first = take(p.head_tiles) * V.heads;
    const int split = take(p.splits);
    const int kv_head = take(p.kv_heads);
    return {static_cast<int>(index), kv_head, kv_head * p.group + first,
            min(p.group - first, V.heads), split};
  }

  WF_DEVICE static int padded_size(const Params& p) {
    return V.head_size == 0 ? p.padded_size : V.head_size;
  }
  WF_DEVICE static AttentionSharedMap map_of(const Params& p) {
    return {V.heads, padded_size(p), isa::shared_base()};
  }

  // Spare warps repeat a query or the value, which costs no time.
  WF_DEVICE static Head load_head(const Params& p, const Work& work, int warp) {
    const bool rotates = warp <= kKey && p.cos.data != nullptr;
    if (warp < kKey)
      return {p, p.q, work.batch, work.first_head + min(warp, work.heads - 1), p.q_norm, rotates};
    return {p,
            warp == kKey ? p.k : p.v,
            work.batch,
            work.kv_head,
            warp == kKey ? p.k_norm : Matrix{},
            rotates};
  }

  // All are rounded as the cache holds them. A negative `position` leaves the cache alone.
  WF_DEVICE static void store_head(const Params& p, const Work& work, const Head& head, int warp,
                                   int position) {
    if (warp > kValue) return;
    const int address = map_of(p).head(warp);
    const bool is_cached =
        warp >= kKey && position >= 0 && work.first_head == work.kv_head * p.group;
    T* cached = (warp == kKey ? p.k_cache : p.v_cache).at<T>(work.batch, work.kv_head, position);
    head.rotate(p.eps, [&](int element, float value) {
      const T rounded = round_to<T>(value);
      isa::store_shared(address + 4 * element, isa::to_float(rounded));
      isa::store_if(is_cached, cached + element, rounded);
    });
    if constexpr (V.head_size == 0) {
      WF_NO_UNROLL
      for (int i = p.head_size + isa::thread_x() % kWarpSize; i < p.padded_size; i += kWarpSize)
        isa::store_shared(address + 4 * i, 0.0F);
    }
  }

  // A warp makes the partial of one query, after those of the warps.
  WF_DEVICE static void share_new_token(const Params& p, int head, bool counts) {
    const AttentionSharedMap map = map_of(p);
    const int lane = isa::thread_x() % kWarpSize;
    float score = 0.0F;
    WF_NO_UNROLL
    for (int offset = 16 * lane; offset < 4 * padded_size(p); offset += 16 * kWarpSize) {
      const auto query = isa::load_shared<Vector<float, 4>>(map.head(head) + offset);
      const auto key = isa::load_shared<Vector<float, 4>>(map.head(kKey) + offset);
      WF_UNROLL
      for (int i = 0; i < 4; ++i) score = isa::fma(query[i], key[i], score);
      const auto value = isa::load_shared<Words<4>>(map.head(kValue) + offset);
      isa::store_shared(map.partial(kWarps, head) + offset, counts ? value : Words<4>{});
    }
    score = warp_sum(score) * (p.scale * kLog2E);
    if (lane == 0) {
      isa::store_shared(map.state(kWarps, head),
                        Vector<float, 2>{{counts ? score : kNoScore, counts ? 1.0F : 0.0F}});
    }
  }

  // A thread takes four elements of one head.
  WF_DEVICE static void finish(const Params& p, const Work& work) {
    const AttentionSharedMap map = map_of(p);
    const unsigned size = padded_size(p);
    const int head = static_cast<int>(4 * isa::thread_x() / size);
    const int element = static_cast<int>(4 * isa::thread_x() % size);
    static_assert(V.heads * (V.head_size == 0 ? kMaxHeadSize : V.head_size) <= 4 * kMaxThreads);
    if (head >= work.heads) return;
    const auto all = SoftmaxSum::merge<kWarps + 1>(kWarps + 1, [&](int warp) {
      return SoftmaxSum{isa::load_shared<Vector<float, 4>>(map.partial(warp, head) + 4 * element),
                        isa::load_shared<Vector<float, 2>>(map.state(warp, head))};
    });
    if (p.splits == 1) return store_result<T>(p, work.batch, work.first_head + head, element, all);
    float* partial = p.partial(work.batch * p.heads + work.first_head + head, work.split);
    isa::store(partial + element, all.sums);
    isa::store_if(element == 0, partial + size, all.state);
  }
};

// Merges the splits in a fixed order. The grid has a workgroup for each head of each sequence.
template <class T>
struct AttentionReduce {
  using Params = AttentionParams;
  static constexpr int kMaxThreads = kMaxHeadSize / 4;
  static constexpr int kMinResident = 1;

  WF_DEVICE static void run(const Params& p) {
    isa::pdl_launch_dependents();
    const int row = isa::workgroup_x();
    const int batch = row / p.heads;
    const int element = 4 * isa::thread_x();
    isa::pdl_wait();
    if (element >= p.head_size) return;
    const auto all = SoftmaxSum::merge<16>(p.splits, [&](int split) {
      const float* partial = p.partial(row, split);
      return SoftmaxSum{isa::load<Vector<float, 4>>(partial + element),
                        isa::load<Vector<float, 2>>(partial + p.padded_size)};
    });
    store_result<T>(p, batch, row - batch * p.heads, element, all);
  }
};

}  // namespace wavefit
