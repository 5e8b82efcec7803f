// Global accesses behind a bounds check, which the simulator counts. A load that fails the check
// gives zeros.
#pragma once

namespace wavefit::isa {

template <class T>
WF_DEVICE T load_if(bool inside, const void* address) {
  return inside ? load<T>(address) : T{};
}

template <class T>
WF_DEVICE void store_if(bool inside, void* address, const T& value) {
  if (inside) store(address, value);
}

}  // namespace wavefit::isa
