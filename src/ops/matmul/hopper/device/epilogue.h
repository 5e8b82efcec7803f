// The Hopper epilogue. Its store paths:
//
//   kRoundedVectors, kStreamingVectors  16-bit, aligned; the second with streaming stores
//   kShiftedVectors, kRoundedElements   16-bit, unaligned; the first only for wide tiles
//   kAccumulatedVectors                 the first, after adding what the output held
//   kGatedVectors, kInterleavedVectors  the first, after an activation: see gating.h
//   kGate                               held for the next tile
//   kExact                              fp32, or more than a vector of bias to apply
//   kPartial                            split-K partials, to the workspace
#pragma once

#include "ops/common/device/unaligned.h"
#include "ops/matmul/hopper/device/exact_store.h"
#include "ops/matmul/hopper/device/gating.h"
#include "ops/matmul/hopper/device/pipeline.h"

namespace wavefit {

WF_DEVICE StorePath path_for(const HopperShape& shape, const GemmTile& tile,
                             const OutputTile& output) {
  if (tile.partial != GemmTile::kWhole) return StorePath::kPartial;
  const bool full_bias =
      output.bias.data != nullptr && output.bias.outer_stride != 0 && output.bias.inner_stride != 0;
  if (output.out.type == FloatType::kFp32 || full_bias) return StorePath::kExact;
  const bool has_vectors = output.inner % 8 == 0 && output.out.has_vectors(16);
  if (!output.epilogue.adds_only_bias()) {
    return has_vectors && shape.loader == LoaderKind::kTma ? StorePath::kAccumulatedVectors
                                                           : StorePath::kExact;
  }
  if (has_vectors)
    return shape.streaming_stores ? StorePath::kStreamingVectors : StorePath::kRoundedVectors;
  // Shifting column-major output takes all the consumers, and a cluster reduction leaves only some.
  const bool shifts =
      !shape.narrow && output.out.inner_stride == 2 && (output.row_major || !shape.cluster_reduce);
  return shifts ? StorePath::kShiftedVectors : StorePath::kRoundedElements;
}

// ---- Unaligned output ----

// Stores eight staged 16-bit rows that start at any element. The stores follow the output's
// alignment, not the tile's, so that they fill whole sectors. 128 elements of each row are staged:
// the latest 128 if `Circular`, or else the whole row.
template <bool Circular>
class UnalignedRows {
 public:
  static constexpr int kRows = 8;
  static constexpr int kWindow = 64;  // the elements of a cache line

  // Where an element is staged. Neither eight vectors of a row nor one of each row share a bank.
  WF_DEVICE static int place(int row, int element) {
    return row * 2 * kStaged + (2 * (element & (kStaged - 1)) ^ row % 8U * 16);
  }

  WF_DEVICE UnalignedRows(const OutputTile& output, int first_row, int staged)
      : data_(output.out.data + first_row * output.out.outer_stride),
        row_stride_(output.out.outer_stride),
        rows_(output.outer - first_row),
        length_(output.inner),
        staged_(staged),
        lane_(isa::fresh_lane()),
        misalign_(static_cast<unsigned>(reinterpret_cast<uintptr_t>(data_)) / 2) {}

  // Moves on by kWindow rows, which keeps their alignment.
  WF_DEVICE void advance() {
    data_ += kWindow * row_stride_;
    rows_ -= kWindow;
  }

