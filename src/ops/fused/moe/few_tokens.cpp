#include "ops/fused/moe/few_tokens.h"

#include "ops/fused/moe/few_tokens_params.h"
#include "ops/fused/moe/hopper_kernel.h"
#include "ops/fused/moe/instances.h"
#include "ops/matmul/packed/launch.h"

namespace wavefit::moe {
namespace {

constexpr Instance<FewTokensVariant> kMma[] = {WF_KERNELS_moe_packed_mma(WF_INSTANCE)
                                                   WF_KERNELS_moe_direct_mma(WF_INSTANCE)};
constexpr Instance<FewTokensVariant> kWave[] = {WF_KERNELS_moe_wave(WF_INSTANCE)};

// A row of the activations is found by a 32-bit offset, and a tile of outputs by the grid's y.
constexpr int kMaxLength = 1 << 20;

std::optional<Layout> layout_of(const Experts& experts) {
  if (experts.k % packed::kOctet != 0 || experts.k == 0 || experts.k > kMaxLength) return {};
  if (experts.gate) return {};
  if (experts.quantized) {
    if (const auto& packed = experts.quantized->packed)
      return packed->format.has_order ? std::nullopt : std::optional(Layout::kPacked);
    const Weight4bit& weight = experts.quantized->bnb;
    const bool suits =
        experts.k % 64 == 0 && weight.block_shift >= 6 && is_aligned(weight.packed, 16);
    return suits ? std::optional(Layout::kCodebook) : std::nullopt;
  }
  const ElementType type = experts.encoding.type;
  const MatrixStack& values = experts.values;
  if (values.column_stride != 1 || !is_aligned(values.data, 16) ||
      (values.batch_stride | values.row_stride | experts.k) * size_of(type) % 16 != 0)
    return {};
  if (size_of(type) == 2) return Layout::kDense;
  if (type == ElementType::kInt8) return Layout::kInt8;
  return type == ElementType::kE4m3fn ? std::optional(Layout::kE4m3) : std::nullopt;
}

// Or 0, where experts would often be read twice and sorting is quicker.
int tile_tokens(Layout layout, const Routing& routing, bool on_mma) {
  const int likely = routing.likely_slots();
  if (on_mma && layout == Layout::kCodebook) return likely < 4 || routing.tokens == 4 ? 4 : 0;
  if (on_mma && likely <= 8) return 8;
  return likely <= 24 ? 16 : 0;
}

// One product's kernel, and what its workgroups may be.
class Kernel {
 public:
  static std::optional<Kernel> of(const Layer& layer, const Experts& experts, Layout layout,
                                  const Arch& arch) {
    if (layer.routing.slots() > FewTokensParams::kMaxSlots) return {};
    const PackedFormat format = experts.packed_format();
    const bool on_mma = arch.target.has_mma();
    const int tokens = tile_tokens(layout, layer.routing, on_mma);
    const FewTokensVariant variant = {layer.type, layout, format.code, tokens};
    const char* name = on_mma ? kernel_for(kMma, variant) : kernel_for(kWave, variant);
    if (name == nullptr || !(on_mma || WaveTile::is_built(arch.target, variant.packed())))
      return {};
    return Kernel(name, variant, format, arch);
  }

  // Of a workgroup, in which each warp holds at most this many tokens.
  [[nodiscard]] int max_warps(int tokens) const {
    const int in_registers = arch_.target.has_mma()
                                 ? variant_.max_warps()
                                 : WaveTile::max_threads(arch_.target, variant_.packed()) / lanes();
    return min(in_registers, (arch_.shared_bytes - kListBytes) / plan(1, tokens).warp_bytes);
  }

  // AMD's tables take long to fill, so more warps share them.
  [[nodiscard]] int usual_warps() const {
    return !arch_.target.has_mma() && table_bytes() > 0 ? 8 : 4;
  }

  [[nodiscard]] PackedPlan plan(int slices, int tokens) const {
    PackedPlan plan;
    const bool on_mma = arch_.target.has_mma();
    plan.slices = slices;
    plan.method = on_mma ? PackedMethod::kMma : PackedMethod::kWave;
    plan.schedule.tile_m = StripTile::kRows;
    plan.stage = PackedStageMap::of(format_, min(tokens, variant_.tokens));
    const bool has_stages = on_mma && variant_.layout == Layout::kPacked;
    const int sums = variant_.tokens * (on_mma ? StripTile::kTokenBytes : WaveTile::kTokenBytes);
    plan.warp_bytes = has_stages ? max(StripTile::kStages * plan.stage.bytes, sums) : sums;
    return plan;
  }

