// Takes a consumer warp's 16 rows of sums to the output, by way of its own piece of shared memory.
#pragma once

#include "isa/wide_wgmma.h"
#include "ops/matmul/hopper/device/jobs.h"
#include "ops/matmul/hopper/device/unaligned_stores.h"

namespace wavefit {

// A 16-bit result is rounded into half as many registers at once, which frees the sums for the next
// tile. Its stores then go out a chunk at a time while the tensor cores work on that.
// The first `Prompt` chunks go at once, where the main loop has no registers to keep them in.
template <int MostWidth, int Prompt>
class WarpStores {
 public:
  using Sums = isa::WideAccumulators<MostWidth>;

  WF_DEVICE WarpStores(int staging, int warp)
      : staging_(staging + warp * HopperShape::kStagingBytes), first_row_(16 * warp) {}

  [[nodiscard]] WF_DEVICE bool pending() const { return Prompt < kChunks && job_ != kNoJob; }

  // Room for a float for each column, beside the bias, while nothing is pending.
  [[nodiscard]] WF_DEVICE int scratch() const { return staging_ + HopperShape::kStagingBytes / 2; }

  // Nothing may be pending.
  WF_DEVICE void stage_bias(int job) {
    lane_ = isa::fresh_lane();
    const Job& whole = Job::at(job);
    if (whole.output.bias.data == nullptr || whole.path == StorePath::kExact) return;
    const OutputTile output = whole.output.rows(first_row_, 16);
    const bool along_lines = output.bias.outer_stride != 0;
    const int64_t stride = along_lines ? output.bias.outer_stride : output.bias.inner_stride;
    const int count = along_lines ? output.outer : output.inner;
    constexpr int kPerLane = MostWidth / kWarpSize;
    const char* source = output.bias.data + lane_ * stride;
    float values[kPerLane];
    WF_UNROLL
    for (int i = 0; i < kPerLane; ++i, source += kWarpSize * stride) {
      const bool inside = lane_ + i * kWarpSize < count && output.outer > 0 && output.inner > 0;
      values[i] = output.bias.type == FloatType::kFp32
                      ? isa::load_if<float>(inside, source)
                      : epilogue::widen(isa::load_if<uint16_t>(inside, source), output.bias.type);
    }
    WF_UNROLL
    for (int i = 0; i < kPerLane; ++i)
      isa::store_shared(staging_ + 4 * (lane_ + i * kWarpSize), values[i]);
    isa::warp_barrier();
  }

  // Takes over a job's finished sums. Its place in the queue is given up when they are stored.
  WF_DEVICE void take(Sums& sums, int job, int queue_barrier) {
    const Job& taken = Job::at(job);
    const OutputTile& output = taken.output;
    if (taken.path == StorePath::kPartial || taken.path == StorePath::kExact) {
      if (output.row_major) {
        store_unrounded<true>(sums, job);
      } else {
        store_unrounded<false>(sums, job);
      }
      release(queue_barrier);
      // Or the compiler would keep these alive all through the code above.
      WF_UNROLL
      for (uint32_t& pair : pairs_) pair = 0;
      return;
    }
    if (output.bias.data != nullptr)
      add_bias(sums, (output.bias.outer_stride != 0) == output.row_major);
    if (output.out.type == FloatType::kBf16) {
      round<Bf16>(sums);
    } else {
      round<Fp16>(sums);
    }
    job_ = job;
    queue_barrier_ = queue_barrier;
    column_ = 0;
    if (MostWidth == HopperTile::kWide && taken.path == StorePath::kShiftedVectors) {
      // Opaque, or the main loop would keep all that follows from them.
      store_unaligned(pairs_, output, isa::opaque(first_row_), isa::opaque(staging_));
      release(queue_barrier_);
      job_ = kNoJob;
      isa::clear(sums);  // which lends their registers to those stores
      return;
    }
    if constexpr (Prompt > 0) {
      WF_NO_UNROLL
      while (job_ != kNoJob && column_ < Prompt * kChunkColumns) store_next_chunk<0, Prompt>();
    }
  }

  // The chunk is one of those from `First` up to `End`.
  template <int First = Prompt, int End = MostWidth / 64>
  WF_DEVICE void store_next_chunk() {
    lane_ = isa::fresh_lane();
    const Job& job = Job::at(job_);
    if (job.output.row_major) {
      store_rounded<true, First, End>(job);
    } else {
      store_rounded<false, First, End>(job);
    }
    isa::warp_barrier();
    column_ += kChunkColumns;
    if (column_ < job.tile.columns) return;
    release(queue_barrier_);
    job_ = kNoJob;
  }

