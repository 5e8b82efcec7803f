// The activations of an expert layer, and their derivatives, for the kernels and the CPU.
#pragma once

#include "core/arithmetic.h"

namespace wavefit {

// In the order of wavefit_activation, from WAVEFIT_SWIGLU on.
enum class ActivationKind : uint8_t { kSwiglu, kGeglu, kGegluTanh, kClampedSwiglu, kRelu2 };

struct Activated {
  float value;
  float by_gate;  // its derivatives
  float by_up;
};

struct Activation {
  ActivationKind kind;
  bool interleaved;  // the weight's rows are gate and up in turn, and not all of gate first
  float alpha;       // these two are for the clamped form
  float limit;

  [[nodiscard]] WF_HOST_DEVICE bool is_gated() const { return kind != ActivationKind::kRelu2; }

  // Calls `use` with this. The commonest is a constant, which spares each element the branches.
  template <class Use>
  WF_HOST_DEVICE void specialize(const Use& use) const {
    if (kind == ActivationKind::kSwiglu)
      return use(Activation{ActivationKind::kSwiglu, false, 0, 0});
    use(*this);
  }

  // Comparisons keep a NaN, where min and max might not. `Math` has exp2 and reciprocal.
  template <class Math>
  [[nodiscard]] WF_HOST_DEVICE Activated of(float gate, float up) const {
    if (kind == ActivationKind::kRelu2) {
      const float positive = gate < 0 ? 0.0F : gate;
      return {positive * positive, 2 * positive, 0.0F};
    }
    if (kind != ActivationKind::kClampedSwiglu) return gated<Math>(gate, up);
    const float bounded = up > limit ? limit : up < -limit ? -limit : up;
    const Activated inside = gated<Math>(gate > limit ? limit : gate, bounded + 1);
    return {inside.value, gate > limit ? 0.0F : inside.by_gate,
            bounded != up ? 0.0F : inside.by_up};
  }

 private:
  // The gate multiplies itself by this function of itself, which rises from 0 to 1.
  struct Share {
    float value;
    float slope;
  };

  template <class Math>
  [[nodiscard]] WF_HOST_DEVICE Activated gated(float gate, float up) const {
    const Share share = kind == ActivationKind::kGeglu ? normal<Math>(gate) : logistic<Math>(gate);
    return {gate * share.value * up, (share.value + gate * share.slope) * up, gate * share.value};
  }

  // GELU's tanh form is a logistic function too.
  template <class Math>
  [[nodiscard]] WF_HOST_DEVICE Share logistic(float x) const {
    const bool is_gelu = kind == ActivationKind::kGegluTanh;
    const float linear = is_gelu ? 1.5957691F : kind == ActivationKind::kSwiglu ? 1.0F : alpha;
    const float cubic = is_gelu ? 0.07135482F * min(x * x, 1e6F) : 0.0F;
    const float value = Math::reciprocal(1 + Math::exp2(-kLog2E * x * (linear + cubic)));
    return {value, value * (1 - value) * (linear + 3 * cubic)};
  }

  // Formula 26.2.17 of Abramowitz and Stegun, which errs by less than 1e-7.
  template <class Math>
  WF_HOST_DEVICE static Share normal(float x) {
    const float density = 0.39894228F * Math::exp2(-0.5F * kLog2E * x * x);
    const float t = Math::reciprocal(1 + 0.2316419F * (x < 0 ? -x : x));
    const float tail =
        density * t *
        (0.31938153F + t * (-0.35656378F + t * (1.7814779F + t * (-1.821256F + t * 1.3302744F))));
    return {x < 0 ? tail : 1 - tail, density};
  }
};

}  // namespace wavefit