  // Gives `params` the place of its list.
  [[nodiscard]] Launch launch(FewTokensParams& params, Extent grid, int row_warps) const {
    params.list = max(row_warps * params.slices * params.warp_bytes, table_bytes()) + 4;
    int shared_bytes = params.list + 4 * params.routing.slots();
    // Workgroups that start early would otherwise crowd onto the first units to be free.
    if (params.waits_late && grid.x * grid.y <= arch_.compute_units)
      shared_bytes = max(shared_bytes, arch_.shared_bytes / 2 + 1024);
    return {name_, grid, {lanes(), params.slices, row_warps}, shared_bytes};
  }

 private:
  static constexpr int kListBytes = 4 * (FewTokensParams::kMaxSlots + 1);

  Kernel(const char* name, FewTokensVariant variant, PackedFormat format, const Arch& arch)
      : name_(name), variant_(variant), format_(format), arch_(arch) {}

  [[nodiscard]] int lanes() const { return arch_.target.wave_size; }
  [[nodiscard]] int table_bytes() const {
    if (arch_.target.has_mma())
      return variant_.layout == Layout::kCodebook ? PairTables::kBytes : 0;
    return WaveTile::has_tables(variant_.packed()) ? WaveTile::table_bytes(arch_.target) : 0;
  }

  const char* name_;
  FewTokensVariant variant_;
  PackedFormat format_;
  const Arch& arch_;
};

struct Operands {
  const Experts& experts;
  Product product;
  const void* rows;
  void* out;
  bool waits_late = false;
};

FewTokensParams params_of(const Layer& layer, const Operands& operands, const PackedPlan& plan) {
  const Experts& experts = operands.experts;
  const int outputs = operands.product == Product::kUp ? layer.inner() : layer.hidden();
  Matmul matmul = {};
  matmul.mma_a = experts.values;
  matmul.mma_b = {const_cast<void*>(operands.rows), 0, experts.k, 1};
  matmul.out = {operands.out, 0, 1, outputs};
  matmul.bias = experts.bias.transposed();
  matmul.bias_type = experts.bias_type;
  matmul.type = layer.type;
  matmul.m = experts.n;
  matmul.k = experts.k;
  matmul.batches = layer.routing.experts;
  const PackedOperands gemm = {matmul, experts.quantized.value_or(QuantizedWeight())};
  FewTokensParams params = {packed_params(plan, {&gemm, 1}),
                            layer.routing,
                            layer.activation,
                            operands.product,
                            layer.routing.slots() < layer.routing.experts,
                            outputs,
                            0};
  params.a_encoding = experts.encoding;
  params.waits_late = operands.waits_late;
  return params;
}

int code_bits(const Experts& experts) {
  if (!experts.quantized) return 8 * size_of(experts.encoding.type);
  return experts.quantized->packed ? bits_of(experts.quantized->packed->format.code) : 4;
}

// Each slot then reads its own expert. While few share one, that costs less than a third launch.
// Hopper's kernel cannot sum, but makes up for half of that launch.
bool sums_in_down(const Layer& layer, bool has_hopper_kernel) {
  const double launch_bytes = has_hopper_kernel ? 6e6 : 12e6;
  const double repeats = layer.routing.slots() - layer.routing.likely_experts();
  return repeats * layer.down.n * layer.down.k * code_bits(layer.down) / 8 <= launch_bytes &&
         (layer.routing.tokens == 1 || 2 * layer.routing.slots() <= layer.routing.experts);
}

// K is divided until there are enough warps to keep memory busy to the end. The more bytes a warp
// reads, the longer the last ones take.
int slices_for(double warps, const Experts& experts, int most, const Arch& arch) {
  const int bits = code_bits(experts);
  const double wanted = 8.0 * bits * arch.compute_units / warps;
  const int pieces = experts.k / (bits == 4 ? 1024 : 128);
  int slices = 1;
  while (2 * slices <= min(pieces, most) && slices < wanted) slices *= 2;
  return slices;
}

void multiply_by_experts(Steps& steps, const Layer& layer, const Kernel& kernel,
                         const Operands& operands) {
  const Routing& routing = layer.routing;
  const int pairs = ceil_div(operands.experts.n, StripTile::kRows);
  const int most = kernel.max_warps(routing.slots());
  const int slices =
      slices_for(routing.likely_experts() * pairs, operands.experts,
                 min(most, code_bits(operands.experts) == 16 ? 8 : 4), steps.gpu()->arch());
  const int row_warps = max(min(kernel.usual_warps(), most) / slices, 1);
  FewTokensParams params = params_of(layer, operands, kernel.plan(slices, routing.slots()));
  const Extent grid = {ceil_div(pairs, row_warps), min(routing.slots(), routing.experts)};
  const Launch launch = kernel.launch(params, grid, row_warps);
  steps.launch(launch, params);
}

void multiply_and_sum(Steps& steps, const Layer& layer, const Kernel& kernel,
                      const Operands& operands) {
  const Routing& routing = layer.routing;
  const int pairs = ceil_div(layer.hidden(), StripTile::kRows);
  const int slices = slices_for(1.0 * routing.slots() * pairs, layer.down,
                                kernel.max_warps(1) / routing.top, steps.gpu()->arch());
  FewTokensParams params = params_of(layer, operands, kernel.plan(slices, 1));
  const Launch launch = kernel.launch(params, {routing.tokens, pairs}, routing.top);
  steps.launch(launch, params);
}

// The kernels that can take one of the two products.
struct Kernels {
  std::optional<HopperKernel> hopper;
  std::optional<Kernel> portable;

