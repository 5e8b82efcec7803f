// Multiplies a 4-bit weight in fp32, with no matrix instructions and any strides. It serves
// experts with fp32 inputs, and repeats an fp16 product whose weights do not fit fp16.
#pragma once

#include "ops/common/device/dequant.h"
#include "ops/common/tiles.h"
#include "ops/matmul/common/device/epilogue.h"
#include "ops/matmul/common/device/offsets.h"
#include "ops/matmul/fp32/params.h"

namespace wavefit {

// The largest finite one of `count` floats that are not negative, as bits. A workgroup asks.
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

WF_DEVICE ScaleBounds bounds_of(const Fp32GemmParams& p, int batch) {
  const int64_t size = p.matmul.mma_a.batch_stride;
  return {p.weight, batch * size, (batch + 1) * size};
}

// Where the bounds are too many for every workgroup to read, this first finds each part's largest.
// The grid has the parts along x, and the batches along y.
struct GemmLargestScales {
  using Params = Fp32GemmParams;
  static constexpr int kMaxThreads = Fp32Tile::kThreads;
  static constexpr int kMinResident = 4;

  WF_DEVICE static void run(const Params& p) {
    isa::wait_for_earlier_kernels();
    isa::let_next_kernel_start();
    const ScaleBounds bounds = bounds_of(p, isa::workgroup_y());
    const int64_t length = ceil_div(static_cast<uint32_t>(bounds.count), p.parts);
    const int64_t first = isa::workgroup_x() * length;
    const uint32_t largest = largest_finite(bounds.values + first,
                                            min(bounds.count - first, length), isa::shared_base());
    if (isa::thread_x() == 0)
      isa::store(p.maxima + isa::workgroup_y() * p.parts + isa::workgroup_x(), largest);
  }
};

// The grid has the batches along y, and then one more for what lies past the last offset. Along x
// its workgroups stride over a batch's tiles. A thread has 4 x 4 accumulators.
class Gemm4Fp32 {
 public:
  using Params = Fp32GemmParams;
  static constexpr int kMaxThreads = Fp32Tile::kThreads;
  static constexpr int kMinResident = 2;

  WF_DEVICE static void run(const Params& params) {
    const Params& p = isa::reread(params);
    const Matmul& matmul = p.matmul;
    const int base = isa::shared_base();
    const int batch = isa::workgroup_y();
    isa::wait_for_earlier_kernels();
    isa::let_next_kernel_start();
    if (matmul.type == FloatType::kFp16 && fits_fp16(p, batch, base)) return;
    if (has_bad_offsets(matmul)) return fill_with_nan(matmul, isa::thread_x(), kMaxThreads);
    const bool tail = batch == matmul.batches;
    if (tail && matmul.epilogue.accumulate) return;
    const bool ragged = matmul.ragged != Ragged::kNone;
    const int begin = ragged && batch > 0 ? isa::load<int32_t>(matmul.ends + batch - 1) : 0;
    const int end = ragged && !tail ? isa::load<int32_t>(matmul.ends + batch) : matmul.n;
    const CodeTable table(p.codebook, base + Fp32Tile::kTables);
    const Dequant dequant(table, p.weight, base + Fp32Tile::kTables);
    const auto down = ceil_div<unsigned>(matmul.m, kSide);
    const unsigned tiles = down * ceil_div<unsigned>(end - begin, kSide);
    WF_NO_UNROLL
    for (unsigned index = isa::workgroup_x(); index < tiles; index += isa::grid_x()) {
      const auto row = static_cast<int>(index % down * kSide);
      const auto column = static_cast<int>(begin + index / down * kSide);
      const GemmTile tile = {.batch = tail ? 0 : batch,
                             .row = row,
                             .column = column,
                             .rows = min(matmul.m - row, kSide),
                             .columns = min(end - column, kSide),
                             .k_begin = 0,
                             .k_end = tail ? 0 : matmul.k,
                             .partial = GemmTile::kWhole,
                             .biased = !tail};
      Float4 sums[kFloat4Size] = {};
      WF_NO_UNROLL
      for (int k = 0; k < tile.k_end; k += Fp32Tile::kDepth) {
        isa::barrier();
        stage_weights(isa::reread(p), tile, k, dequant, base + Fp32Tile::kWeights);
        stage_tokens(isa::reread(p), tile, k, base + Fp32Tile::kTokens);
        isa::barrier();
        multiply(sums, base);
      }
      store(isa::reread(p), tile, sums);
    }
  }

 private:
  static constexpr int kSide = Fp32Tile::kSide;
  static constexpr int kAcross = kSide / kFloat4Size;  // threads

  // Past the first bound a weight overflows. Below the second, most are subnormal and lose digits.
  WF_DEVICE static bool fits_fp16(const Params& p, int batch, int scratch) {
    const ScaleBounds bounds = bounds_of(p, batch);
    const float offset = ScaleBounds::offset(p.weight);
    const bool in_parts = p.parts > 0;
    const auto* maxima = reinterpret_cast<const float*>(p.maxima + batch * p.parts);
    const float largest =
        offset + bit_cast<float>(largest_finite(in_parts ? maxima : bounds.values,
                                                in_parts ? p.parts : bounds.count, scratch));
    const bool fits = largest == 0.0F || (largest < 0x1p15F && largest >= 0x1p-11F);
    return isa::wave_uniform(fits ? 1 : 0) != 0;
  }

