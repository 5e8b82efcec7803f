// Loads one linear layer of a GPTQ checkpoint, packs it, runs it on a few tokens, and checks it.
//   gptq_cpp FOLDER LAYER [FILE]
// FOLDER holds the config and model.safetensors. LAYER is such as model.layers.0.mlp.up_proj. With
// FILE, the weight's values are written there, as [N, K] floats.
#include <cmath>
#include <numeric>

#include "checkpoint.hpp"
#include "memory.hpp"

namespace {

struct Config {
  int bits;
  int64_t group_size;  // -1 is all of K
  bool symmetric;
  bool is_v1;
};

// Old checkpoints have only quantize_config.json.
Config read_config(const std::filesystem::path& folder) try {
  const std::filesystem::path side_file = folder / "quantize_config.json";
  const nlohmann::json json = std::filesystem::exists(side_file)
                                  ? read_json(side_file)
                                  : read_json(folder / "config.json").at("quantization_config");
  const std::string method = json.value("quant_method", "gptq");
  const std::string format = json.value("checkpoint_format", json.value("format", "gptq"));
  require(method == "gptq", "quant_method is " + method + ", but must be gptq");
  require(format == "gptq" || format == "gptq_v2",
          "the format is " + format + ", but must be gptq or gptq_v2");
  require(json.value("dynamic", nlohmann::json()).empty(),
          "this example does not read the overrides in `dynamic`");
  const Config config = {json.at("bits"), json.at("group_size"), json.value("sym", true),
                         format == "gptq"};
  require(config.bits == 4 || config.bits == 8,
          "bits is " + std::to_string(config.bits) + ", but must be 4 or 8");
  require(config.group_size > 0 || config.group_size == -1, "group_size must be positive, or -1");
  return config;
} catch (const nlohmann::json::exception& error) {
  throw std::runtime_error(std::string("this is no GPTQ config: ") + error.what());
}

wavefit_dtype dtype_of(const StoredTensor& tensor) {
  if (tensor.dtype == "F32") return WAVEFIT_FP32;
  return tensor.dtype == "F16" ? WAVEFIT_FP16 : WAVEFIT_BF16;
}

double value_at(const StoredTensor& tensor, int64_t index) {
  const auto load = [&]<class T>(T value) {
    std::memcpy(&value, &tensor.bytes[index * sizeof(T)], sizeof(T));
    return value;
  };
  if (tensor.dtype == "F32") return load(float{});
  if (tensor.dtype == "BF16") return widen(load(Bf16{}));
  const uint16_t bits = load(uint16_t{});
  const int exponent = bits >> 10 & 31;
  const int steps = (bits & 1023) + (exponent > 0 ? 1024 : 0);
  return std::ldexp(bits >> 15 == 0 ? steps : -steps, std::max(exponent, 1) - 25);
}

// A layer on the host, with a byte for each code and each zero point.
class GptqLayer {
 public:
  GptqLayer(const std::filesystem::path& folder, const std::string& name)
      : config_(read_config(folder)), file_(folder / "model.safetensors"), prefix_(name + ".") {
    read_codes();
    group_size = config_.group_size == -1 ? k : std::min(config_.group_size, k);
    groups = (k + group_size - 1) / group_size;
    scales = read("scales", {"F16", "BF16", "F32"}, {groups, n});
    // Symmetric files may be mislabelled as v1 or v2, and need no zero points.
    if (!config_.symmetric) read_zeros();
    read_groups();
    if (file_.has(prefix_ + "bias")) bias = read("bias", {"F16", "BF16", "F32"}, {n});
  }

  [[nodiscard]] int bits() const { return config_.bits; }

