// What the C++ examples share: memory on any device, and bf16 values.
#pragma once

#include <bit>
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
