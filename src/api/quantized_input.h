// The GEMMs that first quantise `a` to suit an 8-bit weight.
#pragma once

#include <type_traits>

#include "api/eight_bit.h"

namespace wavefit {

struct Gemm8Arguments {
  const wavefit_tensor* a;
  const wavefit_scaled_weight* weight;
  const wavefit_tensor* scale_a;
  const wavefit_tensor* scale_b;
  const wavefit_tensor* offs;
  const wavefit_tensor* bias;
  const wavefit_tensor* out;
};

// The 8-bit `a` and its scales start the workspace, and the GEMM gets the rest.
struct QuantizedInput {
  QuantizedInput(const Gemm8Arguments& arguments, const wavefit_scaled_gemm_options& options);

  // The GEMM sees neither the caller's `a` nor all of the workspace, so it cannot check these.
  void check_memory(const Gemm8Arguments& arguments, std::span<const Footprint> inputs,
                    size_t needed) const;

  wavefit_tensor a{};
  wavefit_tensor scales{};
  int32_t scaling = WAVEFIT_PER_ROW;
  size_t bytes = 0;
  wavefit_buffer workspace;
  wavefit_scaled_gemm_options gemm_options;
  Footprint weight{};
};

// One call, checked and planned. `make_gemm` takes the QuantizedInput, and gives a MatmulCall.
template <class MakeGemm>
class Gemm8Call {
 public:
  Gemm8Call(const Gemm8Arguments& arguments, const wavefit_scaled_gemm_options& options,
            const MakeGemm& make_gemm)
      : arguments_(arguments),
        input_(arguments, options),
        quantize_(arguments.a, input_.scaling, &input_.a, &input_.scales,
                  {.struct_size = 0, .stream = options.stream, .workspace = {}}, arguments.scale_a),
        gemm_(make_gemm(arguments, input_)) {}
  Gemm8Call(const Gemm8Call&) = delete;
  Gemm8Call& operator=(const Gemm8Call&) = delete;

  [[nodiscard]] size_t workspace_bytes() const { return input_.bytes + gemm_.workspace_bytes(); }
  [[nodiscard]] size_t workspace_bound() const { return input_.bytes + gemm_.workspace_bound(); }

  void run() const {
    input_.check_memory(arguments_, quantize_.inputs(), workspace_bytes());
    quantize_.run();
    gemm_.run();
  }

 private:
  Gemm8Arguments arguments_;
  QuantizedInput input_;
  Quantize8Call quantize_;
  std::invoke_result_t<MakeGemm, Gemm8Arguments, QuantizedInput> gemm_;
};

}  // namespace wavefit