  // Stores each row's whole vectors in the aligned window that holds element `first`, a multiple of
  // kWindow. If `Circular`, the window before must still be staged. If not, what lies before the
  // row's start wraps around to its end.
  WF_DEVICE void store_window(int first) const {
    Words<4> vectors[2][2];
    WF_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int row = own_row(i / 2);
      vectors[i / 2][i % 2] = isa::load_shared<Words<4>>(
          staged_at(row, (element_in_window(row) & -8) + i % 2 * 8, first));
    }
    WF_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int row = own_row(i);
      const int own = element_in_window(row);
      const int element = Circular ? first + own : (first + own) & (kStaged - 1);
      isa::store_if(has(row | outside(element, 8)), at(row, element),
                    shift_bytes(vectors[i][0], vectors[i][1], 2 * (own & 7)));
    }
  }

  // Stores each row's partial vector, at its start or its end.
  WF_DEVICE void store_end(bool last) const {
    const int element = lane_ % 8 + (last ? length_ - 8 : 0);
    uint16_t values[2];
    WF_UNROLL
    for (int i = 0; i < 2; ++i)
      values[i] = isa::load_shared<uint16_t>(staged_at(own_row(i), element, 0));
    WF_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int row = own_row(i);
      const int vector = element - ((element + misalign(row)) & 7);
      isa::store_if(has(row | ~outside(vector, 8) | outside(element, 1)), at(row, element),
                    values[i]);
    }
  }

 private:
  static constexpr int kStaged = 2 * kWindow;
  static_assert(kRows * 2 * kStaged == HopperShape::kStagingBytes);

  [[nodiscard]] WF_DEVICE int own_row(int turn) const { return lane_ / 8 + 4 * turn; }

  [[nodiscard]] WF_DEVICE char* at(int row, int element) const {
    return data_ + row * row_stride_ + 2 * int64_t{element};
  }

  // All ones unless `count` elements from `first` on are in a row. The main loop has too few
  // predicates to spare for a bool.
  [[nodiscard]] WF_DEVICE int outside(int first, int count) const {
    return (first | (length_ - count - first)) >> 31;
  }
  [[nodiscard]] WF_DEVICE bool has(int row) const {
    return static_cast<unsigned>(row) < static_cast<unsigned>(max(rows_, 0));
  }

  // How far into a window the row starts.
  [[nodiscard]] WF_DEVICE int misalign(int row) const {
    return static_cast<int>((misalign_ + row * (static_cast<unsigned>(row_stride_) / 2)) % kWindow);
  }
  [[nodiscard]] WF_DEVICE int element_in_window(int row) const {
    return lane_ % 8 * 8 - misalign(row);
  }

  // Of element `window + element`.
  [[nodiscard]] WF_DEVICE int staged_at(int row, int element, int window) const {
    return staged_ + place(row, element ^ window);
  }

  char* data_;
  int64_t row_stride_;
  int rows_;
  int length_;
  int staged_;
  int lane_;
  unsigned misalign_;
};

template <int Pairs>
WF_DEVICE void store_unaligned_rows(const uint32_t (&pairs)[Pairs], const OutputTile& output,
                                    int first_row, int staging) {
  using Rows = UnalignedRows<true>;
  const int lane = isa::fresh_lane();
  const int length = output.inner;
  WF_UNROLL
  for (int half = 0; half < 2; ++half) {
    const Rows rows(output, first_row + half * Rows::kRows, staging);
    WF_UNROLL
    for (int column = 0; column <= 4 * Pairs; column += Rows::kWindow) {
      isa::warp_barrier();
      WF_UNROLL
      for (int first = column; first < min(column + Rows::kWindow, 4 * Pairs); first += 32) {
        if (column >= length) break;
        const uint32_t* own = pairs + first / 4 + half;
        isa::store_matrices<false>(staging + Rows::place(lane % 8, first + lane / 8 * 8),
                                   {{own[0], own[2], own[4], own[6]}});
      }
      isa::warp_barrier();
      rows.store_window(column);
      if (column == 0) rows.store_end(false);
      if (column >= length) break;
    }
    rows.store_end(true);
  }
}

// Each warp takes 8 of every 64 columns, with the rows of all the consumers.
template <int Pairs>
WF_DEVICE void store_unaligned_columns(const uint32_t (&pairs)[Pairs], const OutputTile& output,
                                       unsigned first_row, int staging) {
  using Rows = UnalignedRows<false>;
  constexpr int kTeam = 2;  // the loader of A uses the named barriers below it
  constexpr int kThreads = HopperTile::kConsumerWarps * kWarpSize;
  const int lane = isa::fresh_lane();
  const int warp = static_cast<int>(first_row / 16);
  const int own = staging - warp * HopperShape::kStagingBytes +
                  Rows::place(lane / 16 * 8 + lane % 8, 16 * warp + lane / 8 % 2 * 8);
  Rows rows(output, warp * Rows::kRows, staging);
  const int columns = output.outer;
  WF_NO_UNROLL
  for (int column = 0; column < columns; column += Rows::kWindow, rows.advance()) {
    isa::team_barrier(kTeam, kThreads);
    WF_UNROLL
    for (int first = 0; first < Pairs; first += Rows::kWindow / 4) {
      if (4 * first != column) continue;
      WF_UNROLL
      for (int i = 0; i < Rows::kWindow / 4; i += 4) {
        const uint32_t* four = pairs + first + i;
        isa::store_matrices<true>(own + Rows::place(4 * i, 0),
                                  {{four[0], four[1], four[2], four[3]}});
      }
    }
    isa::team_barrier(kTeam, kThreads);
    rows.store_window(0);
    rows.store_window(Rows::kWindow);
    rows.store_end(false);
    rows.store_end(true);
  }
}

