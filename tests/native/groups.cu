// One tile of the shipped packed transpose, with the count of shared-memory groups chosen freely.
#include "ops/transpose/device/packed.h"
#include "probes.h"

namespace wavefit {
namespace {

template <int Groups>
struct FixedGroups {
  using Params = ProbeParams;
  static constexpr PackedTile kTile = {.bits = 8,
                                       .in_panels = 1,
                                       .out_panels = 1,
                                       .ragged = false,
                                       .spans = false,
                                       .threads = 256,
                                       .groups = Groups};

  static void run(const Params& p) {
    const TileWalk walk = {0, {}, {-1, -1}};
    const AxisSpan axis = {1, {}, {128}};
    PackedTranspose<kTile>::run({{p.in, p.out, {}, walk, 0, 0}, {128, 128, 0, true, axis, axis}});
  }
};

}  // namespace

WF_DEFINE_KERNEL(transpose_4_groups, FixedGroups<4>)
WF_DEFINE_KERNEL(transpose_8_groups, FixedGroups<8>)

}  // namespace wavefit
