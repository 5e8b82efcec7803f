// RMSNorm and SwiGLU, with an optional quantisation of the result to 8 bits.
#pragma once

#include "ops/common/device/activation.h"
#include "ops/common/device/eight_bit.h"
#include "ops/common/device/octet.h"
#include "ops/common/device/prefetch.h"
#include "ops/common/device/warp.h"
#include "ops/norm/params.h"

namespace wavefit {

// A workgroup takes a row at a time, in up to three passes: for the mean square, for the largest
// magnitude, and to store. A thread's first octets stay in registers between them, so that a usual
// row waits for memory once. The rest of a longer row is read again, from the cache.
template <RowVariant V>
class RowKernel {
 public:
  using Params = RowParams;
  static constexpr int kMaxThreads = kMaxRowThreads;
  static constexpr int kMinResident = 1;

  WF_DEVICE static void run(const Params& p) {
    isa::pdl_launch_dependents();
    if (prefetch_if_spare(p.prefetch)) return;
    if (kNorm && column_of(0) < p.columns) isa::prefetch_line(p.factor.at<T>(0, column_of(0)));
    isa::pdl_wait();
    WF_NO_UNROLL
    for (int64_t row = isa::workgroup_x(); row < p.rows;
         row += isa::grid_x() - p.prefetch.workgroups)
      take_row(isa::reread(p), row);
  }

 private:
  using T = Storage<V.type>;
  static constexpr bool kNorm = V.op == RowOp::kRmsNorm;
  static constexpr int kHeld = !V.aligned ? 0 : sizeof(T) == 2 ? 2 : 1;

  WF_DEVICE static int column_of(int octet) {
    return 8 * (octet * isa::thread_count() + isa::thread_x());
  }

  WF_DEVICE static Octet<T> load(const Params& p, const Matrix& from, int64_t row, int column) {
    return Octet<T>::template load<V.aligned>(from.at<T>(row, 0), from.column_stride, column,
                                              p.columns);
  }

  // Calls visit(column, octet) on each of the thread's octets. `make` gives those that are not
  // held.
  template <class Make, class Visit>
  WF_DEVICE static void for_each(const Params& p, const Octet<T>* held, const Make& make,
                                 const Visit& visit) {
    WF_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      if (column_of(i) < p.columns) visit(column_of(i), held[i]);
    }
    WF_NO_UNROLL
    for (int column = column_of(kHeld); column < p.columns; column += 8 * isa::thread_count())
      visit(column, make(column));
  }

  WF_DEVICE static Octet<T> result(const Octet<T>& x, const Octet<T>& factor, float gain) {
    float values[8];
    WF_UNROLL
    for (int i = 0; i < 8; ++i)
      values[i] = kNorm ? x[i] * gain * factor[i] : swiglu(x[i], factor[i]);
    return Octet<T>::rounded(values);
  }

  // Every warp's value, in a lane each, and zeros in the other lanes.
  template <class Value>
  WF_DEVICE static Value gather_warps(Value value, int scratch) {
    const int lane = isa::thread_x() % kWarpSize;
    if (lane == 0) isa::store_shared(scratch + isa::thread_x() / kWarpSize * 4, value);
    isa::barrier();
    return lane * kWarpSize < isa::thread_count() ? isa::load_shared<Value>(scratch + 4 * lane) : 0;
  }

  WF_DEVICE static void take_row(const Params& p, int64_t row) {
    Octet<T> held[kHeld + 1];
    Octet<T> factors[kHeld + 1];
    WF_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      held[i] = load(p, p.x, row, column_of(i));
      factors[i] = load(p, p.factor, row, column_of(i));
    }
    const auto load_x = [&](int column) { return load(p, p.x, row, column); };
    float gain = 1.0F;
    if constexpr (kNorm) {
      float squares = 0.0F;
      for_each(p, held, load_x, [&](int /*column*/, const Octet<T>& x) {
        WF_UNROLL
        for (int i = 0; i < 8; ++i) squares = isa::fma(x[i], x[i], squares);
      });
      squares = warp_sum(gather_warps(warp_sum(squares), isa::shared_base()));
      gain = isa::rsqrt(squares / static_cast<float>(p.columns) + p.eps);
    }

    WF_UNROLL
    for (int i = 0; i < kHeld; ++i) held[i] = result(held[i], factors[i], gain);
    const auto compute = [&](int column) {
      return result(load_x(column), load(p, p.factor, row, column), gain);
    };
    if (p.scales == nullptr) {
      for_each(p, held, compute,
               [&](int column, const Octet<T>& y) { store<T>(p, row, column, y); });
    } else {
      quantize(p, row, held, compute);
    }
    isa::barrier();  // before the next row reuses the scratch
  }

  template <class Compute>
  WF_DEVICE static void quantize(const Params& p, int64_t row, const Octet<T>* held,
                                 const Compute& compute) {
    uint32_t amax = 0;
    for_each(p, held, compute, [&](int /*column*/, const Octet<T>& y) {
      WF_UNROLL
      for (int i = 0; i < 8; ++i) amax = max(amax, magnitude_bits(y[i]));
    });
    amax = warp_max(gather_warps(warp_max(amax), isa::shared_base() + 4 * kWarpSize));
    const float scale = scale_for(bit_cast<float>(amax), p.format);
    if (isa::thread_x() == 0) isa::store(p.scales + row, scale);
    for_each(p, held, compute, [&](int column, const Octet<T>& y) {
      float values[8];
      WF_UNROLL
      for (int i = 0; i < 8; ++i) values[i] = y[i] / scale;
      store<uint8_t>(p, row, column, round_to_8bit(values, p.format));
    });
  }

  template <class Element, class Eight>
  WF_DEVICE static void store(const Params& p, int64_t row, int column, const Eight& eight) {
    if constexpr (V.aligned) {
      isa::store(p.out.at<Element>(row, column), eight);
    } else {
      const auto elements = bit_cast<Vector<Element, 8>>(eight);
      WF_UNROLL
      for (int i = 0; i < 8; ++i)
        isa::store_if(column + i < p.columns, p.out.at<Element>(row, column + i), elements[i]);
    }
  }
};

}  // namespace wavefit
