// What the C++ examples share: memory on any device, bf16 values, and the check of a result.
#pragma once

#include <bit>
#include <cmath>
#include <iostream>
#include <random>
#include <span>
#include <vector>
#include <wavefit/wavefit.hpp>

#include "device_memory.h"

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

inline float widen(Bf16 value) { return std::bit_cast<float>(uint32_t{value} << 16); }

inline std::vector<Bf16> random_bf16(int64_t count) {
  std::mt19937 generator(count);
  std::normal_distribution<float> normal;
  std::vector<Bf16> values(count);
  for (Bf16& value : values) value = std::bit_cast<uint32_t>(normal(generator)) >> 16;
  return values;
}

// Prints the relative L2 error, and gives the program's exit status.
inline int report(const std::vector<Bf16>& found, const std::vector<double>& expected, double limit,
                  wf::Device device) {
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(widen(found[i]) - expected[i], 2);
    norm += expected[i] * expected[i];
  }
  const double relative = error == 0 ? 0 : std::sqrt(error / norm);
  const bool correct = relative < limit;
  std::cout << "relative error " << relative << ": " << (correct ? "correct" : "WRONG") << " on "
            << device_label(device) << '\n';
  return correct ? EXIT_SUCCESS : EXIT_FAILURE;
}
