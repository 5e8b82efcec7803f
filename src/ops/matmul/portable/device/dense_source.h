// Brings a 16-bit operand's steps into shared memory.
#pragma once

#include "ops/common/device/elements.h"
#include "ops/common/device/unaligned.h"
#include "ops/matmul/portable/device/fragments.h"
#include "ops/matmul/portable/device/region.h"

namespace wavefit::portable {

// A source moves a step in pieces, which the main loop spreads among its arithmetic. A piece is
// fetched, and if that left it in registers, it is deposited one step later.
//
// Here piece i of thread t is the vector in slot i * threads + t, so the layout decides what a
// thread reads, and its writes never conflict.
template <OperandTile O>
class DenseSource {
 public:
  static constexpr int kPieces = O.vectors();

  template <class Tables>
  WF_DEVICE DenseSource(const OperandView& view, const Region<O>& region, const Seat& seat,
                        const Tables& /*tables*/)
      : stride_(isa::opaque(static_cast<int>(Region<O>::run_stride(view) * kElementBytes))) {
    constexpr OperandTile kTile = O;
    const Spot first = kTile.spot_of(kTile.layout().place_in(seat.thread));
    mask_ = region.mask_from(first);
    next_ = static_cast<const uint8_t*>(view.stack.data) + kElementBytes * view.index(first);
    slot_ = kTile.layout().slot_offset(kByWave ? seat.wave * kTile.fragment.lanes() : seat.thread);
  }

  template <class Tables>
  WF_DEVICE static bool is_aligned(const OperandView& view, const Tables& /*tables*/) {
    const auto* origin =
        static_cast<const uint8_t*>(view.stack.data) + kElementBytes * view.index({0, 0});
    return O.feed == Feed::kRealigned || wavefit::is_aligned(origin, 16);
  }

  // What fails its check becomes zero.
  template <bool Checked>
  WF_DEVICE void fetch(int piece, int buffer, int step) {
    constexpr OperandTile kTile = O;
    constexpr SharedTile kLayout = O.layout();
    static_assert(kPieces == 1 || kLayout.place_in(O.threads).vector == 0);
    const VectorPlace distance = kLayout.place_in(piece * O.threads);
    const uint8_t* source = next_ + uint64_t{stride_} * static_cast<uint32_t>(distance.run);

    const bool inside = !Checked || mask_.takes(step * O.depth, kTile.spot_of(distance));
    if constexpr (O.feed == Feed::kCopied) {
      copy<Checked>(inside, address(piece, buffer), source);
    } else if constexpr (O.feed == Feed::kLoaded) {
      held_[piece][0] = load<Checked>(inside, source);
    } else {
      const uint8_t* aligned = source - shift(piece);
      held_[piece][0] = load<Checked>(inside, aligned);
      held_[piece][1] = load<Checked>(inside, aligned + 16);
    }
  }

  WF_DEVICE void deposit(int piece, int buffer) const {
    if constexpr (O.feed == Feed::kLoaded) {
      isa::store_shared(address(piece, buffer), held_[piece][0]);
    } else if constexpr (O.feed == Feed::kRealigned) {
      isa::store_shared(address(piece, buffer),
                        shift_bytes(held_[piece][0], held_[piece][1], shift(piece)));
    }
  }

  WF_DEVICE void advance() { next_ += uint64_t{O.mn_major ? stride_ : kElementBytes} * O.depth; }

  // The slow way to a vector, for any strides. Of its elements, those from `begin` to `end` exist.
  [[nodiscard]] WF_DEVICE Words<4> gather(const OperandView& view, Spot spot, int begin,
                                          int end) const {
    const int64_t stride = O.mn_major ? view.stack.row_stride : view.stack.column_stride;
    const auto* first = static_cast<const uint16_t*>(view.stack.data) + view.index(spot);
    return gather_vector(first + begin * stride, stride, -begin, end - begin);
  }

 private:
  static constexpr int kElementBytes = OperandTile::kElementBytes;
  static constexpr bool kByWave = O.feed == Feed::kCopied && O.fragment.target.copies_by_wave;

  [[nodiscard]] WF_DEVICE int address(int piece, int buffer) const {
    constexpr SharedTile kLayout = O.layout();
    return buffer + slot_ + kLayout.slot_offset(piece * O.threads);
  }

  // A step moves by a multiple of 16 bytes, so this stays the same.
  [[nodiscard]] WF_DEVICE unsigned shift(int piece) const {
    constexpr SharedTile kLayout = O.layout();
    return (reinterpret_cast<uintptr_t>(next_) +
            stride_ * kLayout.place_in(piece * O.threads).run) %
           16;
  }

  template <bool Checked>
  WF_DEVICE static Words<4> load(bool inside, const uint8_t* source) {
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
  FetchMask mask_;
  int slot_;
  Words<4> held_[kPieces][O.feed == Feed::kRealigned ? 2 : 1] = {};
};

}  // namespace wavefit::portable
