// Runs every operation through the C++ interface, on the GPU where there is one.
#include <bit>
#include <cmath>
#include <iostream>
#include <random>
#include <span>
#include <vector>
#include <wavefit/wavefit.hpp>

#include "device_memory.h"

namespace {

namespace wf = wavefit;

class Memory {
 public:
  Memory(wf::Device device, size_t bytes) : device_(device), buffer_(allocate(device, bytes)) {}
  template <class T>
  Memory(wf::Device device, const std::vector<T>& values)
      : Memory(device, std::span(values).size_bytes()) {
    copy_bytes(device, data(), values.data(), buffer_.bytes);
  }
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory() { release(device_, buffer_); }

  [[nodiscard]] wf::Buffer buffer() const { return buffer_; }
  [[nodiscard]] void* data() const { return buffer_.data; }

  template <class T>
  [[nodiscard]] std::vector<T> read() const {
    std::vector<T> values(buffer_.bytes / sizeof(T));
    copy_bytes(device_, values.data(), data(), buffer_.bytes);
    return values;
  }

 private:
  wf::Device device_;
  wf::Buffer buffer_;
};

using Bf16 = uint16_t;

float widen(Bf16 value) { return std::bit_cast<float>(uint32_t{value} << 16); }

std::vector<Bf16> random_bf16(int64_t count) {
  std::mt19937 generator(count);
  std::normal_distribution<float> normal;
  std::vector<Bf16> values(count);
  for (Bf16& value : values) value = std::bit_cast<uint32_t>(normal(generator)) >> 16;
  return values;
}

// Gives the product's relative error against the dequantised weight.
double four_bit_error(wf::Device device, int64_t m, int64_t n, int64_t k) {
  const Memory w(device, random_bf16(n * k));
  const wf::Tensor w_view = wf::tensor(w.data(), WAVEFIT_BF16, {n, k}, device);
  wf::Weight4bit weight = wf::weight_4bit({n, k}, {.code = WAVEFIT_NF4}, device);
  const Memory storage(device, wf::storage_bytes(weight));
  wf::bind_storage(weight, storage.buffer());
  const Memory scratch(device, wf::quantize_4bit_workspace(w_view, weight));
  wf::quantize_4bit(w_view, weight, {.workspace = scratch.buffer()});

  const Memory dense(device, n * k * sizeof(float));
  wf::dequantize_4bit(weight, wf::tensor(dense.data(), WAVEFIT_FP32, {n, k}, device));

  const std::vector<Bf16> activations = random_bf16(m * k);
  const Memory a(device, activations);
  const Memory y(device, m * n * sizeof(Bf16));
  const wf::Tensor a_view = wf::tensor(a.data(), WAVEFIT_BF16, {m, k}, device);
  const wf::Tensor y_view = wf::tensor(y.data(), WAVEFIT_BF16, {m, n}, device);
  const Memory workspace(device, wf::gemm_4bit_workspace(a_view, weight, y_view));
  wf::gemm_4bit(a_view, weight, y_view, {.workspace = workspace.buffer()});

  const auto values = dense.read<float>();
  const auto found = y.read<Bf16>();
  double error = 0;
  double norm = 0;
  for (int64_t i = 0; i < m * n; ++i) {
    double expected = 0;
    for (int64_t j = 0; j < k; ++j)
      expected += double{widen(activations[i / n * k + j])} * values[i % n * k + j];
    error += std::pow(widen(found[i]) - expected, 2);
    norm += expected * expected;
  }
  return std::sqrt(error / norm);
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

}  // namespace

int main() try {
  const wf::Device device = best_device();
  wf::init(device);
  const wavefit_device_info info = wf::describe(device);
  const wf::Plan plan = wf::plan(wf::problem("gemm4", {16, 512, 2048}, WAVEFIT_BF16), info.arch);
  std::cout << info.name << " runs " << plan->kernel << ": " << plan->reasons[0] << '\n';

  const double error = four_bit_error(device, 16, 512, 2048);
  const bool correct = error < 3.5e-3 && eight_bit_agrees(device, 300, 200);
  std::cout << "4-bit error " << error << ": " << (correct ? "correct" : "WRONG") << " on "
            << device_label(device) << '\n';
  return correct ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
