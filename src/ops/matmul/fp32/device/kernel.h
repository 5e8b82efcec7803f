// Multiplies a 4-bit weight in fp32, with no matrix instructions and any strides. It serves
// experts with fp32 inputs, and repeats an fp16 product whose weights do not fit fp16.
#pragma once

#include "ops/common/tiles.h"
#include "ops/matmul/common/device/decode_vector.h"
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
      const auto value =
          isa::load<float>(values + lesser(first + i * Fp32Tile::kThreads, count - 1));
      if (is_finite(value)) largest = greater(largest, magnitude_bits(value));
    }
  }
  return workgroup_max<Fp32Tile::kThreads / kWarpSize>(largest, scratch);
}

// The floats that bound a batch's scales: those themselves, or if nested their groups' spreads.
struct ScaleBounds {
  const float* values;
  int64_t count;

  WF_DEVICE ScaleBounds(const Fp32GemmParams& p, int batch) {
    const int shift = p.weight.block_shift + (p.weight.nested() ? kNestedShift : 0);
    const int64_t size = p.product.left.batch_stride;
    const int64_t first = batch * size >> shift;
    values =
        (p.weight.nested() ? p.weight.nested_absmax : static_cast<float*>(p.weight.absmax)) + first;
    count = (((batch + 1) * size - 1) >> shift) + 1 - first;
  }
};

// Where they are too many for every workgroup to read, this first finds each part's largest. The
// grid has the parts along x, and the batches along y.
struct GemmLargestScales {
  using Params = Fp32GemmParams;
  static constexpr int kMaxThreads = Fp32Tile::kThreads;
  static constexpr int kMinResident = 4;

  WF_DEVICE static void run(const Params& p) {
    isa::wait_for_earlier_kernels();
    isa::let_next_kernel_start();
    const ScaleBounds bounds(p, isa::workgroup_y());
    const int64_t length = ceil_div(static_cast<uint32_t>(bounds.count), p.parts);
    const int64_t first = isa::workgroup_x() * length;
    const uint32_t largest = largest_finite(
        bounds.values + first, lesser(bounds.count - first, length), isa::shared_base());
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
    const Product& product = p.product;
    const int base = isa::shared_base();
    const int batch = isa::workgroup_y();
    isa::wait_for_earlier_kernels();
    isa::let_next_kernel_start();
    if (product.type == FloatType::kFp16 && fits_fp16(p, batch, base)) return;
    if (has_bad_offsets(product)) return fill_with_nan(product, isa::thread_x(), kMaxThreads);
    const bool tail = batch == product.batches;
    if (tail && product.accumulate) return;
    const bool ragged = product.ragged != Ragged::kNone;
    const int begin = ragged && batch > 0 ? isa::load<int32_t>(product.ends + batch - 1) : 0;
    const int end = ragged && !tail ? isa::load<int32_t>(product.ends + batch) : product.columns;
    const NibbleTable table(p.codebook, base + Fp32Tile::kTables);
    const ScaleDecoder decode(p.weight, base + Fp32Tile::kTables + NibbleTables::kNestedCode,
                              isa::thread_x());
    const auto down = ceil_div<unsigned>(product.rows, kSide);
    const unsigned tiles = down * ceil_div<unsigned>(end - begin, kSide);
    WF_NO_UNROLL
    for (unsigned index = isa::workgroup_x(); index < tiles; index += isa::grid_x()) {
      const auto row = static_cast<int>(index % down * kSide);
      const auto column = static_cast<int>(begin + index / down * kSide);
      const GemmTile tile = {.batch = tail ? 0 : batch,
                             .row = row,
                             .column = column,
                             .rows = lesser(product.rows - row, kSide),
                             .columns = lesser(end - column, kSide),
                             .depth_begin = 0,
                             .depth_end = tail ? 0 : product.depth,
                             .part = GemmTile::kWhole,
                             .biased = !tail};
      Run sums[kRunLength] = {};
      WF_NO_UNROLL
      for (int k = 0; k < tile.depth_end; k += Fp32Tile::kDepth) {
        isa::barrier();
        stage_weights(isa::reread(p), tile, k, table, decode, base + Fp32Tile::kWeights);
        stage_tokens(isa::reread(p), tile, k, base + Fp32Tile::kTokens);
        isa::barrier();
        multiply(sums, base);
      }
      store(isa::reread(p), tile, sums);
    }
  }

 private:
  static constexpr int kSide = Fp32Tile::kSide;
  static constexpr int kAcross = kSide / kRunLength;  // threads

