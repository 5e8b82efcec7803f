// The run-time shape of the Hopper main loop.
#pragma once

namespace wavefit {

struct HopperShape {
  int cluster;
};

}  // namespace wavefit