  // The reference, in double precision.
  [[nodiscard]] std::vector<double> times(const std::vector<Bf16>& x) const {
    std::vector<double> y(x.size() / k * n);
    for (int64_t row = 0; row < n; ++row) {
      for (int64_t column = 0; column < k; ++column) {
        const int64_t entry = group_of_[column] * n + row;
        const int zero = zeros.empty() ? 1 << (bits() - 1) : zeros[entry];
        const double weight = (codes[row * k + column] - zero) * value_at(scales, entry);
        for (size_t token = 0; token < x.size() / k; ++token)
          y[token * n + row] += weight * widen(x[token * k + column]);
      }
    }
    for (int64_t i = 0; !bias.bytes.empty() && i < std::ssize(y); ++i)
      y[i] += value_at(bias, i % n);
    return y;
  }

  int64_t n = 0;
  int64_t k = 0;
  int64_t group_size = 0;
  int64_t groups = 0;
  std::vector<uint8_t> codes;  // [N, K]
  StoredTensor scales;         // [groups, N]
  std::vector<uint8_t> zeros;  // [groups, N]. This and the rest may be empty
  std::vector<int32_t> order;  // [K]: the columns, sorted by group
  StoredTensor bias;           // [N]

 private:
  [[nodiscard]] int per_word() const { return 32 / bits(); }

  [[nodiscard]] uint8_t field(uint32_t word, int64_t index) const {
    return word >> index % per_word() * bits() & ((1U << bits()) - 1);
  }

  StoredTensor read(const std::string& part, const std::vector<std::string>& dtypes,
                    const std::vector<int64_t>& sizes) {
    StoredTensor tensor = file_.read(prefix_ + part, dtypes);
    require(tensor.sizes == sizes,
            prefix_ + part + " has shape " + nlohmann::json(tensor.sizes).dump() +
                ", but qweight and the config need " + nlohmann::json(sizes).dump());
    return tensor;
  }

  // qweight packs along K.
  void read_codes() {
    const StoredTensor qweight = file_.read(prefix_ + "qweight", {"I32"});
    require(qweight.sizes.size() == 2, prefix_ + "qweight must have two axes");
    k = qweight.sizes[0] * per_word();
    n = qweight.sizes[1];
    const auto words = qweight.values<uint32_t>();
    codes.resize(n * k);
    for (int64_t row = 0; row < n; ++row) {
      for (int64_t column = 0; column < k; ++column)
        codes[row * k + column] = field(words[column / per_word() * n + row], column);
    }
  }

  // qzeros packs along N. v1 takes 1 from every field by one subtraction from the whole word, so a
  // zero point of 0 borrows from its neighbour. Only an addition to the whole word undoes that.
  void read_zeros() {
    const int64_t width = (n + per_word() - 1) / per_word();
    const auto words = read("qzeros", {"I32"}, {groups, width}).values<uint32_t>();
    const uint32_t ones = config_.is_v1 ? UINT32_MAX / ((1U << bits()) - 1) : 0;
    for (int64_t group = 0; group < groups; ++group) {
      for (int64_t row = 0; row < n; ++row)
        zeros.push_back(field(words[group * width + row / per_word()] + ones, row));
    }
  }

  // g_idx tells whether there is act-order: desc_act may be set without it.
  void read_groups() {
    std::vector<int32_t> in_order(k);
    for (int64_t i = 0; i < k; ++i) in_order[i] = static_cast<int32_t>(i / group_size);
    group_of_ =
        file_.has(prefix_ + "g_idx") ? read("g_idx", {"I32"}, {k}).values<int32_t>() : in_order;
    if (group_of_ == in_order) return;
    const auto group = [&](int32_t column) { return group_of_[column]; };
    order.resize(k);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](int32_t column) { return std::pair(group(column), column); });
    require(std::ranges::equal(order, in_order, {}, group),
            prefix_ + "g_idx must give each group " + std::to_string(group_size) + " columns");
  }

  Config config_;
  Safetensors file_;
  std::string prefix_;
  std::vector<int32_t> group_of_;
};

