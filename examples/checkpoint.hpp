// Reads a checkpoint's files: its JSON configs, and tensors from safetensors.
#pragma once

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <vector>

inline void require(bool condition, const std::string& problem) {
  if (!condition) throw std::runtime_error(problem);
}

inline std::ifstream open_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  require(file && std::filesystem::is_regular_file(path), "cannot open " + path.string());
  return file;
}

inline nlohmann::json read_json(const std::filesystem::path& path) {
  nlohmann::json json = nlohmann::json::parse(open_file(path), nullptr, false);
  require(json.is_object(), path.string() + " holds no JSON object");
  return json;
}

struct StoredTensor {
  std::string dtype;  // as safetensors names it
  std::vector<int64_t> sizes;
  std::vector<char> bytes;

  template <class T>
  [[nodiscard]] std::vector<T> values() const {
    std::vector<T> result(bytes.size() / sizeof(T));
    std::memcpy(result.data(), bytes.data(), result.size() * sizeof(T));
    return result;
  }
};

// A safetensors file is the length of a JSON header, that header, and the tensors' bytes.
class Safetensors {
 public:
  explicit Safetensors(const std::filesystem::path& path) : path_(path), file_(open_file(path)) {
    const std::string problem = path_ + " is no safetensors file";
    const uint64_t file_bytes = std::filesystem::file_size(path);
    uint64_t length = 0;
    file_.read(reinterpret_cast<char*>(&length), sizeof(length));
    require(file_ && length <= file_bytes - sizeof(length), problem);
    std::string text(length, ' ');
    file_.read(text.data(), std::ssize(text));
    header_ = nlohmann::json::parse(text, nullptr, false);
    require(header_.is_object(), problem);
    data_begin_ = static_cast<int64_t>(sizeof(length) + length);
    data_bytes_ = static_cast<int64_t>(file_bytes) - data_begin_;
  }

  [[nodiscard]] bool has(const std::string& name) const { return header_.contains(name); }

  // The tensor may not be empty, and must have one of `dtypes`, which have 16 or 32 bits.
  StoredTensor read(const std::string& name, const std::vector<std::string>& dtypes) try {
    require(has(name), path_ + " has no tensor " + name);
    const nlohmann::json& entry = header_.at(name);
    StoredTensor tensor = {entry.at("dtype"), entry.at("shape"), {}};
    require(std::ranges::count(dtypes, tensor.dtype) > 0,
            name + " is " + tensor.dtype + ", but must be one of " + nlohmann::json(dtypes).dump());
    const int64_t begin = entry.at("data_offsets").at(0);
    const int64_t end = entry.at("data_offsets").at(1);
    require(0 <= begin && begin <= end && end <= data_bytes_, path_ + " is too short for " + name);
    double bytes = tensor.dtype.ends_with("16") ? 2 : 4;  // a double cannot wrap round
    for (const int64_t size : tensor.sizes)
      bytes *= static_cast<double>(std::max<int64_t>(size, 0));
    require(bytes > 0 && bytes == static_cast<double>(end - begin),
            name + " is empty, or its shape does not match its bytes");

    tensor.bytes.resize(end - begin);
    file_.seekg(data_begin_ + begin).read(tensor.bytes.data(), end - begin);
    require(file_.good(), "cannot read " + name);
    return tensor;
  } catch (const nlohmann::json::exception& error) {
    throw std::runtime_error("the header's entry for " + name + " is malformed: " + error.what());
  }

 private:
  std::string path_;
  std::ifstream file_;
  nlohmann::json header_;
  int64_t data_begin_ = 0;
  int64_t data_bytes_ = 0;
};