  // Both operands lie in shared memory as [K, 64].
  WF_DEVICE static int offset_of(int k, int line) { return 4 * (k * kSide + line); }

  WF_DEVICE static void stage_weights(const Params& p, const GemmTile& tile, int k,
                                      const Dequant& dequant, int address) {
    const bool along_k = p.matmul.mma_a.column_stride == 1;
    const int thread = isa::thread_x();
    const int line =
        along_k ? thread % kSide : thread % (kSide / Dequant::kVector) * Dequant::kVector;
    const int step =
        along_k ? thread / kSide * Dequant::kVector : thread / (kSide / Dequant::kVector);
    const int lines = tile.rows - line;
    const int steps = tile.k_end - k - step;
    const bool inside = lines > 0 && steps > 0;
    float values[Dequant::kVector];
    dequant.vector(values, p.weight,
                   inside ? p.matmul.mma_a.index(tile.batch, tile.row + line, k + step) : 0,
                   inside ? min(along_k ? steps : lines, Dequant::kVector) : 1);
    WF_UNROLL
    for (int i = 0; i < Dequant::kVector; ++i) {
      isa::store_shared(address + offset_of(step, line) + i * (along_k ? 4 * kSide : 4),
                        inside ? values[i] : 0.0F);
    }
  }

  WF_DEVICE static void stage_tokens(const Params& p, const GemmTile& tile, int k, int address) {
    const Matmul& matmul = p.matmul;
    const int line = isa::thread_x() % kSide;
    const int step = isa::thread_x() / kSide * Dequant::kVector;
    const int length = line < tile.columns ? tile.k_end - k - step : 0;
    const int64_t first = matmul.mma_b.index(tile.batch, tile.column + line, k + step);
    const auto stage = [&]<class T>(const T* tokens, int skipped) {
      const Words<4> vector =
          gather_vector(tokens + first, matmul.mma_b.column_stride, skipped, length);
      WF_UNROLL
      for (int i = 0; i < kVectorElements<T>; ++i)
        isa::store_shared(address + offset_of(step + skipped + i, line), element_of<T>(vector, i));
    };
    if (matmul.type == FloatType::kFp16) {
      stage(static_cast<const Fp16*>(matmul.mma_b.data), 0);
    } else {
      stage(static_cast<const Fp32*>(matmul.mma_b.data), 0);
      stage(static_cast<const Fp32*>(matmul.mma_b.data), kVectorElements<Fp32>);
    }
  }

  // A step is summed apart, which keeps the error of a long K small.
  WF_DEVICE static void multiply(Float4 (&sums)[kFloat4Size], int base) {
    const int weights = base + Fp32Tile::kWeights + isa::thread_x() % kAcross * int{sizeof(Float4)};
    const int tokens = base + Fp32Tile::kTokens + isa::thread_x() / kAcross * int{sizeof(Float4)};
    Float4 step[kFloat4Size] = {};
    WF_UNROLL_BY(8)
    for (int k = 0; k < Fp32Tile::kDepth; ++k) {
      const auto w = isa::load_shared<Float4>(weights + offset_of(k, 0));
      const auto x = isa::load_shared<Float4>(tokens + offset_of(k, 0));
      WF_UNROLL
      for (int i = 0; i < kFloat4Size * kFloat4Size; ++i) {
        float& sum = step[i / kFloat4Size][i % kFloat4Size];
        sum = isa::fma(x[i / kFloat4Size], w[i % kFloat4Size], sum);
      }
    }
    WF_UNROLL
    for (int i = 0; i < kFloat4Size * kFloat4Size; ++i)
      sums[i / kFloat4Size][i % kFloat4Size] += step[i / kFloat4Size][i % kFloat4Size];
  }

  WF_DEVICE static void store(const Params& p, const GemmTile& tile, Float4 (&sums)[kFloat4Size]) {
    const Matmul& matmul = p.matmul;
    const OutputTile output = {.out = tile_view(matmul.out, matmul.out_type, tile, false),
                               .bias = {},
                               .outer = tile.columns,
                               .inner = tile.rows,
                               .row_major = false,
                               .epilogue = matmul.epilogue};
    const epilogue::VectorCoords places = {.outer = isa::thread_x() / kAcross * kFloat4Size,
                                           .inner = isa::thread_x() % kAcross * kFloat4Size,
                                           .outer_step = 1};
    const auto add = [&](auto& values, const MatrixStack& stack, FloatType type) {
      epilogue::add<true>(values, output, tile_view(stack, type, tile, false), places);
    };
    output.epilogue.apply(
        sums,
        [&](auto& values) {
          if (tile.biased && matmul.bias.data != nullptr)
            add(values, matmul.bias, matmul.bias_type);
        },
        [&](auto& values) { add(values, p.addend, matmul.out_type); });
    store_vectors<true>(sums, output, places);
  }
};

}  // namespace wavefit