 private:
  static constexpr int kNoJob = -1;
  static constexpr int kPairs = Sums::kCount / 2;
  static constexpr int kChunkColumns = HopperShape::kStagingBytes / (16 * 2);
  static constexpr int kChunks = MostWidth / kChunkColumns;
  static constexpr int kChunkPairs = kChunkColumns / 4;

  // Each place is a lane's part and a constant one, which share no bits.
  [[nodiscard]] WF_DEVICE int rounded_at(int own, int constant) const {
    return staging_ + (staged_chunk_offset(own) ^ staged_chunk_offset(constant));
  }
  [[nodiscard]] WF_DEVICE int exact_at(int offset) const {
    return staging_ + (offset ^ (offset >> 2 & 0x60));
  }

  WF_DEVICE void add_bias(Sums& sums, bool by_row) const {
    if (by_row) {
      const float bias[] = {isa::load_shared<float>(staging_ + 4 * (lane_ / 4)),
                            isa::load_shared<float>(staging_ + 4 * (lane_ / 4 + 8))};
      WF_UNROLL
      for (int i = 0; i < Sums::kCount; ++i) isa::add_in_place(sums.values[i], bias[i / 2 % 2]);
    } else {
      WF_UNROLL
      for (int i = 0; i < Sums::kCount; i += 4) {
        const auto bias = isa::load_shared<Vector<float, 2>>(staging_ + 8 * i + lane_ % 4 * 8);
        WF_UNROLL
        for (int j = 0; j < 4; ++j) isa::add_in_place(sums.values[i + j], bias[j % 2]);
      }
    }
    isa::warp_barrier();
  }

  template <class T>
  WF_DEVICE void round(const Sums& sums) {
    WF_UNROLL
    for (int i = 0; i < kPairs; ++i)
      pairs_[i] = isa::round_pair<T>(sums.values[2 * i], sums.values[2 * i + 1]);
  }

