#include "ops/matmul/portable/tile_drawing.h"

#include <vector>

#include "arch/banks.h"
#include "core/error.h"

namespace wavefit {
namespace {

constexpr int kMaxRows = 16;

template <class T>
std::string cell(const T& value, size_t width) {
  const std::string text = concat(value);
  return std::string(width - min(text.size(), width - 1), ' ') + text;
}

std::string draw_chunks(const SharedTile& layout, int banks) {
  constexpr int kSlots = SharedTile::kChunkSlots;
  std::string text = concat("  padded: each direct copy fills 1024 bytes, and ", layout.padding,
                            " bytes follow it\n    byte  bank  rows\n");
  for (int first = 0; first < min(layout.slots(), kMaxRows * kSlots); first += kSlots) {
    const int offset = layout.slot_offset(first);
    text += cell(offset, 8) + cell(offset / 4 % banks, 6) + " ";
    for (int slot = first; slot < first + kSlots; slot += layout.vectors)
      text += cell(layout.slot_coords(slot).row, 4);
    text += "\n";
  }
  return layout.slots() > kMaxRows * kSlots ? text + "     ...\n" : text;
}

std::string draw_swizzle(const SharedTile& layout, int banks) {
  std::string text =
      "  swizzled: each row has its 16-byte vectors in an order of its own\n"
      "    byte  bank  row  vectors\n";
  for (int row = 0; row < kMaxRows; ++row) {
    const int offset = layout.slot_offset(row * layout.vectors);
    text += cell(offset, 8) + cell(offset / 4 % banks, 6) + cell(row, 5) + " ";
    for (int slot = 0; slot < layout.vectors; ++slot)
      text += cell(layout.slot_coords(row * layout.vectors + slot).vector, 3);
    text += "\n";
  }
  return text + "     ...\n";
}

std::string draw_banks(const OperandTile& tile, const Phases& phases) {
  const int lanes = tile.fragment.lanes();
  const int bytes = tile.read_bytes();
  WaveAddresses addresses;
  for (int lane = 0; lane < lanes; ++lane) addresses[lane] = tile.offset(tile.first_read(0, lane));
  const int columns = 4 * phases.banks / bytes;
  std::string text =
      concat("  the lanes of one read of ", bytes,
             " bytes each, by bank: ", conflicts_under(phases, lanes, bytes, addresses),
             " conflicts\n    bank   ");
  for (int column = 0; column < columns; ++column) text += cell(column * bytes / 4, 3);
  for (int phase = 0; phase < lanes / phases.lanes; ++phase) {
    std::vector<std::string> readers(columns);
    for (int lane = 0; lane < lanes; ++lane) {
      if (phases.of(lane) != phase) continue;
      std::string& sharers = readers[addresses[lane] / bytes % columns];
      sharers += concat(sharers.empty() ? "" : "+", lane);
    }
    text += concat("\n    phase ", phase);
    for (const std::string& sharers : readers) text += cell(sharers.empty() ? "." : sharers, 3);
  }
  return text + "\n";
}

}  // namespace

std::string draw_tile(const char* operand, const OperandTile& tile) {
  const SharedTile layout = tile.layout();
  const Phases phases = read_phases(tile.fragment.target, tile.read_bytes());
  return concat(
      operand, ": ", layout.rows, " rows of ", 16 * layout.vectors, " bytes, ",
      tile.mn_major ? "MN-major" : "K-major", ", in ", tile.smem_stages(), " stages of ",
      layout.bytes(), " bytes\n",
      layout.padding > 0 ? draw_chunks(layout, phases.banks) : draw_swizzle(layout, phases.banks),
      draw_banks(tile, phases));
}

}  // namespace wavefit
