// Decode attention. A workgroup takes up to four query heads of one KV head, over one split of the
// positions. It reads each key and value once, and nothing outside the positions that the token
// sees.
#pragma once

#include "ops/attention/device/rotary.h"
#include "ops/common/device/octet.h"
#include "ops/common/device/prefetch.h"

namespace wavefit {

// Below any score, but finite, so that the difference of two is a number.
inline constexpr float kNoScore = -1e30F;

// A softmax-weighted sum in progress. Scores are in units of log2.
struct SoftmaxSum {
  float largest = kNoScore;
  float total = 0.0F;
  float sum = 0.0F;

  // Of `count` partials. `load(i, which)` gives the sum, the largest score or the total of one.
  template <class Load>
  WF_DEVICE static SoftmaxSum merge(int count, const Load& load) {
    constexpr int kBatch = 8;
    SoftmaxSum all;
    WF_NO_UNROLL
    for (int first = 0; first < count; first += kBatch) {
      SoftmaxSum parts[kBatch];
      float largest = all.largest;
      WF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int part = min(first + i, count - 1);
        parts[i] = {load(part, 1), load(part, 2), load(part, 0)};
        largest = max(largest, parts[i].largest);
      }
      const float kept = isa::exp2(all.largest - largest);
      all = {largest, all.total * kept, all.sum * kept};
      WF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const float weight = first + i < count ? isa::exp2(parts[i].largest - largest) : 0.0F;
        all.total = isa::fma(parts[i].total, weight, all.total);
        all.sum = isa::fma(parts[i].sum, weight, all.sum);
      }
    }
    return all;
  }
};

template <AttentionVariant V>
class DecodeAttention {
 public:
  using Params = AttentionParams;
  static constexpr int kMaxThreads = kMaxAttentionThreads;
  static constexpr int kMinResident = 1;

  WF_DEVICE static void run(const Params& p) {
    isa::pdl_launch_dependents();
    if (prefetch_if_spare(p.prefetch)) return;
    const Work work = find_work(p);
    // A short sequence's cache is on its way while the GEMM before this kernel ends.
    if (work.split == 0) prefetch(p, work, 0, p.capacity);
    isa::pdl_wait();

    const auto position = isa::load<int32_t>(p.positions.data + work.batch * p.positions.stride);
    const int start = isa::load_if<int32_t>(p.starts.data != nullptr,
                                            p.starts.data + work.batch * p.starts.stride);
    // A position outside the cache sees nothing, which makes the result NaN.
    const bool is_inside = position >= 0 && position < p.capacity;
    const int first = is_inside ? p.first_seen(position, start) : 0;
    const int length = is_inside ? position + 1 - first : 0;
    const int share = ceil_div(length, p.splits);
    const int begin = first + work.split * share;
    const int end = min(begin + share, first + length);
    if (begin > 0) prefetch(p, work, begin, end);

    take_new_token(isa::reread(p), work, begin <= position && position < end ? position : -1);
    isa::barrier();
    Partials partials;
    attend(partials, isa::reread(p), work, begin, end);
    share_partials(partials, isa::reread(p));
    isa::barrier();
    finish(isa::reread(p), find_work(p));  // anew, as the loop has no register to keep it in
  }

 private:
  using T = Storage<V.type>;
  static constexpr int kHeads = V.heads;
  // The positions that a lane has in flight, and the rounds of those that L2 is ahead.
  static constexpr int kUnroll = !V.aligned ? 1 : kHeads > 1 ? 2 : 16 / sizeof(T) / 2;
  static constexpr int kAhead = 8 / kUnroll;
  static constexpr int kLineElements = kCacheLineBytes / sizeof(T);

  struct Work {
    int batch;
    int kv_head;
    int first_head;
    int heads;  // that exist
    int split;
  };

  // Of the positions of one group of lanes, and the lane's own eight elements.
  struct Partials {
    float largest[kHeads];
    float total[kHeads] = {};
    float sums[kHeads][8] = {};
  };

  // Workgroups that read the same positions are neighbours, so that memory serves them once.
  WF_DEVICE static Work find_work(const Params& p) {
    unsigned index = isa::opaque(isa::workgroup_x());
    const auto take = [&index](unsigned count) {
      const unsigned digit = index % count;
      index /= count;
      return static_cast<int>(digit);
    };
    const int first = take(p.head_tiles) * kHeads;
    const int split = take(p.splits);
    const int kv_head = take(p.kv_heads);
    return {static_cast<int>(index), kv_head, kv_head * p.group() + first,
            min(p.group() - first, kHeads), split};
  }

  WF_DEVICE static AttentionSharedMap map_of(const Params& p) { return {kHeads, p.lanes}; }
  WF_DEVICE static int own_element(const Params& p) {
    return 8 * (isa::thread_x() & (p.lanes - 1));
  }
  WF_DEVICE static int round_length(const Params& p) {
    return kUnroll * isa::thread_count() / p.lanes;
  }

