// Runs every operation through the C++ interface, on the GPU where there is one.
#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <iostream>
#include <numeric>
#include <span>
#include <vector>
#include <wavefit/wavefit.hpp>

#include "memory.hpp"

namespace {

// The relative error of rows of K activations times the transposes of [N, K] weights. Row i takes
// the weight of the first group whose end is past it.
double gemm_error(const Memory& a, const std::vector<float>& weights, const Memory& y,
                  const std::vector<int32_t>& ends, int64_t n, int64_t k) {
  const auto activations = a.read<Bf16>();
  const auto found = y.read<Bf16>();
  double error = 0;
  double norm = 0;
  for (int64_t i = 0; i < std::ssize(found); ++i) {
    const int64_t group = std::ranges::upper_bound(ends, i / n) - ends.begin();
    double expected = 0;
    for (int64_t j = 0; j < k; ++j)
      expected += double{widen(activations[i / n * k + j])} * weights[(group * n + i % n) * k + j];
    error += std::pow(widen(found[i]) - expected, 2);
    norm += expected * expected;
  }
  return std::sqrt(error / norm);
}

// Quantises into `storage`, and gives the values that the weight then stands for.
std::vector<float> quantize(wf::Weight4bit& weight, const Memory& storage, wf::Sizes sizes) {
  const int64_t count = std::reduce(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
  const Memory w(weight.device, random_bf16(count));
  const wf::Tensor w_view = wf::tensor(w.data(), WAVEFIT_BF16, sizes, weight.device);
  wf::bind_storage(weight, storage.buffer());
  const Memory scratch(weight.device, wf::quantize_4bit_workspace(w_view, weight));
  wf::quantize_4bit(w_view, weight, {.workspace = scratch.buffer()});

  const Memory dense(weight.device, count * sizeof(float));
  wf::dequantize_4bit(weight, wf::tensor(dense.data(), WAVEFIT_FP32, sizes, weight.device));
  return dense.read<float>();
}

double four_bit_error(wf::Device device, int32_t m, int64_t n, int64_t k) {
  wf::Weight4bit weight = wf::weight_4bit({n, k}, {.code = WAVEFIT_NF4}, device);
  const Memory storage(device, wf::storage_bytes(weight));
  const std::vector<float> values = quantize(weight, storage, {n, k});

  const Memory a(device, random_bf16(m * k));
  const Memory y(device, m * n * sizeof(Bf16));
  const wf::Tensor a_view = wf::tensor(a.data(), WAVEFIT_BF16, {m, k}, device);
  const wf::Tensor y_view = wf::tensor(y.data(), WAVEFIT_BF16, {m, n}, device);
  const Memory workspace(device, wf::gemm_4bit_workspace(a_view, weight, y_view));
  wf::gemm_4bit(a_view, weight, y_view, {.workspace = workspace.buffer()});
  return gemm_error(a, values, y, {m}, n, k);
}

// A mixture-of-experts layer, done in four ways. Gives the worst error.
double experts_error(wf::Device device, const std::vector<int32_t>& ends, int64_t n, int64_t k) {
  const int64_t groups = std::ssize(ends);
  const int64_t m = ends.back();
  const std::vector<Bf16> experts = random_bf16(groups * n * k);
  std::vector<float> values(experts.size());
  std::ranges::transform(experts, values.begin(), widen);
  const Memory w(device, experts);
  const Memory a(device, random_bf16(m * k));
  const Memory y(device, m * n * sizeof(Bf16));
  const auto view = [&](const Memory& memory, int64_t first, wf::Sizes sizes) {
    return wf::tensor(static_cast<Bf16*>(memory.data()) + first, WAVEFIT_BF16, sizes, device);
  };
  double worst = 0;
  const auto run = [&](size_t workspace_bytes, const auto& product) {
    const std::vector<Bf16> zeros(m * n);
    copy_bytes(device, y.data(), zeros.data(), y.buffer().bytes);
    const Memory workspace(device, workspace_bytes);
    product(workspace.buffer());
    const double error = gemm_error(a, values, y, ends, n, k);
    worst = std::isnan(error) ? error : std::max(worst, error);
  };

  // With the groups' sizes on the host: one at a time, or as a list.
  std::vector<wf::Tensor> as;
  std::vector<wf::Tensor> bs;
  std::vector<wf::Tensor> ys;
  size_t most_bytes = 0;
  for (int64_t group = 0, first = 0; group < groups; first = ends[group++]) {
    as.push_back(view(a, first * k, {ends[group] - first, k}));
    bs.push_back(wf::transposed(view(w, group * n * k, {n, k})));
    ys.push_back(view(y, first * n, {ends[group] - first, n}));
    most_bytes = std::max(most_bytes, wf::gemm_workspace(as.back(), bs.back(), ys.back()));
  }
  run(most_bytes, [&](wf::Buffer workspace) {
    for (int64_t i = 0; i < groups; ++i) wf::gemm(as[i], bs[i], ys[i], {.workspace = workspace});
  });
  run(wf::gemm_list_workspace(as, bs, ys),
      [&](wf::Buffer workspace) { wf::gemm_list(as, bs, ys, {.workspace = workspace}); });

  // With them on the device, for 16-bit and for 4-bit experts.
  const Memory offsets(device, ends);
  const wf::Tensor offs = wf::tensor(offsets.data(), WAVEFIT_INT32, {groups}, device);
  const auto run_grouped = [&](const auto& b) {
    const wf::Tensor a_view = view(a, 0, {m, k});
    const wf::Tensor y_view = view(y, 0, {m, n});
    run(wf::grouped_gemm_workspace(a_view, b, y_view, {.offs = &offs}), [&](wf::Buffer workspace) {
      wf::grouped_gemm(a_view, b, y_view, {.offs = &offs, .workspace = workspace});
    });
  };
  run_grouped(wf::transposed(view(w, 0, {groups, n, k})));
  wf::Weight4bit weight = wf::weight_4bit({groups, n, k}, {}, device);
  const Memory storage(device, wf::storage_bytes(weight));
  values = quantize(weight, storage, {groups, n, k});
  run_grouped(weight);
  return worst;
}

// A whole layer of square experts with squared ReLU, in which each token has one expert.
double moe_error(wf::Device device, int64_t tokens, int64_t experts, int64_t size) {
  const std::vector<Bf16> w = random_bf16(experts * size * size);
  const std::vector<Bf16> x = random_bf16(tokens * size);
  std::vector<int32_t> choices(tokens);
  for (int64_t t = 0; t < tokens; ++t) choices[t] = static_cast<int32_t>(t * t % experts);
  const Memory w_memory(device, w);
  const Memory x_memory(device, x);
  const Memory indices(device, choices);
  const Memory ones(device, std::vector<float>(tokens, 1));
  const Memory y(device, x_memory.buffer().bytes);
  const Memory saved(device, x_memory.buffer().bytes);
  const Memory grad_weights(device, ones.buffer().bytes);
  const auto rows = [&](const Memory& memory) {
    return wf::tensor(memory.data(), WAVEFIT_BF16, {tokens, size}, device);
  };
  const auto slots = [&](const Memory& memory, wavefit_dtype dtype) {
    return wf::tensor(memory.data(), dtype, {tokens, 1}, device);
  };
  const wf::ScaledWeight weight =
      wf::plain_weight(wf::tensor(w_memory.data(), WAVEFIT_BF16, {experts, size, size}, device));
  const wf::Tensor saved_view = rows(saved);
  const wf::ExpertLayer layer = {.x = rows(x_memory),
                                 .indices = slots(indices, WAVEFIT_INT32),
                                 .weights = slots(ones, WAVEFIT_FP32),
                                 .up = {.values = &weight},
                                 .down = {.values = &weight},
                                 .saved = &saved_view,
                                 .activation = WAVEFIT_RELU2};
  const wf::Tensor grad_view = slots(grad_weights, WAVEFIT_FP32);
  const wf::MoeGradients wanted = {.weights = &grad_view};
  const Memory workspace(device, std::max(wf::moe_workspace(layer, rows(y)),
                                          wf::moe_backward_workspace(layer, rows(y), wanted)));
  wf::moe(layer, rows(y), {.workspace = workspace.buffer()});
  // With the result as its own gradient, that of a routing weight is its token's squared norm.
  wf::moe_backward(layer, rows(y), wanted, {.workspace = workspace.buffer()});

  const auto found = grad_weights.read<float>();
  double error = 0;
  for (int64_t t = 0; t < tokens; ++t) {
    const Bf16* own = &w[choices[t] * size * size];
    std::vector<double> up(size);
    std::vector<double> down(size);
    for (int64_t i = 0; i < size * size; ++i)
      up[i / size] += widen(own[i]) * widen(x[t * size + i % size]);
    for (int64_t i = 0; i < size * size; ++i)
      down[i / size] += widen(own[i]) * std::pow(std::max(up[i % size], 0.0), 2);
    error +=
        std::abs(found[t] / std::inner_product(down.begin(), down.end(), down.begin(), 0.0) - 1);
  }
  return error / static_cast<double>(tokens);
}

// A matrix or a stack of them in FP8, with a scale for each row.
struct Fp8Operand {
  Fp8Operand(const Memory& source, wf::Device device, wf::Sizes sizes, wf::Sizes scale_sizes)
      : memory(device, source.buffer().bytes / sizeof(Bf16)),
        scale_memory(device, memory.buffer().bytes / std::rbegin(sizes)[0] * sizeof(float)),
        values(wf::tensor(memory.data(), wf::fp8_dtype(wf::describe(device).arch), sizes, device)),
        scales(wf::tensor(scale_memory.data(), WAVEFIT_FP32, scale_sizes, device)) {
    wf::quantize_8bit(wf::tensor(source.data(), WAVEFIT_BF16, sizes, device), WAVEFIT_PER_ROW,
                      values, scales);
  }

  Memory memory;
  Memory scale_memory;
  wf::Tensor values;
  wf::Tensor scales;
};

// A layer in FP8 with a preshuffled weight, alone and as one expert. The error is against the
// operands before they were rounded.
double fp8_error(wf::Device device, int32_t m, int64_t n, int64_t k) {
  const std::vector<Bf16> weight = random_bf16(n * k);
  std::vector<float> values(weight.size());
  std::ranges::transform(weight, values.begin(), widen);
  const Memory a(device, random_bf16(m * k));
  const Memory w(device, weight);
  const Fp8Operand a8(a, device, {m, k}, {m, 1});
  const auto error_of = [&](const Fp8Operand& w8, const auto& product) {
    const Memory storage(device, wf::preshuffled_bytes(w8.values));
    const Memory y(device, m * n * sizeof(Bf16));
    product(wf::preshuffle(w8.values, storage.buffer()),
            wf::tensor(y.data(), WAVEFIT_BF16, {m, n}, device),
            wf::ScaledGemmOptions{.scale_a = &a8.scales, .scale_b = &w8.scales});
    return gemm_error(a, values, y, {m}, n, k);
  };

  const double dense = error_of({w, device, {n, k}, {n, 1}}, [&](auto p, auto y, auto options) {
    const Memory workspace(device, wf::scaled_gemm_workspace(a8.values, p, y, options));
    options.workspace = workspace.buffer();
    wf::scaled_gemm(a8.values, p, y, options);
  });
  const Memory ends(device, std::vector{m});
  const wf::Tensor offs = wf::tensor(ends.data(), WAVEFIT_INT32, {1}, device);
  const double grouped =
      error_of({w, device, {1, n, k}, {1, n, 1}}, [&](auto p, auto y, auto options) {
        const Memory workspace(device,
                               wf::grouped_scaled_gemm_workspace(a8.values, p, &offs, y, options));
        options.workspace = workspace.buffer();
        wf::grouped_scaled_gemm(a8.values, p, &offs, y, options);
      });
  return (dense + grouped) / 2;
}

// Rounds a matrix to FP8 in two ways, and checks that they, and a transpose of one, agree.
bool eight_bit_agrees(wf::Device device, int64_t rows, int64_t columns) {
  const Memory x(device, random_bf16(rows * columns));
  const wf::Tensor x_view = wf::tensor(x.data(), WAVEFIT_BF16, {rows, columns}, device);
  const Memory y(device, rows * columns);
  const Memory y_t(device, rows * columns);
  const Memory back(device, rows * columns);
  const Memory amax(device, sizeof(float));
  const Memory scale(device, sizeof(float));
  const auto fp8 = [&](const Memory& memory, wf::Sizes sizes) {
    return wf::tensor(memory.data(), WAVEFIT_E4M3FN, sizes, device);
  };
  const auto number = [&](const Memory& memory) {
    return wf::tensor(memory.data(), WAVEFIT_FP32, {}, device);
  };

  const float factor = 16;
  wf::cast_transpose(x_view, wf::tensor(&factor, WAVEFIT_FP32, {}), fp8(y, {rows, columns}),
                     fp8(y_t, {columns, rows}), number(amax));
  wf::transpose(fp8(y_t, {columns, rows}), fp8(back, {rows, columns}));
  const bool layouts_agree = y.read<uint8_t>() == back.read<uint8_t>();

  const Memory workspace(
      device, wf::quantize_8bit_workspace(x_view, WAVEFIT_PER_TENSOR, fp8(y, {rows, columns}),
                                          number(scale)));
  wf::quantize_8bit(x_view, WAVEFIT_PER_TENSOR, fp8(y, {rows, columns}), number(scale),
                    {.workspace = workspace.buffer()});
  return layouts_agree && scale.read<float>()[0] == amax.read<float>()[0] / 448;
}

// Packs an MXFP4 weight, cuts out its lower right quarter, and unpacks that.
bool shard_agrees(wf::Device device, int64_t n, int64_t k) {
  std::vector<uint8_t> bytes(n * k / 2);
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = i % 251;
  const Memory codes(device, bytes);
  const Memory scales(device, std::vector<uint8_t>(n * k / 32, 127));
  const Memory cut_codes(device, bytes.size() / 4);
  const wf::Tensor codes_view = wf::tensor(codes.data(), WAVEFIT_BITS8, {n, k / 2}, device);
  const wf::Tensor scales_view = wf::tensor(scales.data(), WAVEFIT_BITS8, {n, k / 32}, device);
  const wf::Tensor cut_view = wf::tensor(cut_codes.data(), WAVEFIT_BITS8, {n / 2, k / 4}, device);
  wf::Weight4bit whole = wf::packed_weight({n, k}, {WAVEFIT_PACKED_MXFP4}, device);
  wf::Weight4bit shard = wf::packed_weight({n / 2, k / 2}, {WAVEFIT_PACKED_MXFP4}, device);
  const Memory whole_storage(device, wf::storage_bytes(whole));
  const Memory shard_storage(device, wf::storage_bytes(shard));
  wf::bind_storage(whole, whole_storage.buffer());
  wf::bind_storage(shard, shard_storage.buffer());

  wf::pack({.codes = &codes_view, .scales = &scales_view, .nibbles = true}, whole);
  wf::cut_shard(whole, {n / 2, k / 2}, shard);
  wf::unpack(shard, {.codes = &cut_view, .nibbles = true});

  std::vector<uint8_t> expected;
  for (int64_t row = n / 2; row < n; ++row) {
    for (int64_t i = k / 4; i < k / 2; ++i) expected.push_back(bytes[row * k / 2 + i]);
  }
  return cut_codes.read<uint8_t>() == expected;
}

}  // namespace

int main() try {
  const wf::Device device = best_device();
  wf::init(device);
  const wavefit_device_info info = wf::describe(device);
  const wf::Plan plan = wf::plan(wf::problem("gemm4", {16, 512, 2048}, WAVEFIT_BF16), info.arch);
  std::cout << info.name << " runs " << plan->kernel << ": " << plan->reasons[0] << '\n';

  const double error = four_bit_error(device, 16, 512, 2048);
  const double experts = experts_error(device, {37, 37, 150, 200}, 96, 256);
  const double fp8 = fp8_error(device, 16, 200, 320);
  const bool correct = error < 3.5e-3 && experts < 3.5e-3 && fp8 < 0.05 &&
                       moe_error(device, 50, 5, 64) < 8e-3 && eight_bit_agrees(device, 300, 200) &&
                       shard_agrees(device, 40, 192);
  std::cout << "4-bit error " << error << ", experts' error " << experts << ", FP8 error " << fp8
            << ": " << (correct ? "correct" : "WRONG") << " on " << device_label(device) << '\n';
  return correct ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