  // Past the first bound a weight overflows. Below the second, most are subnormal and lose digits.
  WF_DEVICE static bool fits_fp16(const Params& p, int batch, int scratch) {
    const ScaleBounds bounds(p, batch);
    const float offset = p.weight.nested() ? isa::load<float>(p.weight.nested_offset) : 0.0F;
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
                                      const NibbleTable& table, const ScaleDecoder& decode,
                                      int target) {
    const bool along_k = p.product.left.column_stride == 1;
    const int thread = isa::thread_x();
    const int line = along_k ? thread % kSide : thread % (kSide / kDecodedVector) * kDecodedVector;
    const int step = along_k ? thread / kSide * kDecodedVector : thread / (kSide / kDecodedVector);
    const int lines = tile.rows - line;
    const int steps = tile.depth_end - k - step;
    const bool inside = lines > 0 && steps > 0;
    float values[kDecodedVector];
    decode_vector(values, p.weight, table, decode,
                  inside ? p.product.left.index(tile.batch, tile.row + line, k + step) : 0,
                  inside ? lesser(along_k ? steps : lines, kDecodedVector) : 1);
    WF_UNROLL
    for (int i = 0; i < kDecodedVector; ++i) {
      isa::store_shared(target + offset_of(step, line) + i * (along_k ? 4 * kSide : 4),
                        inside ? values[i] : 0.0F);
    }
  }

  WF_DEVICE static void stage_tokens(const Params& p, const GemmTile& tile, int k, int target) {
    const Product& product = p.product;
    const int line = isa::thread_x() % kSide;
    const int step = isa::thread_x() / kSide * kDecodedVector;
    const int length = line < tile.columns ? tile.depth_end - k - step : 0;
    const int64_t first = product.right.index(tile.batch, tile.column + line, k + step);
    const auto stage = [&]<class T>(const T* tokens, int skipped) {
      const Words<4> vector =
          gather_vector(tokens + first, product.right.column_stride, skipped, length);
      WF_UNROLL
      for (int i = 0; i < kVectorElements<T>; ++i)
        isa::store_shared(target + offset_of(step + skipped + i, line), element_of<T>(vector, i));
    };
    if (product.type == FloatType::kFp16) {
      stage(static_cast<const Fp16*>(product.right.data), 0);
    } else {
      stage(static_cast<const Fp32*>(product.right.data), 0);
      stage(static_cast<const Fp32*>(product.right.data), kVectorElements<Fp32>);
    }
  }

  // A step is summed apart, which keeps the error of a long K small.
  WF_DEVICE static void multiply(Run (&sums)[kRunLength], int base) {
    const int weights = base + Fp32Tile::kWeights + isa::thread_x() % kAcross * int{sizeof(Run)};
    const int tokens = base + Fp32Tile::kTokens + isa::thread_x() / kAcross * int{sizeof(Run)};
    Run step[kRunLength] = {};
    WF_UNROLL_BY(8)
    for (int k = 0; k < Fp32Tile::kDepth; ++k) {
      const auto w = isa::load_shared<Run>(weights + offset_of(k, 0));
      const auto x = isa::load_shared<Run>(tokens + offset_of(k, 0));
      WF_UNROLL
      for (int i = 0; i < kRunLength * kRunLength; ++i) {
        float& sum = step[i / kRunLength][i % kRunLength];
        sum = isa::fma(x[i / kRunLength], w[i % kRunLength], sum);
      }
    }
    WF_UNROLL
    for (int i = 0; i < kRunLength * kRunLength; ++i)
      sums[i / kRunLength][i % kRunLength] += step[i / kRunLength][i % kRunLength];
  }

  WF_DEVICE static void store(const Params& p, const GemmTile& tile, Run (&sums)[kRunLength]) {
    const Product& product = p.product;
    const TileTarget target = {.out = lines_of(product.out, product.out_type, tile, false),
                               .bias = {},
                               .lines = tile.columns,
                               .length = tile.rows,
                               .row_major = false,
                               .accumulate = false};
    const epilogue::RunPlaces places = {.line = isa::thread_x() / kAcross * kRunLength,
                                        .element = isa::thread_x() % kAcross * kRunLength,
                                        .line_step = 1};
    if (tile.biased && product.bias.data != nullptr)
      epilogue::add<true>(sums, target, lines_of(product.bias, product.bias_type, tile, false),
                          places);
    if (product.accumulate)
      epilogue::add<true>(sums, target, lines_of(p.addend, product.out_type, tile, false), places);
    finish_runs<true>(sums, target, places);
  }
};

}  // namespace wavefit
