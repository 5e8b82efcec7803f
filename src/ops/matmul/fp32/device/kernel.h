// Multiplies a 4-bit weight in fp32, with no matrix instructions and any strides. It serves experts
// with fp32 inputs, and repeats an fp16 GEMM whose weights do not fit fp16.
#pragma once

#include "ops/common/device/dequant.h"
#include "ops/common/device/packed_dequant.h"
#include "ops/common/tiles.h"
#include "ops/matmul/common/device/epilogue.h"
#include "ops/matmul/common/device/offsets.h"
#include "ops/matmul/fp32/params.h"

namespace wavefit {

// The largest finite one of `count` non-negative floats, as bits. A whole workgroup calls this.
WF_DEVICE uint32_t largest_finite(const float* values, int64_t count, int scratch) {
  constexpr int kInFlight = 8;
  uint32_t largest = 0;
  WF_NO_UNROLL
  for (int64_t first = isa::thread_x(); first < count; first += kInFlight * Fp32Tile::kThreads) {
    WF_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const auto value = isa::load<float>(values + min(first + i * Fp32Tile::kThreads, count - 1));
      if (is_finite(value)) largest = max(largest, magnitude_bits(value));
    }
  }
  return workgroup_max<Fp32Tile::kThreads / kWarpSize>(largest, scratch);
}

WF_DEVICE ScaleBounds bounds_of(const Fp32GemmParams<CodedWeight>& p, int batch) {
  const int64_t size = p.matmul.mma_a.batch_stride;
  return {p.weight, batch * size, (batch + 1) * size};
}

// Where the bounds are too many for every workgroup to read, this first finds the largest in each
// split of them. The grid has the splits along x, and the batches along y.
struct GemmLargestScales {
  using Params = Fp32GemmParams<CodedWeight>;
  static constexpr int kMaxThreads = Fp32Tile::kThreads;
  static constexpr int kMinResident = 4;

  WF_DEVICE static void run(const Params& p) {
    isa::pdl_wait();
    isa::pdl_launch_dependents();
    const ScaleBounds bounds = bounds_of(p, isa::workgroup_y());
    const int64_t length = ceil_div(static_cast<uint32_t>(bounds.count), p.splits);
    const int64_t first = isa::workgroup_x() * length;
    const uint32_t largest = largest_finite(bounds.values + first,
                                            min(bounds.count - first, length), isa::shared_base());
    if (isa::thread_x() == 0)
      isa::store(p.maxima + isa::workgroup_y() * p.splits + isa::workgroup_x(), largest);
  }
};

// About the largest magnitude in a batch. A whole workgroup calls these.
WF_DEVICE float largest_weight(const Fp32GemmParams<CodedWeight>& p, int batch, int scratch) {
  const ScaleBounds bounds = bounds_of(p, batch);
  const float offset = ScaleBounds::offset(p.weight);
  const bool is_split = p.splits > 0;
  const auto* maxima = reinterpret_cast<const float*>(p.maxima + batch * p.splits);
  return offset + bit_cast<float>(largest_finite(is_split ? maxima : bounds.values,
                                                 is_split ? p.splits : bounds.count, scratch));
}

WF_DEVICE float largest_weight(const Fp32GemmParams<PackedWeight>& p, int batch, int /*scratch*/) {
  const PackedFormat& format = p.weight.format;
  const int largest_code = is_integer(format.code) ? 1 << (format.bits() - 1) : 6;
  return isa::load<float>(p.weight.largest(batch)) * static_cast<float>(largest_code);
}

// The grid has the batches along y, and then one more for what lies past the last offset. Along x
// its workgroups stride over a batch's tiles. A thread has 4 x 4 accumulators.
template <class Decoder>
class Gemm4Fp32 {
 public:
  using Params = Fp32GemmParams<typename Decoder::Weight>;
  static constexpr int kMaxThreads = Fp32Tile::kThreads;
  static constexpr int kMinResident = 2;