  Kernels(const Layer& layer, const Experts& experts, const Arch& arch)
      : Kernels(layer, experts, layout_of(experts), arch) {}

  [[nodiscard]] bool has_any() const { return hopper || portable; }

  void multiply(Steps& steps, const Layer& layer, const Operands& operands) const {
    if (hopper) {
      PackedPlan plan;
      plan.schedule.tile_m = StripTile::kRows;
      plan.stage = PackedStageMap::of(operands.experts.packed_format(), hopper->tokens());
      hopper->launch(steps, params_of(layer, operands, plan));
    } else if (portable) {
      multiply_by_experts(steps, layer, *portable, operands);
    }
  }

 private:
  Kernels(const Layer& layer, const Experts& experts, std::optional<Layout> layout,
          const Arch& arch)
      : hopper(layout ? HopperKernel::of(layer, experts, *layout, arch) : std::nullopt),
        portable(layout ? Kernel::of(layer, experts, *layout, arch) : std::nullopt) {}
};

int64_t row_bytes(const Layer& layer, int length) { return int64_t{length} * size_of(layer.type); }

}  // namespace

bool forward_few_tokens(Steps& steps, const Layer& layer, void* out) {
  const Routing& routing = layer.routing;
  const bool on_strips = !layer.activation.is_gated() || layer.activation.interleaved ||
                         layer.inner() % packed::kStripRows == 0;
  if (steps.gpu() == nullptr || layer.saved != nullptr || layer.batch_invariant || !on_strips ||
      !is_aligned(layer.x, 16))
    return false;
  const Arch& arch = steps.gpu()->arch();
  const Kernels up(layer, layer.up, arch);
  const Kernels down(layer, layer.down, arch);
  if (!up.has_any() || !down.has_any()) return false;

  void* hidden = steps.take(routing.slots() * row_bytes(layer, layer.inner()));
  up.multiply(steps, layer, {layer.up, Product::kUp, layer.x, hidden});
  // After the shortest kernel of all, an early start costs more than it hides.
  const bool is_shortest = routing.tokens == 1 && code_bits(layer.up) == 4 && !up.hopper;
  const bool waits_late = arch.has_pdl && !is_shortest;
  if (down.portable && routing.top <= down.portable->max_warps(1) &&
      sums_in_down(layer, down.hopper.has_value())) {
    multiply_and_sum(steps, layer, *down.portable,
                     {layer.down, Product::kDownAndSum, hidden, out, waits_late});
    return true;
  }
  void* outputs = steps.take(routing.slots() * row_bytes(layer, layer.hidden()));
  down.multiply(steps, layer, {layer.down, Product::kDown, hidden, outputs, waits_late});
  steps.run(
      SumSlots{
          {routing.tokens, layer.hidden(), is_aligned(out, 16)}, routing, nullptr, outputs, out},
      layer.type);
  return true;
}

}  // namespace wavefit::moe