  // Asks L2 for the first rounds of positions from `begin`.
  WF_DEVICE static void prefetch(const Params& p, const Work& work, int begin, int end) {
    end = min(end, begin + kAhead * round_length(p));
    WF_NO_UNROLL
    for (int position = begin + isa::thread_x() / 2; position < end;
         position += isa::thread_count() / 2) {
      const KvCache& cache = isa::thread_x() % 2 == 0 ? p.k_cache : p.v_cache;
      WF_NO_UNROLL
      for (int element = 0; element < p.head_size; element += kLineElements)
        isa::prefetch_line(cache.at<T>(work.batch, work.kv_head, position) + element);
    }
  }

  // A warp each puts a query into shared memory. Two more write the key and the value to the cache
  // at `position`, unless that is negative because another split has it.
  WF_DEVICE static void take_new_token(const Params& p, const Work& work, int position) {
    const int warp = isa::uniform(isa::thread_x() / kWarpSize);
    const bool is_query = warp < kHeads;
    const bool is_key = warp == kHeads;
    if (!is_query && (warp > kHeads + 1 || position < 0)) return;
    const int query = isa::shared_base() + map_of(p).query(warp);
    T* cached = (is_key ? p.k_cache : p.v_cache).at<T>(work.batch, work.kv_head, position);
    rotate_head<T>(p,
                   is_query ? p.q
                   : is_key ? p.k
                            : p.v,
                   work.batch,
                   is_query ? work.first_head + min(warp, work.heads - 1) : work.kv_head,
                   is_query ? p.q_norm
                   : is_key ? p.k_norm
                            : Matrix{},
                   warp <= kHeads && p.cos.data != nullptr, [&](int element, float value) {
                     if (is_query) {
                       isa::store_shared(query + 4 * element, value * (p.scale * kLog2E));
                     } else {
                       isa::store(cached + element, round_to<T>(value));
                     }
                   });
    for (int element = p.head_size + isa::thread_x() % kWarpSize; is_query && element < 8 * p.lanes;
         element += kWarpSize)
      isa::store_shared(query + 4 * element, 0.0F);
  }

  WF_DEVICE static void attend(Partials& partials, const Params& p, const Work& work, int begin,
                               int end) {
    const int element = own_element(p);
    Vector<float, 8> queries[kHeads];
    WF_UNROLL
    for (int head = 0; head < kHeads; ++head) {
      partials.largest[head] = kNoScore;
      const int address = isa::shared_base() + map_of(p).query(head) + 4 * element;
      WF_UNROLL
      for (int i = 0; i < 8; i += 4) {
        const auto four = isa::load_shared<Vector<float, 4>>(address + 4 * i);
        WF_UNROLL
        for (int j = 0; j < 4; ++j) queries[head][i + j] = four[j];
      }
    }
    const T* keys = p.k_cache.at<T>(work.batch, work.kv_head, 0);
    const T* values = p.v_cache.at<T>(work.batch, work.kv_head, 0);
    const int own = isa::thread_x() / p.lanes * kUnroll;
    const int own_warp = isa::thread_x() / kWarpSize * (kWarpSize / p.lanes) * kUnroll;
    const int round = round_length(p);
    WF_NO_UNROLL
    for (int first = begin; first + own_warp < end; first += round) {
      Octet<T> k[kUnroll];
      Octet<T> v[kUnroll];
      WF_UNROLL
      for (int u = 0; u < kUnroll; ++u) {
        const int position = min(first + own + u, end - 1);
        k[u] = Octet<T>::template load<V.aligned>(keys + position * p.k_cache.position_stride, 1,
                                                  element, p.head_size);
        v[u] = Octet<T>::template load<V.aligned>(values + position * p.v_cache.position_stride, 1,
                                                  element, p.head_size);
      }
      // Each cache line of a later round has one lane that asks for it.
      const int later = first + kAhead * round + own + element / 8 % kUnroll;
      if (later < end && element % kLineElements < 8 * kUnroll && element < p.head_size) {
        isa::prefetch_line(keys + later * p.k_cache.position_stride + element);
        isa::prefetch_line(values + later * p.v_cache.position_stride + element);
      }
      add_positions(partials, queries, k, v, end - first - own, p.lanes);
    }
  }