  WF_DEVICE static void run(const Params& params) {
    const Params& p = isa::reread(params);
    const Matmul& matmul = p.matmul;
    const int base = isa::shared_base();
    const int batch = isa::workgroup_y();
    isa::pdl_wait();
    isa::pdl_launch_dependents();
    if (matmul.type == FloatType::kFp16 && fits_fp16(p, batch, base)) return;
    if (has_bad_offsets(matmul)) return fill_with_nan(matmul, isa::thread_x(), kMaxThreads);
    const bool tail = batch == matmul.batches;
    if (tail && matmul.epilogue.accumulate) return;
    const bool ragged = matmul.ragged != Ragged::kNone;
    const int begin = ragged && batch > 0 ? isa::load<int32_t>(matmul.ends + batch - 1) : 0;
    const int end = ragged && !tail ? isa::load<int32_t>(matmul.ends + batch) : matmul.n;
    const Decoder dequant(p.weight, base + Fp32Tile::kTables);
    const auto tiles_m = ceil_div<unsigned>(matmul.m, kSide);
    const unsigned tiles = tiles_m * ceil_div<unsigned>(end - begin, kSide);
    WF_NO_UNROLL
    for (unsigned index = isa::workgroup_x(); index < tiles; index += isa::grid_x()) {
      const auto row = static_cast<int>(index % tiles_m * kSide);
      const auto column = static_cast<int>(begin + index / tiles_m * kSide);
      const GemmTile tile = {.batch = tail ? 0 : batch,
                             .row = row,
                             .column = column,
                             .rows = min(matmul.m - row, kSide),
                             .columns = min(end - column, kSide),
                             .k_begin = 0,
                             .k_end = tail ? 0 : matmul.k,
                             .partial = GemmTile::kWhole,
                             .biased = !tail};
      Float4 acc[kFloat4Size] = {};
      WF_NO_UNROLL
      for (int k = 0; k < tile.k_end; k += Fp32Tile::kBlockK) {
        isa::barrier();
        stage_weights(isa::reread(p), tile, k, dequant, base + Fp32Tile::kWeights);
        stage_tokens(isa::reread(p), tile, k, base + Fp32Tile::kTokens);
        isa::barrier();
        multiply(acc, base);
      }
      store(isa::reread(p), tile, acc);
    }
  }

 private:
  static constexpr int kSide = Fp32Tile::kSide;
  static constexpr int kRowThreads = kSide / kFloat4Size;

  // Past the first bound a weight overflows. Below the second, most are subnormal and lose digits.
  WF_DEVICE static bool fits_fp16(const Params& p, int batch, int scratch) {
    const float largest = largest_weight(p, batch, scratch);
    const bool fits = largest == 0.0F || (largest < 0x1p15F && largest >= 0x1p-11F);
    return isa::wave_uniform(fits ? 1 : 0) != 0;
  }

  // Both operands lie in shared memory as [K, 64].
  WF_DEVICE static int offset_of(int k, int row) { return 4 * (k * kSide + row); }

  WF_DEVICE static void stage_weights(const Params& p, const GemmTile& tile, int k,
                                      const Decoder& dequant, int address) {
    const bool k_major = p.matmul.mma_a.column_stride == 1;
    const int thread = isa::thread_x();
    const int row =
        k_major ? thread % kSide : thread % (kSide / Decoder::kVector) * Decoder::kVector;
    const int column =
        k_major ? thread / kSide * Decoder::kVector : thread / (kSide / Decoder::kVector);
    const int rows = tile.rows - row;
    const int columns = tile.k_end - k - column;
    const bool inside = rows > 0 && columns > 0;
    float values[Decoder::kVector];
    dequant.vector(values, p.weight,
                   inside ? p.matmul.mma_a.index(tile.batch, tile.row + row, k + column) : 0,
                   inside ? min(k_major ? columns : rows, Decoder::kVector) : 1);
    WF_UNROLL
    for (int i = 0; i < Decoder::kVector; ++i) {
      isa::store_shared(address + offset_of(column, row) + i * (k_major ? 4 * kSide : 4),
                        inside ? values[i] : 0.0F);
    }
  }

