// The matrix instructions. Products are added in double precision and rounded once, since the
// hardware's order is not documented. Only the known loss of FP8 on mma.sync is modelled.
#include <cmath>
#include <cstring>

#include "backends/cpu/byte_values.h"
#include "backends/cpu/convert.h"
#include "backends/sim/mnemonics.h"
#include "backends/sim/workgroup.h"

namespace wavefit::sim {
namespace {

using Operand = std::array<std::array<double, 128>, 32>;  // [row of A or column of B][k]

// `type` is that of one operand.
double element_at(const uint32_t* words, int index, MatrixType type, const Target& target) {
  const auto half = [&] { return static_cast<uint16_t>(words[index / 2] >> index % 2 * 16); };
  const auto byte = [&] { return static_cast<uint8_t>(words[index / 4] >> index % 4 * 8); };
  const bool fnuz = target.has_fnuz;
  switch (type) {
    case MatrixType::kBf16: return cpu::to_float(Bf16{half()});
    case MatrixType::kFp16: return cpu::to_float(Fp16{half()});
    case MatrixType::kFp8:
      return cpu::byte_values(fnuz ? ElementType::kE4m3fnuz : ElementType::kE4m3fn)[byte()];
    case MatrixType::kBf8:
      return cpu::byte_values(fnuz ? ElementType::kE5m2fnuz : ElementType::kE5m2)[byte()];
    case MatrixType::kInt8: return static_cast<int8_t>(byte());
    default: return bit_cast<float>(words[index]);
  }
}

void accumulate(void* acc, int index, const Operand& a, int row, const Operand& b, int column,
                int mma_k, MatrixType type) {
  double dot = 0;
  for (int k = 0; k < mma_k; ++k) dot += a[row][k] * b[column][k];
  if (type == MatrixType::kInt8) {
    static_cast<uint32_t*>(acc)[index] += static_cast<int32_t>(dot);
  } else {
    float& sum = static_cast<float*>(acc)[index];
    sum = static_cast<float>(sum + dot);
  }
}

// FP8 on mma.sync. Each 16 products and the sum so far are cut to 13 bits below the leading one of
// the largest, and so is their total.
void accumulate_with_loss(float& sum, const Operand& a, int row, const Operand& b, int column) {
  constexpr int kTogether = 16;
  constexpr int kKeptBits = 13;
  const auto cut = [](double value, double largest) {
    if (largest == 0 || !std::isfinite(largest)) return value;
    const double unit = std::ldexp(1.0, std::ilogb(largest) - kKeptBits);
    return std::trunc(value / unit) * unit;
  };
  for (int first = 0; first < 32; first += kTogether) {
    double largest = std::abs(sum);
    for (int k = first; k < first + kTogether; ++k)
      largest = max(largest, std::abs(a[row][k] * b[column][k]));
    double total = cut(sum, largest);
    for (int k = first; k < first + kTogether; ++k) total += cut(a[row][k] * b[column][k], largest);
    sum = static_cast<float>(cut(total, total));
  }
}

// Too large for a fiber's stack.
thread_local Operand operand_a;
thread_local Operand operand_b;

}  // namespace

void mma_sync(MatrixType type, Fragments fragments, Site site) {
  Workgroup& group = Workgroup::current();
  const int index = group.at(site).position.index;
  if (!group.arch.target.has_mma()) throw Fault("unsupported: this target has no mma.sync");
  if (is_fp8(type) && !group.arch.has_fp8_mma)
    throw Fault("unsupported: its mma.sync takes no FP8");
  group.trace.record(index, Op::kMatrix, static_cast<int>(type), site);
  const auto lanes = group.rendezvous(32, &fragments);
  const int packed = 4 / size_of(type);  // elements in a register
  for (int lane = 0; lane < std::ssize(lanes); ++lane) {
    const auto& own = *static_cast<const Fragments*>(lanes[lane]);
    const auto k_of = [&](int half, int e) { return (4 * half + lane % 4) * packed + e % packed; };
    for (int e = 0; e < 4 * packed; ++e)
      operand_a[lane / 4 + e / packed % 2 * 8][k_of(e / packed / 2, e)] =
          element_at(own.a, e, type, kAmpere);
    for (int e = 0; e < 2 * packed; ++e)
      operand_b[lane / 4][k_of(e / packed, e)] = element_at(own.b, e, type, kAmpere);
  }
  for (int lane = 0; lane < std::ssize(lanes); ++lane) {
    void* acc = static_cast<const Fragments*>(lanes[lane])->acc;
    for (int e = 0; e < 4; ++e) {
      const int row = lane / 4 + e / 2 * 8;
      const int column = lane % 4 * 2 + e % 2;
      if (is_fp8(type)) {
        accumulate_with_loss(static_cast<float*>(acc)[e], operand_a, row, operand_b, column);
      } else {
        accumulate(acc, e, operand_a, row, operand_b, column, 8 * packed, type);
      }
    }
  }
}

void multiply_matrices(MatrixInstruction instruction, Fragments fragments, Site site) {
  Workgroup& group = Workgroup::current();
  const int index = group.at(site).position.index;
  const Target& target = group.arch.target;
  const int detail = matrix_detail(target, instruction);
  if (detail < 0) throw Fault("unsupported: this target lacks the matrix instruction");
  group.trace.record(index, Op::kMatrix, detail, site);
  const auto lanes = group.rendezvous(instruction.lanes(), &fragments);
  const auto of = [&](int lane) { return *static_cast<const Fragments*>(lanes[lane]); };
  for (int lane = 0; lane < std::ssize(lanes); ++lane) {
    const size_t bytes = sizeof(uint32_t) * instruction.words();
    if (instruction.unit == MatrixUnit::kRdna3Wmma &&
        (std::memcmp(of(lane).a, of(lane % 16).a, bytes) != 0 ||
         std::memcmp(of(lane).b, of(lane % 16).b, bytes) != 0)) {
      throw Fault("divergence: the two halves of the wave must hold the same A and B");
    }
    for (int e = 0; e < instruction.elements(); ++e) {
      const int k = instruction.k_of(lane, e);
      operand_a[lane % instruction.m][k] =
          element_at(of(lane).a, e, type_of_a(instruction.type), target);
      operand_b[lane % instruction.m][k] =
          element_at(of(lane).b, e, type_of_b(instruction.type), target);
    }
  }
  for (int lane = 0; lane < std::ssize(lanes); ++lane) {
    for (int e = 0; e < instruction.accumulators(); ++e) {
      accumulate(of(lane).acc, e, operand_a, instruction.row_of(lane, e), operand_b,
                 lane % instruction.m, instruction.k, instruction.type);
    }
  }
}

}  // namespace wavefit::sim