// Stages and stores a warp's rounded accumulators. For each 8 columns, `pairs` has one from the
// warp's first 8 rows and one from its last. `staging` is the warp's own, and is free afterwards.
template <int Pairs>
WF_DEVICE void store_unaligned(const uint32_t (&pairs)[Pairs], const OutputTile& output,
                               int first_row, int staging) {
  if (output.row_major) {
    store_unaligned_rows(pairs, output, first_row, staging);
  } else {
    store_unaligned_columns(pairs, output, first_row, staging);
  }
}

// ---- A warp's epilogue ----

// Stores a consumer warp's 16 rows, by way of its own staging buffer. A 16-bit result is rounded
// into half as many registers, which frees the accumulators, and is stored a chunk at a time during
// the next tile. The first `Eager` chunks go at once, where the main loop has no registers for
// them.
template <int MaxWidth, int Eager, bool AccumulatesVectors, bool Gated>
class WarpEpilogue {
 public:
  using Accumulators = isa::WideAccumulators<MaxWidth>;

  WF_DEVICE WarpEpilogue(int staging, int warp)
      : staging_(staging + warp * HopperShape::kStagingBytes), first_row_(16 * warp) {}

  [[nodiscard]] WF_DEVICE bool pending() const { return Eager < kChunks && work_ != kNoWork; }

  // 1 KB that is free while nothing is pending.
  [[nodiscard]] WF_DEVICE int scratch() const { return staging_ + HopperShape::kStagingBytes / 2; }

  // Call it before each tile's main loop.
  WF_DEVICE void start(int work) {
    const WorkTile& own = WorkTile::at(work);
    const bool loads = own.tile.columns > 0 && own.path == StorePath::kAccumulatedVectors;
    if (kLoadsEarly) loaded_chunks_ = loads ? 0 : kChunks;
    if (AccumulatesVectors && loads) prefetch(own.output);
  }

  // Whether the main loop should call load_next_chunk(), once nothing is pending.
  [[nodiscard]] WF_DEVICE bool wants_output() const {
    return kLoadsEarly && loaded_chunks_ < kChunks;
  }

  // Loads what the output holds into the registers of the rounded result. All at once it would
  // overfill L1, and hold up the main loop.
  WF_DEVICE void load_next_chunk(int work) {
    load_chunk(WorkTile::at(work).output, loaded_chunks_++);
  }

  // Takes a tile's finished accumulators. Its queue entry is released once they are stored.
  WF_DEVICE void take(Accumulators& acc, int work, int queue_barrier) {
    const WorkTile& taken = WorkTile::at(work);
    const OutputTile& output = taken.output;
    lane_ = isa::fresh_lane();
    if (!Gated && (taken.path == StorePath::kPartial || taken.path == StorePath::kExact)) {
      if (output.row_major) {
        store_unrounded<true>(acc, work);
      } else {
        store_unrounded<false>(acc, work);
      }
      release(queue_barrier);
      // Or the compiler would keep these alive all through the code above.
      WF_UNROLL
      for (uint32_t& pair : pairs_) pair = 0;
      return;
    }
    if (AccumulatesVectors && taken.path == StorePath::kAccumulatedVectors) {
      if constexpr (!kLoadsEarly) {
        WF_UNROLL
        for (int chunk = 0; chunk < kChunks; ++chunk) load_chunk(output, chunk);
      }
      if (output.row_major) {
        add_output<true>(acc, taken);
      } else {
        add_output<false>(acc, taken);
      }
    }
    if (Gated && taken.path == StorePath::kGate) {
      hold_gate(acc, taken);
      return release(queue_barrier);
    }
    if (Gated && taken.path == StorePath::kGatedVectors) {
      activate(acc, taken);
    } else if (Gated || output.out.type == FloatType::kBf16) {
      round<Bf16>(acc);
    } else {
      round<Fp16>(acc);
    }
    work_ = work;
    queue_barrier_ = queue_barrier;
    column_ = 0;
    if (!Gated && MaxWidth == HopperTile::kWide && taken.path == StorePath::kShiftedVectors) {
      // Opaque, or the main loop would keep all that follows from them.
      store_unaligned(pairs_, output, isa::opaque(first_row_), isa::opaque(staging_));
      release(queue_barrier_);
      work_ = kNoWork;
      isa::clear(acc);  // lends their registers to those stores
      return;
    }
    if constexpr (Eager > 0) {
      WF_NO_UNROLL
      while (work_ != kNoWork && column_ < Eager * kChunkColumns) store_next_chunk<0, Eager>();
    }
  }