  WF_DEVICE static void stage_tokens(const Params& p, const GemmTile& tile, int k, int address) {
    const Matmul& matmul = p.matmul;
    const int row = isa::thread_x() % kSide;
    const int column = isa::thread_x() / kSide * Decoder::kVector;
    const int length = row < tile.columns ? tile.k_end - k - column : 0;
    const int64_t first = matmul.mma_b.index(tile.batch, tile.column + row, k + column);
    const auto stage = [&]<class T>(const T* tokens, int skipped) {
      const Words<4> vector =
          gather_vector(tokens + first, matmul.mma_b.column_stride, skipped, length);
      WF_UNROLL
      for (int i = 0; i < kVectorElements<T>; ++i)
        isa::store_shared(address + offset_of(column + skipped + i, row), element_of<T>(vector, i));
    };
    if (matmul.type == FloatType::kFp16) {
      stage(static_cast<const Fp16*>(matmul.mma_b.data), 0);
    } else {
      stage(static_cast<const Fp32*>(matmul.mma_b.data), 0);
      stage(static_cast<const Fp32*>(matmul.mma_b.data), kVectorElements<Fp32>);
    }
  }

  // Each K block is accumulated apart, which keeps the error of a long K small.
  WF_DEVICE static void multiply(Float4 (&acc)[kFloat4Size], int base) {
    const int weights =
        base + Fp32Tile::kWeights + isa::thread_x() % kRowThreads * int{sizeof(Float4)};
    const int tokens =
        base + Fp32Tile::kTokens + isa::thread_x() / kRowThreads * int{sizeof(Float4)};
    Float4 block_acc[kFloat4Size] = {};
    WF_UNROLL_BY(8)
    for (int k = 0; k < Fp32Tile::kBlockK; ++k) {
      const auto w = isa::load_shared<Float4>(weights + offset_of(k, 0));
      const auto x = isa::load_shared<Float4>(tokens + offset_of(k, 0));
      WF_UNROLL
      for (int i = 0; i < kFloat4Size * kFloat4Size; ++i) {
        float& sum = block_acc[i / kFloat4Size][i % kFloat4Size];
        sum = isa::fma(x[i / kFloat4Size], w[i % kFloat4Size], sum);
      }
    }
    WF_UNROLL
    for (int i = 0; i < kFloat4Size * kFloat4Size; ++i)
      acc[i / kFloat4Size][i % kFloat4Size] += block_acc[i / kFloat4Size][i % kFloat4Size];
  }

  WF_DEVICE static void store(const Params& p, const GemmTile& tile, Float4 (&acc)[kFloat4Size]) {
    const Matmul& matmul = p.matmul;
    const OutputTile output = {.out = tile_view(matmul.out, matmul.out_type, tile, false),
                               .bias = {},
                               .outer = tile.columns,
                               .inner = tile.rows,
                               .row_major = false,
                               .epilogue = matmul.epilogue};
    const epilogue::VectorCoords coords = {.outer = isa::thread_x() / kRowThreads * kFloat4Size,
                                           .inner = isa::thread_x() % kRowThreads * kFloat4Size,
                                           .outer_step = 1};
    const auto add = [&](auto& values, const MatrixStack& stack, FloatType type) {
      epilogue::add<true>(values, output, tile_view(stack, type, tile, false), coords);
    };
    output.epilogue.apply(
        acc,
        [&](auto& values) {
          if (tile.biased && matmul.bias.data != nullptr)
            add(values, matmul.bias, matmul.bias_type);
        },
        [&](auto& values) { add(values, p.addend, matmul.out_type); });
    store_vectors<true>(acc, output, coords);
  }
};

}  // namespace wavefit
