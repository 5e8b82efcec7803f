// Loads a 16-bit operand's K blocks into shared memory.
#pragma once

#include "ops/common/device/elements.h"
#include "ops/common/device/unaligned.h"
#include "ops/matmul/portable/device/fragments.h"
#include "ops/matmul/portable/device/region.h"

namespace wavefit::portable {

// A loader moves a K block in 16-byte vectors, which the main loop spreads among its MMAs. If
// load() leaves a vector in registers, store() writes it a K block later. `stage` is an address.
//
// Thread t's vector i is slot i * threads + t, so the layout decides what a thread loads, and its
// stores have no bank conflicts.
template <OperandTile O>
class DenseLoader {
 public:
  static constexpr int kVectors = O.vectors();

  template <class Tables>
  WF_DEVICE DenseLoader(const OperandView& view, const Region<O>& region,
                        const ThreadCoords& thread, const Tables& /*tables*/)
      : stride_(isa::opaque(static_cast<int>(Region<O>::leading_dim(view) * kElementBytes))) {
    constexpr OperandTile kTile = O;
    const MatrixCoords first = kTile.coords_of(kTile.layout().slot_coords(thread.index));
    mask_ = region.mask_from(first);
    next_ = static_cast<const uint8_t*>(view.stack.data) + kElementBytes * view.index(first);
    slot_ =
        kTile.layout().slot_offset(kByWave ? thread.wave * kTile.fragment.lanes() : thread.index);
  }

  template <class Tables>
  WF_DEVICE static bool is_aligned(const OperandView& view, const Tables& /*tables*/) {
    const auto* origin =
        static_cast<const uint8_t*>(view.stack.data) + kElementBytes * view.index({0, 0});
    return O.path == LoadPath::kRealigned || wavefit::is_aligned(origin, 16);
  }

  // What fails its check becomes zero.
  template <bool Checked>
  WF_DEVICE void load(int vector, int stage, int k_block) {
    constexpr OperandTile kTile = O;
    constexpr SharedTile kLayout = O.layout();
    static_assert(kVectors == 1 || kLayout.slot_coords(O.threads).vector == 0);
    const SharedCoords distance = kLayout.slot_coords(vector * O.threads);
    const uint8_t* source = next_ + uint64_t{stride_} * static_cast<uint32_t>(distance.row);

    const bool inside = !Checked || mask_.contains(k_block * O.block_k, kTile.coords_of(distance));
    if constexpr (O.path == LoadPath::kAsync) {
      copy<Checked>(inside, address(vector, stage), source);
    } else if constexpr (O.path == LoadPath::kRegisters) {
      regs_[vector][0] = load_vector<Checked>(inside, source);
    } else {
      const uint8_t* aligned = source - shift(vector);
      regs_[vector][0] = load_vector<Checked>(inside, aligned);
      regs_[vector][1] = load_vector<Checked>(inside, aligned + 16);
    }
  }

  WF_DEVICE void store(int vector, int stage) const {
    if constexpr (O.path == LoadPath::kRegisters) {
      isa::store_shared(address(vector, stage), regs_[vector][0]);
    } else if constexpr (O.path == LoadPath::kRealigned) {
      isa::store_shared(address(vector, stage),
                        shift_bytes(regs_[vector][0], regs_[vector][1], shift(vector)));
    }
  }

  WF_DEVICE void advance() { next_ += uint64_t{O.mn_major ? stride_ : kElementBytes} * O.block_k; }

  // The slow path, for any strides. Only the vector's elements from `begin` to `end` exist.
  [[nodiscard]] WF_DEVICE Words<4> gather(const OperandView& view, MatrixCoords coords, int begin,
                                          int end) const {
    const int64_t stride = O.mn_major ? view.stack.row_stride : view.stack.column_stride;
    const auto* first = static_cast<const uint16_t*>(view.stack.data) + view.index(coords);
    return gather_vector(first + begin * stride, stride, -begin, end - begin);
  }

 private:
  static constexpr int kElementBytes = OperandTile::kElementBytes;
  static constexpr bool kByWave = O.path == LoadPath::kAsync && O.fragment.target.copies_by_wave;

  [[nodiscard]] WF_DEVICE int address(int vector, int stage) const {
    constexpr SharedTile kLayout = O.layout();
    return stage + slot_ + kLayout.slot_offset(vector * O.threads);
  }

  // A K block is a multiple of 16 bytes, so this stays the same.
  [[nodiscard]] WF_DEVICE unsigned shift(int vector) const {
    constexpr SharedTile kLayout = O.layout();
    return (reinterpret_cast<uintptr_t>(next_) +
            stride_ * kLayout.slot_coords(vector * O.threads).row) %
           16;
  }

  template <bool Checked>
  WF_DEVICE static Words<4> load_vector(bool inside, const uint8_t* source) {
    return Checked ? isa::load_if<Words<4>>(inside, source) : isa::load<Words<4>>(source);
  }

  template <bool Checked>
  WF_DEVICE static void copy(bool inside, int to, const uint8_t* source) {
    if constexpr (kByWave && Checked) {
      isa::copy_wave_async_if<16>(inside, to, source);
    } else if constexpr (kByWave) {
      isa::copy_wave_async<16>(to, source);
    } else if constexpr (Checked) {
      isa::copy_async_if(inside, to, source);
    } else {
      isa::copy_async(to, source);
    }
  }

  const uint8_t* next_;
  uint32_t stride_;
  LoadMask mask_;
  int slot_;
  Words<4> regs_[kVectors][O.path == LoadPath::kRealigned ? 2 : 1] = {};
};

}  // namespace wavefit::portable
