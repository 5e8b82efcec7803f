// What the host passes to the expert kernels for few tokens.
#pragma once

#include "ops/common/activation.h"
#include "ops/fused/moe/routing.h"
#include "ops/matmul/packed/config.h"

namespace wavefit::moe {

enum class Layout : uint8_t { kPacked, kCodebook, kDense, kE4m3, kInt8 };

struct FewTokensVariant {
  FloatType type;
  Layout layout;
  PackedCode code;  // if it is packed, and else int4
  int tokens;

  bool operator==(const FewTokensVariant&) const = default;

  // On NVIDIA, as many as the registers allow.
  [[nodiscard]] WF_HOST_DEVICE constexpr int max_warps() const {
    const bool has_bytes =
        code == PackedCode::kInt8 || layout == Layout::kE4m3 || layout == Layout::kInt8;
    return tokens <= 8 && !has_bytes ? 16 : 12;
  }

  [[nodiscard]] WF_HOST_DEVICE constexpr PackedVariant packed() const {
    return {type, code, tokens, layout == Layout::kCodebook};
  }
};

enum class Product : uint8_t {
  kUp,          // from each token to its slots' activations
  kDown,        // from those to the slots' outputs
  kDownAndSum,  // or to the tokens' results: a workgroup takes all the slots of one token
};

// `matmul` has the weight as mma_a. The columns of its `out` are slots, or tokens if it sums.
struct FewTokensParams : PackedParams {
  static constexpr int kMaxSlots = 1024;

  Routing routing;
  Activation activation;
  Product product;
  bool by_slots;  // the grid has the slots along y, and not the experts
  int outputs;    // of each expert
  int list;       // where the workgroup's slots start in shared memory, after their count

  // The previous kernel is this layer's, so all but mma_b may be read before the PDL wait.
  bool waits_late = false;

  [[nodiscard]] WF_HOST_DEVICE bool is_gated() const {
    return product == Product::kUp && activation.is_gated();
  }

  // Of one warp.
  [[nodiscard]] WF_HOST_DEVICE int warp_outputs() const {
    return is_gated() ? packed::kStripRows : StripTile::kRows;
  }
};

}  // namespace wavefit::moe
