// Plans and launches Hopper's kernel for 4-bit experts with few tokens.
#pragma once

#include <optional>

#include "ops/fused/moe/few_tokens_params.h"
#include "ops/fused/moe/steps.h"

namespace wavefit::moe {

class HopperKernel {
 public:
  // Nothing, if it does not take the weight or another kernel is quicker.
  static std::optional<HopperKernel> of(const Layer& layer, const Experts& experts, Layout layout,
                                        const Arch& arch);

  [[nodiscard]] int tokens() const { return variant_.tokens; }

  void launch(Steps& steps, const FewTokensParams& given) const;

 private:
  HopperKernel(const char* name, FewTokensVariant variant) : name_(name), variant_(variant) {}

  const char* name_;
  FewTokensVariant variant_;
};

}  // namespace wavefit::moe