  // The chunk is one of those from `First` up to `End`.
  template <int First = Eager, int End = MaxWidth / 64>
  WF_DEVICE void store_next_chunk() {
    lane_ = isa::fresh_lane();
    const WorkTile& work = WorkTile::at(work_);
    if constexpr (Gated) {
      store_gated<First, End>(work);
    } else if (work.output.row_major) {
      store_rounded<true, First, End>(work);
    } else {
      store_rounded<false, First, End>(work);
    }
    isa::warp_barrier();
    column_ += kChunkColumns;
    if (column_ < work.tile.columns) return;
    release(queue_barrier_);
    work_ = kNoWork;
  }

 private:
  static_assert(HopperShape::kStagingBytes == kExactStagingBytes);
  static constexpr bool kLoadsEarly = AccumulatesVectors && Eager == 0;
  static constexpr int kNoWork = -1;
  static constexpr int kPairs = Accumulators::kCount / 2;
  static constexpr int kChunkColumns = HopperShape::kStagingBytes / (16 * 2);
  static constexpr int kChunks = MaxWidth / kChunkColumns;
  static constexpr int kChunkPairs = kChunkColumns / 4;

  // An offset has a lane's part and a constant one, which share no bits.
  [[nodiscard]] WF_DEVICE int rounded_at(int own, int constant) const {
    return staging_ + (staged_chunk_offset(own) ^ staged_chunk_offset(constant));
  }

  // This lane's part of a staged chunk's offsets, for stmatrix and ldmatrix.
  template <bool RowMajor>
  [[nodiscard]] WF_DEVICE int matrix_row() const {
    const int row = lane_ / 8 % 2 * 8;
    const int column = lane_ / 16 * 8;
    return RowMajor ? (row + lane_ % 8) * 128 + 2 * column : (column + lane_ % 8) * 32 + 2 * row;
  }

