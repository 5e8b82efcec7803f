#include "backends/sim/simulator.h"
#include "core/error.h"

namespace wavefit::sim {

std::unique_ptr<Gpu> make_simulator(const Arch& /*arch*/, Report& /*report*/) {
  fail(WAVEFIT_UNAVAILABLE, "wavefit was built without Boost.Context, so it has no simulator");
}

}  // namespace wavefit::sim