  template <bool RowMajor, int First, int End>
  WF_DEVICE void stage_rounded() const {
    const int row = lane_ / 8 % 2 * 8;
    const int column = lane_ / 16 * 8;
    const int own =
        RowMajor ? (row + lane_ % 8) * 128 + 2 * column : (column + lane_ % 8) * 32 + 2 * row;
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
  WF_DEVICE void store_rounded(const Job& job) const {
    stage_rounded<RowMajor, First, End>();
    constexpr int kLength = RowMajor ? kChunkColumns : 16;
    if (job.path != StorePath::kRoundedElements) {
      copy_out<RowMajor, Words<4>, 4>(job, lane_ / (kLength / 8), lane_ % (kLength / 8) * 8,
                                      256 / kLength);
      return;
    }
    // Neighbouring lanes store neighbouring elements, so any alignment costs the same.
    WF_NO_UNROLL
    for (int first = 0; first < kChunkColumns; first += kWarpSize) {
      if constexpr (RowMajor) {
        copy_out<true, uint16_t, 16>(job, 0, first + lane_, 1);
      } else {
        copy_out<false, uint16_t, 16>(job, first + lane_ / 16, lane_ % 16, 2);
      }
    }
  }

  // Stores what is at one place in `Count` lines of the staged chunk.
  template <bool RowMajor, class Piece, int Count>
  WF_DEVICE void copy_out(const Job& job, int line, int element, int line_step) const {
    const OutputTile& output = job.output;
    const bool streams = job.path == StorePath::kStreamedVectors;
    constexpr int kLineBytes = RowMajor ? 2 * kChunkColumns : 32;
    const int own = line * kLineBytes + 2 * element;
    line += RowMajor ? first_row_ : column_;
    element += RowMajor ? column_ : first_row_;
    const int lines_left = element < output.inner ? output.outer - line : 0;
    const int64_t step = line_step * output.out.outer_stride;
    char* address = output.out.at(line, element);
    constexpr int kBatch = sizeof(Piece) == 16 ? 2 : 8;
    WF_UNROLL
    for (int first = 0; first < Count; first += kBatch) {
      Piece pieces[kBatch];
      WF_UNROLL
      for (int i = 0; i < kBatch; ++i)
        pieces[i] = isa::load_shared<Piece>(rounded_at(own, (first + i) * line_step * kLineBytes));
      WF_UNROLL
      for (int i = 0; i < kBatch; ++i, address += step) {
        const bool inside = (first + i) * line_step < lines_left;
        if constexpr (sizeof(Piece) == 16) {
          if (inside && streams) isa::store_streaming(address, pieces[i]);
        }
        isa::store_if(inside && !streams, address, pieces[i]);
      }
    }
  }

  template <bool RowMajor>
  WF_DEVICE void store_unrounded(const Sums& sums, int job) {
    const Job& taken = Job::at(job);
    if (first_row_ >= taken.tile.rows) return;
    if (taken.path == StorePath::kPartial) {
      store_partial<RowMajor>(sums, taken);
    } else {
      store_exactly<RowMajor>(sums, job);
    }
  }

  // The workspace has room for whole tiles, and lanes hold whole sectors as they are.
  template <bool RowMajor>
  WF_DEVICE void store_partial(const Sums& sums, const Job& job) const {
    const int row = first_row_ + lane_ / 4;
    const int column = lane_ % 4 * 2;
    const int columns = job.tile.columns;
    const auto pitch = static_cast<int>(job.output.out.outer_stride / 4);
    float* first = reinterpret_cast<float*>(job.output.out.data) +
                   (RowMajor ? row * pitch + column : column * pitch + row);
    float* second = first + (RowMajor ? 8 * pitch : pitch);
    WF_UNROLL
    for (int i = 0; i < Sums::kCount; i += 4) {
      if (i % 8 == 0 && 2 * i >= columns) break;
      const float* four = sums.values + i;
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

  // For fp32 results, accumulation, and a bias that is a matrix.
  template <bool RowMajor>
  WF_DEVICE void store_exactly(const Sums& sums, int job) {
    constexpr int kColumns = kChunkColumns / 2;
    constexpr int kSums = kColumns / 2;
    constexpr int kLineLanes = (RowMajor ? kColumns : 16) / kFloat4Size;
    const int columns = Job::at(job).tile.columns;
    WF_NO_UNROLL
    for (int column = 0; column < columns; column += kColumns) {
      lane_ = isa::fresh_lane();
      WF_UNROLL
      for (int first = 0; first < Sums::kCount; first += kSums) {
        if (2 * first == column) stage_exactly<RowMajor, kSums>(sums.values + first);
      }
      isa::warp_barrier();
      constexpr int kRuns = MostWidth == HopperTile::kWide ? 4 : 1;  // as many as there is room for
      WF_NO_UNROLL
      for (int first = 0; first < 4; first += kRuns) {
        lane_ = isa::fresh_lane();
        Float4 runs[kRuns];
        WF_UNROLL
        for (int i = 0; i < kRuns; ++i)
          runs[i] = isa::load_shared<Float4>(exact_at(16 * lane_) + 512 * (first + i));
        // Read afresh, or the addresses that the compiler works out ahead would not fit.
        finish_vectors<true>(
            runs, Job::at(job).output,
            {(RowMajor ? first_row_ : column) + (first * kWarpSize + lane_) / kLineLanes,
             (RowMajor ? column : first_row_) + lane_ % kLineLanes * kFloat4Size,
             kWarpSize / kLineLanes});
      }
      isa::warp_barrier();
    }
  }

  template <bool RowMajor, int Count>
  WF_DEVICE void stage_exactly(const float* sums) const {
    const int first = RowMajor ? lane_ / 4 * 128 + lane_ % 4 * 8 : lane_ % 4 * 128 + lane_ / 4 * 4;
    WF_UNROLL
    for (int i = 0; i < Count; i += RowMajor ? 2 : 1) {
      if constexpr (RowMajor) {
        isa::store_shared(exact_at(first + i / 4 * 32) + i % 4 * 512,
                          Vector<float, 2>{{sums[i], sums[i + 1]}});
      } else {
        isa::store_shared(exact_at(first + i % 2 * 64 + i / 2 % 2 * 32) + i / 4 * 512, sums[i]);
      }
    }
  }

  int lane_ = 0;
  int staging_;
  int first_row_;
  int job_ = kNoJob;
  int queue_barrier_ = 0;
  int column_ = 0;
  uint32_t pairs_[kPairs] = {};
};

}  // namespace wavefit
