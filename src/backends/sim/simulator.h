// The wave simulator, as a GPU whose memory is the host's. A build without Boost.Context has
// absent.cpp in its place.
#pragma once

#include <memory>

#include "backends/gpu.h"
#include "backends/sim/report.h"

namespace wavefit::sim {

// Its launches are over when they return, and add to `report`.
std::unique_ptr<Gpu> make_simulator(const Arch& arch, Report& report);

}  // namespace wavefit::sim