// The layer in wavefit's packed layout, with the memory that holds it.
class PackedLinear {
 public:
  PackedLinear(const GptqLayer& layer, wf::Device device)
      : weight_(wf::packed_weight(
            {layer.n, layer.k},
            {.code = layer.bits() == 4 ? WAVEFIT_PACKED_INT4 : WAVEFIT_PACKED_INT8,
             .group_size = static_cast<int32_t>(layer.group_size),
             .scale_dtype = dtype_of(layer.scales),
             .has_zeros = !layer.zeros.empty(),
             .has_order = !layer.order.empty()},
            device)),
        storage_(device, wf::storage_bytes(weight_)),
        bias_(device, layer.bias.bytes),
        bias_dtype_(dtype_of(layer.bias)) {
    wf::bind_storage(weight_, storage_.buffer());
    const Memory code_memory(device, layer.codes);
    const Memory scale_memory(device, layer.scales.bytes);
    const Memory zero_memory(device, layer.zeros);
    const Memory order_memory(device, layer.order);
    const wf::Tensor codes = view(code_memory, WAVEFIT_BITS8, {layer.n, layer.k});
    // The parts may have any strides, so GPTQ's [groups, N] needs no copy.
    const wf::Tensor scales =
        wf::transposed(view(scale_memory, dtype_of(layer.scales), {layer.groups, layer.n}));
    const wf::Tensor zeros =
        wf::transposed(view(zero_memory, WAVEFIT_BITS8, {layer.groups, layer.n}));
    const wf::Tensor order = view(order_memory, WAVEFIT_INT32, {layer.k});
    wf::pack({.codes = &codes,
              .scales = &scales,
              .zeros = layer.zeros.empty() ? nullptr : &zeros,
              .order = layer.order.empty() ? nullptr : &order},
             weight_);
  }

  [[nodiscard]] std::vector<Bf16> run(const std::vector<Bf16>& input) const {
    const int64_t n = weight_.sizes[0];
    const int64_t k = weight_.sizes[1];
    const int64_t tokens = std::ssize(input) / k;
    const Memory x_memory(weight_.device, input);
    const Memory y_memory(weight_.device, tokens * n * sizeof(Bf16));
    const wf::Tensor x = view(x_memory, WAVEFIT_BF16, {tokens, k});
    const wf::Tensor y = view(y_memory, WAVEFIT_BF16, {tokens, n});
    const wf::Tensor bias = view(bias_, bias_dtype_, {n});
    wf::Gemm4bitOptions options = {.bias = bias_.data() == nullptr ? nullptr : &bias};
    const Memory workspace(weight_.device, wf::gemm_4bit_workspace(x, weight_, y, options));
    options.workspace = workspace.buffer();
    wf::gemm_4bit(x, weight_, y, options);
    return y_memory.read<Bf16>();
  }

  void write_values(const std::string& path) const {
    const Memory dense(weight_.device, weight_.sizes[0] * weight_.sizes[1] * sizeof(float));
    wf::dequantize_4bit(weight_, view(dense, WAVEFIT_FP32, {weight_.sizes[0], weight_.sizes[1]}));
    const auto bytes = dense.read<char>();
    std::ofstream file(path, std::ios::binary);
    require(file.write(bytes.data(), std::ssize(bytes)).flush().good(), "cannot write " + path);
  }

 private:
  [[nodiscard]] wf::Tensor view(const Memory& memory, wavefit_dtype dtype, wf::Sizes sizes) const {
    return wf::tensor(memory.data(), dtype, sizes, weight_.device);
  }

  wf::Weight4bit weight_;
  Memory storage_;
  Memory bias_;
  wavefit_dtype bias_dtype_;
};

}  // namespace

int main(int argc, char** argv) try {
  require(argc == 3 || argc == 4, "usage: gptq_cpp FOLDER LAYER [FILE]");
  const wf::Device device = best_device();
  const GptqLayer layer(argv[1], argv[2]);
  const PackedLinear linear(layer, device);
  if (argc == 4) linear.write_values(argv[3]);
  const std::vector<Bf16> input = random_bf16(4 * layer.k);
  return report(linear.run(input), layer.times(input), 3.5e-3, device);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
