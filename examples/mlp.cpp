// Runs the first MLP block of a Llama-like checkpoint in NF4, with three calls, and checks it.
//   mlp_cpp FOLDER   which holds config.json and a model.safetensors in bf16, as SmolLM2-135M does
#include <cmath>
#include <filesystem>
#include <iostream>

#include "checkpoint.hpp"
#include "memory.hpp"

namespace {

struct HostTensor {
  std::vector<int64_t> sizes;
  std::vector<Bf16> values;
};

HostTensor read_tensor(const std::filesystem::path& path, const std::string& name) {
  const StoredTensor stored = Safetensors(path).read("model.layers.0." + name, {"BF16"});
  return {stored.sizes, stored.values<Bf16>()};
}

// A weight in NF4, with the memory that holds it.
struct Projection {
  Projection(const HostTensor& dense, wf::Device device)
      : weight(wf::weight_4bit(dense.sizes, {}, device)),
        storage(device, wf::storage_bytes(weight)) {
    wf::bind_storage(weight, storage.buffer());
    const Memory values(device, dense.values);
    const wf::Tensor w = wf::tensor(values.data(), WAVEFIT_BF16, dense.sizes, device);
    const Memory workspace(device, wf::quantize_4bit_workspace(w, weight));
    wf::quantize_4bit(w, weight, {.workspace = workspace.buffer()});
  }

  // The reference, in double precision on the host.
  [[nodiscard]] std::vector<double> times(const std::vector<double>& x) const {
    const int64_t n = weight.sizes[0];
    const int64_t k = weight.sizes[1];
    const Memory dense(weight.device, n * k * sizeof(float));
    wf::dequantize_4bit(weight, wf::tensor(dense.data(), WAVEFIT_FP32, {n, k}, weight.device));
    const auto values = dense.read<float>();
    std::vector<double> y(n);
    for (int64_t i = 0; i < n * k; ++i) y[i / k] += values[i] * x[i % k];
    return y;
  }

  wf::Weight4bit weight;
  Memory storage;
};

class Mlp {
 public:
  Mlp(const std::filesystem::path& folder, wf::Device device)
      : device_(device),
        eps_(read_json(folder / "config.json").at("rms_norm_eps")),
        norm_(read_tensor(folder / kFile, "post_attention_layernorm.weight")),
        gate_(read_tensor(folder / kFile, "mlp.gate_proj.weight"), device),
        up_(read_tensor(folder / kFile, "mlp.up_proj.weight"), device),
        down_(read_tensor(folder / kFile, "mlp.down_proj.weight"), device) {}

  [[nodiscard]] int64_t width() const { return std::ssize(norm_.values); }

  // hidden += down(silu(gate(x)) * up(x)), where x is the RMSNorm of hidden.
  [[nodiscard]] std::vector<Bf16> run(const std::vector<Bf16>& input) const {
    const int64_t tokens = std::ssize(input) / width();
    const int64_t inner_width = gate_.weight.sizes[0];
    const Memory state(device_, input);
    const Memory norm_weight(device_, norm_.values);
    const Memory normalized(device_, input.size() * sizeof(Bf16));
    const Memory activated(device_, tokens * inner_width * sizeof(Bf16));
    const auto view = [&](const Memory& memory, const std::vector<int64_t>& sizes) {
      return wf::tensor(memory.data(), WAVEFIT_BF16, sizes, device_);
    };
    const wf::Tensor hidden = view(state, {tokens, width()});
    const wf::Tensor x = view(normalized, {tokens, width()});
    const wf::Tensor inner = view(activated, {tokens, inner_width});
    const wf::Weights4bit gate_and_up = {&gate_.weight, &up_.weight};
    const Memory workspace(
        device_,
        std::max(
            wf::merged_gemm_4bit_workspace(x, gate_and_up, inner, {.activation = WAVEFIT_SWIGLU}),
            wf::gemm_4bit_workspace(inner, down_.weight, hidden, {.accumulate = true})));

    wf::rms_norm(hidden, view(norm_weight, norm_.sizes), eps_, x);
    wf::merged_gemm_4bit(x, gate_and_up, inner,
                         {.activation = WAVEFIT_SWIGLU, .workspace = workspace.buffer()});
    wf::gemm_4bit(inner, down_.weight, hidden,
                  {.workspace = workspace.buffer(), .accumulate = true});
    return state.read<Bf16>();
  }

  // What the block adds to one token.
  [[nodiscard]] std::vector<double> reference(std::span<const Bf16> token) const {
    double squares = 0;
    for (const Bf16 value : token) squares += std::pow(widen(value), 2);
    std::vector<double> x(token.size());
    for (size_t i = 0; i < x.size(); ++i)
      x[i] = widen(token[i]) / std::sqrt(squares / static_cast<double>(x.size()) + eps_) *
             widen(norm_.values[i]);
    std::vector<double> inner = gate_.times(x);
    const std::vector<double> up = up_.times(x);
    for (size_t i = 0; i < up.size(); ++i) inner[i] *= up[i] / (1 + std::exp(-inner[i]));
    return down_.times(inner);
  }

 private:
  static constexpr const char* kFile = "model.safetensors";

  wf::Device device_;
  float eps_;
  HostTensor norm_;
  Projection gate_;
  Projection up_;
  Projection down_;
};

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("usage: mlp_cpp FOLDER");
  const wf::Device device = best_device();
  const Mlp mlp(argv[1], device);
  const std::vector<Bf16> input = random_bf16(4 * mlp.width());
  const std::vector<Bf16> output = mlp.run(input);

  std::vector<double> expected;
  for (int64_t first = 0; first < std::ssize(input); first += mlp.width()) {
    const std::vector<double> added = mlp.reference(std::span(input).subspan(first, mlp.width()));
    for (int64_t i = 0; i < mlp.width(); ++i)
      expected.push_back(widen(input[first + i]) + added[i]);
  }
  return report(output, expected, 0.01, device);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
