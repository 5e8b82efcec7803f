// One warp's own pipeline of K blocks in shared memory. No other warp waits for it.
#pragma once

#include "ops/matmul/packed/device/kernel.h"

namespace wavefit {

template <class T, int Cells, int Tokens>
class WarpPipeline {
 public:
  static constexpr int kBlockBytes = Cells * packed::kCellBytes;  // of one strip

  WF_DEVICE WarpPipeline(const PackedParams& p, const PackedWork& work, int memory)
      : p_(p),
        memory_(memory),
        stage_(memory),
        lane_(isa::thread_x()),
        record_bytes_(p.stage.record_bytes),
        tokens_(work.tokens - lane_ / 16),
        blocks_left_(work.end_block - work.first_block),
        is_routed_(work.is_routed) {
    const int first = work.first_block;
    WF_UNROLL
    for (int s = 0; s < kStrips; ++s) {
      cells_[s] = work.strip(s) + (first * kBlockBytes + 16 * lane_);
      records_[s] =
          work.strip(s) + (p.parts[0].weight.records + first * record_bytes_ + 16 * lane_);
    }
    const int k = first * packed::kBlockK + lane_ % 16 * packed::kOctet;
    k_left_ = p.matmul.k - k;
    const int row = is_routed_ ? 0 : work.first_token + lane_ / 16;
    activations_ = p.matmul.mma_b.at<const T>(work.batch, row, 0) + k;
    WF_UNROLL
    for (int i = 0; i < Tokens / 2 && is_routed_; ++i) {
      routed_rows_[i] = work.token_row(min(2 * i + lane_ / 16, work.tokens - 1)) *
                        static_cast<uint32_t>(p.matmul.mma_b.row_stride);
    }
  }

  // Asks L2 for the first K block, which is allowed before the PDL wait. Where there are few, a
  // second would hold up the previous kernel by more than it gains.
  WF_DEVICE void prefetch() const {
    if (blocks_left_ <= 0) return;
    WF_UNROLL
    for (int s = 0; s < kStrips; ++s) {
      if (16 * lane_ < record_bytes_) isa::prefetch_line(records_[s]);
      if (lane_ >= kBlockBytes / kCacheLineBytes) continue;
      const uint8_t* line = cells_[s] + lane_ * (kCacheLineBytes - 16);
      isa::prefetch_line(line);
      if (blocks_left_ > kFewBlocks * p_.slices) isa::prefetch_line(line + p_.slices * kBlockBytes);
    }
  }

  WF_DEVICE void fill() {
    WF_NO_UNROLL
    for (int stage = 0; stage < StripTile::kStages; ++stage) refill();
  }

  // Gives the stage that has the next K block.
  [[nodiscard]] WF_DEVICE int wait() const {
    isa::wait_for_copies<StripTile::kStages - 1>();
    isa::warp_barrier();
    return stage_;
  }

  // Starts to copy a later K block over that stage.
  WF_DEVICE void refill() {
    isa::warp_barrier();
    copy_block(blocks_left_ > 0);
    isa::commit_copies();
    blocks_left_ -= p_.slices;
    stage_ += p_.stage.bytes;
    if (stage_ == memory_ + StripTile::kStages * p_.stage.bytes) stage_ = memory_;
  }

 private:
  static constexpr int kStrips = StripTile::kStrips;
  static constexpr int kFewBlocks = 12;

  // Or the compiler would work each address out anew, in three times the instructions.
  template <class Element>
  WF_DEVICE static void advance(const Element*& pointer, unsigned count) {
    pointer = isa::opaque_address(pointer + count);
  }

  WF_DEVICE void copy_block(bool exists) {
    const int own = stage_ + 16 * lane_;
    WF_UNROLL
    for (int s = 0; s < kStrips; ++s) {
      WF_UNROLL
      for (int byte = 0; byte < kBlockBytes; byte += 16 * kWarpSize)
        isa::copy_when(exists, own + s * kBlockBytes + byte, cells_[s] + byte);
      isa::copy_reading_ahead_when(exists && 16 * lane_ < record_bytes_,
                                   own + kStrips * kBlockBytes + s * record_bytes_, records_[s]);
      advance(cells_[s], p_.slices * kBlockBytes);
      advance(records_[s], p_.slices * record_bytes_);
    }
    // Half a warp takes a token.
    const int first =
        stage_ + p_.stage.activations + PackedStageMap::vector(lane_ / 16, lane_ % 16);
    const T* source = activations_;
    WF_UNROLL
    for (int token = 0; token < Tokens; token += 2, source += 2 * p_.matmul.mma_b.row_stride) {
      isa::copy_through_l1_when(exists && token < tokens_, k_left_ > 0,
                                first + token * PackedStageMap::kTokenBytes,
                                is_routed_ ? activations_ + routed_rows_[token / 2] : source);
    }
    advance(activations_, p_.slices * packed::kBlockK);
    k_left_ -= p_.slices * packed::kBlockK;
  }

  const PackedParams& p_;
  int memory_;
  int stage_;
  int lane_;
  int record_bytes_;
  int tokens_;       // from this lane's first on
  int blocks_left_;  // counting the other slices'
  bool is_routed_;
  uint32_t routed_rows_[Tokens / 2] = {};  // where each starts
  int k_left_;                             // of this lane
  const uint8_t* cells_[kStrips];
  const uint8_t* records_[kStrips];
  const T* activations_;
};

}  // namespace wavefit
