// Decodes a packed byte into a register of two 16-bit values with one shared-memory lookup.
#pragma once

#include "isa/isa.h"
#include "ops/common/tiles.h"

namespace wavefit {

class PairTable {
 public:
  WF_DEVICE PairTable(int address, unsigned lane)
      : address_(address), lane_(lane), lane_column_(address + 4 * lane) {}

  // Warps 0 to `warps` - 1 each fill their share.
  template <class T>
  WF_DEVICE void fill(const Codebook& codebook, int warp, int warps) const {
    const float value = codebook.values[lane_ % 16];
    constexpr int kRowLanes = DecodeTables::kPairRowBytes / 16;
    WF_NO_UNROLL
    for (int first_code = warp; first_code < 16; first_code += warps) {
      WF_UNROLL
      for (int i = 0; i < 16; i += kWarpSize / kRowLanes) {
        const float second = isa::shuffle(value, i + lane_ / kRowLanes);
        const uint32_t pair = isa::round_pair<T>(codebook.values[first_code], second);
        const int row = address_ + (16 * first_code + i) * DecodeTables::kPairRowBytes;
        isa::store_shared(row + 16 * lane_, Words<4>{{pair, pair, pair, pair}});
      }
    }
  }

  [[nodiscard]] WF_DEVICE uint32_t decode(uint32_t packed, unsigned byte) const {
    return look_up(packed, selector(byte), lane_column_);
  }

  // The same in parts. One dot product picks the byte, scales it to a row and adds this lane's
  // column.
  [[nodiscard]] WF_DEVICE uint32_t column() const { return lane_column_; }
  WF_DEVICE static uint32_t selector(unsigned byte) {
    return uint32_t{DecodeTables::kPairRowBytes} << (8 * byte);
  }
  WF_DEVICE static uint32_t look_up(uint32_t packed, uint32_t selector, uint32_t column) {
    return isa::load_shared<uint32_t>(static_cast<int>(isa::dot4(packed, selector, column)));
  }

 private:
  int address_;
  unsigned lane_;
  uint32_t lane_column_;
};

}  // namespace wavefit