  // The first `count` of them exist.
  WF_DEVICE static void add_positions(Partials& partials, const Vector<float, 8> (&queries)[kHeads],
                                      const Octet<T> (&k)[kUnroll], const Octet<T> (&v)[kUnroll],
                                      int count, int lanes) {
    float scores[kHeads][kUnroll] = {};
    WF_UNROLL
    for (int i = 0; i < kUnroll * 8; ++i) {
      const float key = k[i / 8][i % 8];
      WF_UNROLL
      for (int head = 0; head < kHeads; ++head)
        scores[head][i / 8] = isa::fma(queries[head][i % 8], key, scores[head][i / 8]);
    }
    WF_NO_UNROLL
    for (int mask = 1; mask < lanes; mask *= 2) {
      WF_UNROLL
      for (int i = 0; i < kHeads * kUnroll; ++i) {
        float& score = scores[i / kUnroll][i % kUnroll];
        score += isa::shuffle_xor(score, mask);
      }
    }
    WF_UNROLL
    for (int head = 0; head < kHeads; ++head) {
      float largest = partials.largest[head];
      WF_UNROLL
      for (int u = 0; u < kUnroll; ++u)
        largest = max(largest, u < count ? scores[head][u] : kNoScore);
      rescale(partials, head, largest);
      WF_UNROLL
      for (int u = 0; u < kUnroll; ++u) {
        scores[head][u] = u < count ? isa::exp2(scores[head][u] - largest) : 0.0F;
        partials.total[head] += scores[head][u];
      }
    }
    WF_UNROLL
    for (int i = 0; i < kUnroll * 8; ++i) {
      const float value = v[i / 8][i % 8];
      WF_UNROLL
      for (int head = 0; head < kHeads; ++head) {
        float& sum = partials.sums[head][i % 8];
        sum = isa::fma(scores[head][i / 8], value, sum);
      }
    }
  }

  WF_DEVICE static void rescale(Partials& partials, int head, float largest) {
    const float kept = isa::exp2(partials.largest[head] - largest);
    partials.largest[head] = largest;
    partials.total[head] *= kept;
    WF_UNROLL
    for (float& sum : partials.sums[head]) sum *= kept;
  }

  // Merges the groups of lanes in each warp, and puts the result into shared memory.
  WF_DEVICE static void share_partials(Partials& partials, const Params& p) {
    WF_NO_UNROLL
    for (int mask = p.lanes; mask < kWarpSize; mask *= 2) {
      WF_UNROLL
      for (int head = 0; head < kHeads; ++head) {
        const float largest = partials.largest[head];
        rescale(partials, head, max(largest, isa::shuffle_xor(largest, mask)));
        partials.total[head] += isa::shuffle_xor(partials.total[head], mask);
        WF_UNROLL
        for (float& sum : partials.sums[head]) sum += isa::shuffle_xor(sum, mask);
      }
    }
    const int lane = isa::thread_x() % kWarpSize;
    if (lane >= p.lanes) return;
    WF_UNROLL
    for (int head = 0; head < kHeads; ++head) {
      const int address = isa::shared_base() + map_of(p).partial(isa::thread_x() / kWarpSize, head);
      const float* sums = partials.sums[head];
      WF_UNROLL
      for (int i = 0; i < 8; i += 4) {
        isa::store_shared(address + 32 * lane + 4 * i,
                          Vector<float, 4>{{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]}});
      }
      if (lane == 0) {
        isa::store_shared(address + 32 * p.lanes,
                          Vector<float, 2>{{partials.largest[head], partials.total[head]}});
      }
    }
  }

  // A thread merges the warps' partials of one element.
  WF_DEVICE static void finish(const Params& p, const Work& work) {
    const AttentionSharedMap map = map_of(p);
    const int base = isa::shared_base();
    WF_NO_UNROLL
    for (int index = isa::thread_x(); index < work.heads * p.head_size;
         index += isa::thread_count()) {
      const int head = index / p.head_size;
      const int element = index - head * p.head_size;
      const auto all = SoftmaxSum::merge(isa::thread_count() / kWarpSize, [&](int warp, int which) {
        const int word = which == 0 ? element : 8 * p.lanes + which - 1;
        return isa::load_shared<float>(base + map.partial(warp, head) + 4 * word);
      });
      if (p.splits == 1) {
        isa::store(p.out.at<T>(work.batch, work.first_head + head, element),
                   round_to<T>(all.sum / all.total));
        continue;
      }
      const int64_t row = (int64_t{work.batch} * p.heads + work.first_head + head) * p.splits;
      float* partial = p.partials + (row + work.split) * (p.head_size + 2);
      isa::store(partial + element, all.sum);
      isa::store_if(element == 0, partial + p.head_size, all.largest);
      isa::store_if(element == 0, partial + p.head_size + 1, all.total);
    }
  }
};

// Merges the splits in a fixed order. The grid has a workgroup for each head of each sequence.
template <class T>
struct AttentionReduce {
  using Params = AttentionParams;
  static constexpr int kMaxThreads = kMaxHeadSize;
  static constexpr int kMinResident = 1;

  WF_DEVICE static void run(const Params& p) {
    isa::pdl_launch_dependents();
    const int row = isa::workgroup_x();
    const int element = isa::thread_x();
    const float* partials = p.partials + int64_t{row} * p.splits * (p.head_size + 2);
    T* out = p.out.at<T>(row / p.heads, row % p.heads, element);
    isa::pdl_wait();
    if (element >= p.head_size) return;
    const auto all = SoftmaxSum::merge(p.splits, [&](int split, int which) {
      const int word = which == 0 ? element : p.head_size + which - 1;
      return isa::load<float>(partials + split * (p.head_size + 2) + word);
    });
    isa::store(out, round_to<T>(all.sum / all.total));
  }
};

}  // namespace wavefit