  // Each chunk's loads wait for the one before, so they must not go as far as memory.
  WF_DEVICE void prefetch(const OutputTile& output) const {
    const int row_shift = output.row_major ? 2 : 1;
    WF_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int line = 4 * first_row_ + i * kWarpSize + isa::fresh_lane();
      const int outer = line >> row_shift;
      const int inner = (line - (outer << row_shift)) * kChunkColumns;
      if (outer < output.outer && inner < output.inner)
        isa::prefetch_line(output.out.at(outer, inner));
    }
  }

  template <int Chunk = 0>
  WF_DEVICE void load_chunk(const OutputTile& output, int chunk) {
    if constexpr (Chunk + 1 < kChunks) {
      if (chunk > Chunk) return load_chunk<Chunk + 1>(output, chunk);
    }
    constexpr int kColumn = Chunk * kChunkColumns;
    const unsigned lane = isa::fresh_lane();
    const bool row_major = output.row_major;
    const int outer = static_cast<int>(row_major ? first_row_ + lane / 8 : kColumn + lane / 2);
    const int inner =
        static_cast<int>(row_major ? kColumn + lane % 8 * 8 : first_row_ + lane % 2 * 8);
    const int outer_step = row_major ? 4 : 16;
    const int outer_left = inner < output.inner ? output.outer - outer : 0;
    const char* source = output.out.at(outer, inner);
    WF_UNROLL
    for (int i = 0; i < 4; ++i, source += outer_step * output.out.outer_stride) {
      const Words<4> vector = isa::load_once(i * outer_step < outer_left, source);
      WF_UNROLL
      for (int j = 0; j < 4; ++j) pairs_[Chunk * kChunkPairs + 4 * i + j] = vector[j];
    }
    isa::keep_branch<Chunk>();
  }

  // The old output comes through the staging buffer, a chunk at a time.
  template <bool RowMajor>
  WF_DEVICE void add_output(Accumulators& acc, const WorkTile& work) {
    const OutputTile& output = work.output;
    WF_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      WF_UNROLL
      for (int i = 0; i < 4; ++i) {
        const uint32_t* four = pairs_ + chunk * kChunkPairs + 4 * i;
        isa::store_shared(rounded_at(16 * lane_, 512 * i),
                          Words<4>{{four[0], four[1], four[2], four[3]}});
      }
      isa::warp_barrier();
      const auto add = [&]<class T>(T) {
        WF_UNROLL
        for (int i = 0; i < kChunkPairs; i += 4) {
          add_staged<T, RowMajor>(acc.values + 2 * (chunk * kChunkPairs + i),
                                  rounded_at(matrix_row<RowMajor>(), i * (RowMajor ? 8 : 128)));
        }
      };
      output.out.type == FloatType::kBf16 ? add(Bf16()) : add(Fp16());
      isa::warp_barrier();
    }
  }

  template <class T>
  WF_DEVICE void round(const Accumulators& acc) {
    WF_UNROLL
    for (int i = 0; i < kPairs; ++i)
      pairs_[i] = isa::round_pair<T>(acc.values[2 * i], acc.values[2 * i + 1]);
  }

  template <bool RowMajor, int First, int End>
  WF_DEVICE void stage_rounded() const {
    const int own = matrix_row<RowMajor>();
    WF_UNROLL
    for (int first = First * kChunkPairs; first < End * kChunkPairs; first += kChunkPairs) {
      if (4 * first != column_) continue;
      WF_UNROLL
      for (int i = first; i < first + kChunkPairs; i += 4) {
        isa::store_matrices<!RowMajor>(rounded_at(own, i % kChunkPairs * (RowMajor ? 8 : 128)),
                                       {{pairs_[i], pairs_[i + 1], pairs_[i + 2], pairs_[i + 3]}});
      }
    }
    isa::warp_barrier();
  }

  template <bool RowMajor, int First, int End>
  WF_DEVICE void store_rounded(const WorkTile& work) const {
    stage_rounded<RowMajor, First, End>();
    constexpr int kLength = RowMajor ? kChunkColumns : 16;
    if (work.path != StorePath::kRoundedElements) {
      copy_out<RowMajor, Words<4>, 4>(work, lane_ / (kLength / 8), lane_ % (kLength / 8) * 8,
                                      256 / kLength);
      return;
    }
    // Neighbouring lanes store neighbouring elements, so any alignment costs the same.
    WF_NO_UNROLL
    for (int first = 0; first < kChunkColumns; first += kWarpSize) {
      if constexpr (RowMajor) {
        copy_out<true, uint16_t, 16>(work, 0, first + lane_, 1);
      } else {
        copy_out<false, uint16_t, 16>(work, first + lane_ / 16, lane_ % 16, 2);
      }
    }
  }

  // Of a lane's four pairs from `first` on.
  WF_DEVICE static char* held_at(const WorkTile& work, int first) {
    return work.gates + 16 * isa::thread_x() + first * 4 * HopperTile::kConsumerWarps * kWarpSize;
  }

  WF_DEVICE void hold_gate(const Accumulators& acc, const WorkTile& work) {
    round<Bf16>(acc);
    const int columns = work.tile.columns;
    WF_UNROLL
    for (int i = 0; i < Eager * kChunkPairs; i += 4) {
      isa::store_if(4 * i < columns, held_at(work, i),
                    Words<4>{{pairs_[i], pairs_[i + 1], pairs_[i + 2], pairs_[i + 3]}});
    }
  }

  // The last columns come first, which hides the loads of the others.
  WF_DEVICE void activate(const Accumulators& acc, const WorkTile& work) {
    const int columns = isa::uniform(work.tile.columns);
    WF_UNROLL
    for (int i = 0; i < Eager * kChunkPairs; i += 4) {
      const Words<4> held = isa::load_once(4 * i < columns, held_at(work, i));
      WF_UNROLL
      for (int j = 0; j < 4; ++j) pairs_[i + j] = held[j];
    }
    WF_UNROLL
    for (int first = kPairs - 8; first >= 0; first -= 8) {
      if (4 * first >= columns) continue;
      WF_UNROLL
      for (int i = first; i < first + 8; ++i)
        pairs_[i] = activate_pair(pairs_[i], acc.values[2 * i], acc.values[2 * i + 1]);
    }
  }

  template <int First, int End>
  WF_DEVICE void store_gated(const WorkTile& work) const {
    constexpr int kStep = kChunkColumns / 4;
    stage_rounded<false, First, End>();
    const int row = lane_ % 2 * 8;
    if (work.path == StorePath::kGatedVectors)
      return copy_out<false, Words<4>, 4>(work, lane_ / 2, row, kStep);
    const OutputTile& output = work.output;
    WF_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int column = column_ + i * kStep + lane_ / 2;
      const auto both = isa::load_shared<Words<4>>(rounded_at(16 * lane_, 512 * i));
      isa::store_if(column < output.outer && first_row_ + row < output.inner,
                    output.out.at(column, (first_row_ + row) / 2),
                    activate_interleaved(both, work.activation));
    }
  }

  // Stores one value from each of `Count` stored rows of the staged chunk.
  template <bool RowMajor, class Value, int Count>
  WF_DEVICE void copy_out(const WorkTile& work, int outer, int element, int outer_step) const {
    const OutputTile& output = work.output;
    const bool streaming = work.path == StorePath::kStreamingVectors;
    constexpr int kPitch = RowMajor ? 2 * kChunkColumns : 32;
    const int own = outer * kPitch + 2 * element;
    outer += RowMajor ? first_row_ : column_;
    element += RowMajor ? column_ : first_row_;
    const int outer_left = element < output.inner ? output.outer - outer : 0;
    const int64_t stride = outer_step * output.out.outer_stride;
    char* address = output.out.at(outer, element);
    constexpr int kBatch = sizeof(Value) == 16 ? 2 : 8;
    WF_UNROLL
    for (int first = 0; first < Count; first += kBatch) {
      Value values[kBatch];
      WF_UNROLL
      for (int i = 0; i < kBatch; ++i)
        values[i] = isa::load_shared<Value>(rounded_at(own, (first + i) * outer_step * kPitch));
      WF_UNROLL
      for (int i = 0; i < kBatch; ++i, address += stride) {
        const bool inside = (first + i) * outer_step < outer_left;
        if constexpr (sizeof(Value) == 16) {
          if (inside && streaming) isa::store_streaming(address, values[i]);
        }
        isa::store_if(inside && !streaming, address, values[i]);
      }
    }
  }

  template <bool RowMajor>
  WF_DEVICE void store_unrounded(const Accumulators& acc, int work) {
    const WorkTile& taken = WorkTile::at(work);
    if (first_row_ >= taken.tile.rows) return;
    if (taken.path == StorePath::kPartial) {
      store_partial<RowMajor>(acc, taken);
    } else {
      store_exactly<RowMajor, MaxWidth == HopperTile::kWide ? 4 : 1>(
          acc, taken.tile.columns, first_row_, staging_,
          [work]() -> const OutputTile& { return WorkTile::at(work).output; });
    }
  }

  // The workspace has room for whole tiles, and lanes hold whole sectors as they are.
  template <bool RowMajor>
  WF_DEVICE void store_partial(const Accumulators& acc, const WorkTile& work) const {
    const int row = first_row_ + lane_ / 4;
    const int column = lane_ % 4 * 2;
    const int columns = work.tile.columns;
    const auto pitch = static_cast<int>(work.output.out.outer_stride / 4);
    float* first = reinterpret_cast<float*>(work.output.out.data) +
                   (RowMajor ? row * pitch + column : column * pitch + row);
    float* second = first + (RowMajor ? 8 * pitch : pitch);
    WF_UNROLL
    for (int i = 0; i < Accumulators::kCount; i += 4) {
      if (i % 8 == 0 && 2 * i >= columns) break;
      const float* four = acc.values + i;
      if constexpr (RowMajor) {
        isa::store(first + 2 * i, Vector<float, 2>{{four[0], four[1]}});
        isa::store(second + 2 * i, Vector<float, 2>{{four[2], four[3]}});
      } else {
        WF_UNROLL
        for (int j = 0; j < 4; ++j) isa::store((j % 2 == 0 ? first : second) + j / 2 * 8, four[j]);
        first += 8 * pitch;
        second += 8 * pitch;
      }
    }
  }

  int lane_ = 0;
  int staging_;
  int first_row_;
  int work_ = kNoWork;
  int queue_barrier_ = 0;
  int column_ = 0;
  int loaded_chunks_ = kChunks;
  uint32_t pairs_[kPairs] = {};
};

}  // namespace wavefit
