// Multiplies a 4-bit weight in fp32, with no matrix instructions and any strides. It serves
// fp32 inputs, and repeats an fp16 GEMM whose weights do not fit fp16.
#pragma once

#include "ops/common/device/dequant.h"
#include "ops/common/device/packed_dequant.h"
#include "ops/common/tiles.h"
#include "ops/matmul/common/device/dense_scheduler.h"
#include "ops/matmul/common/device/epilogue.h"
#include "ops/matmul/common/device/largest_finite.h"
#include "ops/matmul/common/device/offsets.h"
#include "ops/matmul/fp32/params.h"

namespace wavefit {

// A whole workgroup calls this.
WF_DEVICE uint32_t largest_finite(const float* values, int64_t count, int scratch) {
  return workgroup_max<Fp32Tile::kThreads / kWarpSize>(
      largest_finite(values, count, isa::thread_x(), Fp32Tile::kThreads), scratch);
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
    const int64_t length = ceil_div(static_cast<uint32_t>(bounds.count), p.scale_splits);
    const int64_t first = isa::workgroup_x() * length;
    const uint32_t largest = largest_finite(bounds.values + first,
                                            min(bounds.count - first, length), isa::shared_base());
    if (isa::thread_x() == 0)
      isa::store(p.maxima + isa::workgroup_y() * p.scale_splits + isa::workgroup_x(), largest);
  }
};

// About the largest magnitude in a batch. A whole workgroup calls these.
WF_DEVICE float largest_weight(const Fp32GemmParams<CodedWeight>& p, int batch, int scratch) {
  const ScaleBounds bounds = bounds_of(p, batch);
  const float offset = ScaleBounds::offset(p.weight);
  const bool is_split = p.scale_splits > 0;
  const auto* maxima = reinterpret_cast<const float*>(p.maxima + batch * p.scale_splits);
  return offset +
         bit_cast<float>(largest_finite(is_split ? maxima : bounds.values,
                                        is_split ? p.scale_splits : bounds.count, scratch));
}

WF_DEVICE float largest_weight(const Fp32GemmParams<PackedWeight>& p, int batch, int /*scratch*/) {
  const PackedFormat& format = p.weight.format;
  const int largest_code = is_integer(format.code) ? 1 << (format.bits() - 1) : 6;
  return isa::load<float>(p.weight.largest(batch)) * static_cast<float>(largest_code);
}

// The grid has the batches along y, and then one more for what lies past the last offset. Along x
// its workgroups stride over a batch's work tiles.
template <Fp32Variant V>
class Gemm4Fp32 {
  using Decoder = std::conditional_t<V.packed, PackedDequant, Dequant>;

 public:
  using Params = Fp32GemmParams<typename Decoder::Weight>;
  static constexpr int kMaxThreads = Fp32Tile::kThreads;
  static constexpr int kMinResident = V.resident();

  WF_DEVICE static void run(const Params& params) {
    const Params& p = isa::reread(params);
    const Matmul& matmul = p.matmul;
    const int base = isa::shared_base();
    const int batch = isa::workgroup_y();
    isa::pdl_wait();
    isa::pdl_launch_dependents();
    if (matmul.type == FloatType::kFp16 && fits_fp16(p, batch, base)) return;
    if (has_bad_offsets(matmul)) return fill_with_nan(matmul, isa::thread_x(), kMaxThreads);
    if (batch == matmul.batches && matmul.epilogue.accumulate) return;
    const Decoder dequant(p.weight, base + Fp32Tile::kTables);
    WF_NO_UNROLL
    for (unsigned index = isa::workgroup_x();; index += isa::grid_x()) {
      const GemmTile tile = tile_at(isa::reread(p), index);
      if (tile.rows == 0) return;
      Accumulators acc = {};
      int k = tile.k_begin;
      if (is_aligned_gemm(p)) k = add_whole_blocks(acc, isa::reread(p), tile, dequant, base);
      const GemmTile again =
          tile_at(isa::reread(p), isa::opaque(index));  // or that loop would keep it
      WF_NO_UNROLL
      for (; k < again.k_end; k += Fp32Tile::kBlockK) {
        isa::barrier();
        stage_any(isa::reread(p), again, k, dequant, base);
        isa::barrier();
        multiply(acc, base);
      }
      WF_UNROLL
      for (int i = 0; i < kRowQuads * kTokenQuads; ++i) {
        store(isa::reread(p), again, acc[i], first_row(i % kRowQuads), first_token(i / kRowQuads));
      }
    }
  }

 private:
  // A thread has some blocks of 4 x 4 accumulators.
  static constexpr int kRowQuads = V.tokens > 32 ? 2 : 1;
  static constexpr int kTokenQuads = V.tokens > 64 ? 2 : 1;
  static constexpr int kRowWarps = Fp32Tile::kRows / kRowQuads / 32;
  static constexpr int kVector = Decoder::kVector;
  static constexpr int kRowVectors = Fp32Tile::kBlockK / kVector;
  static constexpr bool kFetchesAhead = V.tokens == 64;  // the others have too few registers
  using Accumulators = Float4[kRowQuads * kTokenQuads][kFloat4Size];

  // One with no rows if the batch has too few. Only a single matrix has split tiles.
  WF_DEVICE static GemmTile tile_at(const Params& p, unsigned index) {
    const Matmul& matmul = p.matmul;
    const GemmSchedule& schedule = p.schedule;
    if (schedule.splits > 1) {
      const unsigned count = schedule.work_tiles();
      const bool exists = isa::wave_uniform(index < count ? 1 : 0) != 0;
      return exists ? dense_tile(p, static_cast<int>(index)) : GemmTile{};
    }
    const int batch = isa::opaque(isa::workgroup_y());
    const bool tail = batch == matmul.batches;
    const bool ragged = matmul.ragged != Ragged::kNone;
    const int begin = ragged && batch > 0 ? isa::load<int32_t>(matmul.ends + batch - 1) : 0;
    const int end = ragged && !tail ? isa::load<int32_t>(matmul.ends + batch) : matmul.n;
    const auto tiles_n = ceil_div<unsigned>(end - begin, V.tokens);
    const unsigned tiles = schedule.tiles_m * tiles_n;
    if (isa::wave_uniform(index >= tiles ? 1 : 0) != 0) return {};
    const TileCoords coords = rasterize(index, schedule.tiles_m, tiles_n, schedule.raster_group);
    const int row = coords.m * Fp32Tile::kRows;
    const int column = begin + coords.n * V.tokens;
    return {.batch = tail ? 0 : batch,
            .row = row,
            .column = column,
            .rows = min(matmul.m - row, Fp32Tile::kRows),
            .columns = min(end - column, V.tokens),
            .k_begin = 0,
            .k_end = tail ? 0 : matmul.k,
            .partial = GemmTile::kWhole,
            .biased = !tail};
  }

  // A warp has 32 rows by 16 tokens of each block, so that it reads few words of either.
  WF_DEVICE static int first_row(int quad) {
    const unsigned thread = isa::opaque(isa::thread_x());
    return static_cast<int>(thread % 8 * 4 + thread / 32 % kRowWarps * 32) + quad * 32 * kRowWarps;
  }
  WF_DEVICE static int first_token(int quad) {
    const unsigned thread = isa::opaque(isa::thread_x());
    return static_cast<int>(thread / 8 % 4 * 4 + thread / 32 / kRowWarps * 16) + quad * 64;
  }

  // Past the first bound a weight overflows. Below the second, most are subnormal and lose digits.
  WF_DEVICE static bool fits_fp16(const Params& p, int batch, int scratch) {
    const float largest = largest_weight(p, batch, scratch);
    const bool fits = largest == 0.0F || (largest < 0x1p15F && largest >= 0x1p-11F);
    return isa::wave_uniform(fits ? 1 : 0) != 0;
  }

  // Both operands lie in shared memory as [K, 128]. Each vector along K starts eight banks on, so
  // that the lanes that read one row can store together.
  WF_DEVICE static int offset_of(unsigned k, unsigned row) {
    return static_cast<int>(4 * (k * Fp32Tile::kRows + k / kVector * kVector + row));
  }

  template <class Value>
  WF_DEVICE static void store_along_k(int address, const Value& value) {
    WF_UNROLL
    for (int i = 0; i < kVector; ++i) isa::store_shared(address + offset_of(i, 0), value(i));
  }

  // Where a vector lies in a K block.
  struct Place {
    int row;
    int column;

    WF_DEVICE static Place of(unsigned vector, bool along_k) {
      constexpr unsigned kColumnVectors = Fp32Tile::kRows / kVector;
      return {static_cast<int>(along_k ? vector / kRowVectors : vector % kColumnVectors * kVector),
              static_cast<int>(along_k ? vector % kRowVectors * kVector : vector / kColumnVectors)};
    }
  };

  WF_DEVICE static bool weight_is_along_k(const Params& p) {
    return p.matmul.mma_a.column_stride == 1;
  }

  WF_DEVICE static void store_weights(const Params& p, int base, unsigned vector,
                                      const float (&values)[kVector]) {
    const Place place = Place::of(vector, weight_is_along_k(p));
    const int address = base + Fp32Tile::kWeights + offset_of(place.column, place.row);
    if (weight_is_along_k(p)) return store_along_k(address, [&](int i) { return values[i]; });
    WF_UNROLL
    for (int i = 0; i < kVector; i += kFloat4Size)
      isa::store_shared(address + 4 * i,
                        Float4{{values[i], values[i + 1], values[i + 2], values[i + 3]}});
  }

  WF_DEVICE static bool is_aligned_gemm(const Params& p) {
    const Matmul& matmul = p.matmul;
    const MatrixStack& tokens = matmul.mma_b;
    return matmul.type == FloatType::kFp32 && tokens.column_stride == 1 &&
           is_aligned(tokens.data, 16) &&
           (tokens.row_stride | tokens.batch_stride) % kFloat4Size == 0 &&
           Decoder::has_whole_vectors(p.weight, weight_is_along_k(p) ? matmul.k : matmul.m);
  }

  // The main loop of an aligned GEMM, which has no checks. Rows past the tile's last repeat that
  // one. Gives the K that it has reached.
  WF_DEVICE static int add_whole_blocks(Accumulators& acc, const Params& p, const GemmTile& tile,
                                        const Decoder& dequant, int base) {
    constexpr int kWeightVectors = Fp32Tile::kRows * kRowVectors / kMaxThreads;
    constexpr int kTokenVectors = ceil_div(V.tokens * kRowVectors, kMaxThreads);
    const auto vector = [](int i) {
      return static_cast<unsigned>(i * kMaxThreads + isa::thread_x());
    };
    const bool has_tokens = vector(0) < V.tokens * kRowVectors;
    int64_t weights[kWeightVectors];
    WF_UNROLL
    for (int i = 0; i < kWeightVectors; ++i) {
      const Place place = Place::of(vector(i), weight_is_along_k(p));
      const int row = min(place.row, tile.rows - (weight_is_along_k(p) ? 1 : kVector));
      weights[i] = p.matmul.mma_a.index(tile.batch, tile.row + row, tile.k_begin + place.column);
    }
    const float* tokens[kTokenVectors];
    WF_UNROLL
    for (int i = 0; i < kTokenVectors; ++i) {
      const Place place = Place::of(vector(i), true);
      tokens[i] = p.matmul.mma_b.template at<const float>(
          tile.batch, tile.column + min(place.row, tile.columns - 1), tile.k_begin + place.column);
    }
    typename Decoder::Fetched fetched[kWeightVectors];
    Float4 quads[kTokenVectors][2];
    const auto fetch = [&] {
      WF_UNROLL
      for (int i = 0; i < kWeightVectors; ++i) fetched[i] = Decoder::fetch(p.weight, weights[i]);
      WF_UNROLL
      for (int i = 0; i < 2 * kTokenVectors; ++i)
        quads[i / 2][i % 2] = isa::load<Float4>(tokens[i / 2] + i % 2 * kFloat4Size);
    };
    const int end = tile.k_end - Fp32Tile::kBlockK;
    int k = tile.k_begin;
    if (kFetchesAhead && k <= end) fetch();
    WF_NO_UNROLL
    for (; k <= end; k += Fp32Tile::kBlockK) {
      if (!kFetchesAhead) fetch();
      isa::barrier();
      WF_UNROLL
      for (int i = 0; i < kTokenVectors; ++i) {
        const Place place = Place::of(vector(i), true);
        if (has_tokens)
          store_along_k(base + Fp32Tile::kTokens + offset_of(place.column, place.row),
                        [&](int j) { return quads[i][j / kFloat4Size][j % kFloat4Size]; });
        tokens[i] += Fp32Tile::kBlockK;
      }
      WF_UNROLL
      for (int i = 0; i < kWeightVectors; ++i) {
        float values[kVector];
        dequant.decode(values, fetched[i], p.weight, weights[i]);
        store_weights(p, base, vector(i), values);
        weights[i] += Fp32Tile::kBlockK * p.matmul.mma_a.column_stride;
      }
      if (kFetchesAhead && k + Fp32Tile::kBlockK <= end) fetch();
      isa::barrier();
      multiply(acc, base);
    }
    return k;
  }

  // For any strides and types, and the end of K.
  WF_DEVICE static void stage_any(const Params& p, const GemmTile& tile, int k,
                                  const Decoder& dequant, int base) {
    const Matmul& matmul = p.matmul;
    WF_NO_UNROLL
    for (unsigned vector = isa::opaque(isa::thread_x());
         vector < unsigned{Fp32Tile::kRows * kRowVectors}; vector += kMaxThreads) {
      const Place place = Place::of(vector, weight_is_along_k(p));
      const int rows = tile.rows - place.row;
      const int columns = tile.k_end - k - place.column;
      float values[kVector] = {};
      if (rows > 0 && columns > 0) {
        dequant.vector(values, p.weight,
                       matmul.mma_a.index(tile.batch, tile.row + place.row, k + place.column),
                       min(weight_is_along_k(p) ? columns : rows, kVector));
      }
      store_weights(p, base, vector, values);
    }
    WF_NO_UNROLL
    for (unsigned vector = isa::opaque(isa::thread_x()); vector < unsigned{V.tokens * kRowVectors};
         vector += kMaxThreads) {
      const Place place = Place::of(vector, true);
      const int length = place.row < tile.columns ? tile.k_end - k - place.column : 0;
      const int64_t first =
          matmul.mma_b.index(tile.batch, tile.column + place.row, k + place.column);
      const auto stage = [&]<class T>(const T* tokens) {
        store_along_k(base + Fp32Tile::kTokens + offset_of(place.column, place.row), [&](int i) {
          return isa::to_float(
              isa::load_if<T>(i < length, tokens + first + i * matmul.mma_b.column_stride));
        });
      };
      matmul.type == FloatType::kFp16 ? stage(static_cast<const Fp16*>(matmul.mma_b.data))
                                      : stage(static_cast<const Fp32*>(matmul.mma_b.data));
    }
  }

  WF_DEVICE static void multiply(Accumulators& acc, int base) {
    const int weights = base + Fp32Tile::kWeights + offset_of(0, first_row(0));
    const int tokens = base + Fp32Tile::kTokens + offset_of(0, first_token(0));
    WF_UNROLL_BY(kFetchesAhead ? 4 : 1)
    for (int octet = 0; octet < offset_of(Fp32Tile::kBlockK, 0); octet += offset_of(kVector, 0)) {
      WF_UNROLL
      for (int k = 0; k < kVector; ++k) {
        WF_UNROLL
        for (int quad = 0; quad < kRowQuads * kTokenQuads; ++quad) {
          const auto w = isa::load_shared<Float4>(weights + octet +
                                                  offset_of(k, quad % kRowQuads * 32 * kRowWarps));
          const auto x =
              isa::load_shared<Float4>(tokens + octet + offset_of(k, quad / kRowQuads * 64));
          WF_UNROLL
          for (int i = 0; i < kFloat4Size * kFloat4Size; ++i) {
            float& sum = acc[quad][i / kFloat4Size][i % kFloat4Size];
            sum = isa::fma(x[i / kFloat4Size], w[i % kFloat4Size], sum);
          }
        }
      }
    }
  }

  // The reduction takes a partial in the output's own order.
  WF_DEVICE static TileView partial_view(const Params& p, const GemmTile& tile) {
    const bool row_major = p.matmul.out_is_row_major();
    return {
        reinterpret_cast<char*>(p.partials + int64_t{tile.partial} * p.schedule.tile_elements()),
        row_major ? 4 : 4 * Fp32Tile::kRows, row_major ? 4 * V.tokens : 4, FloatType::kFp32};
  }

  WF_DEVICE static void store(const Params& p, const GemmTile& tile, Float4 (&acc)[kFloat4Size],
                              int row, int token) {
    const Matmul& matmul = p.matmul;
    const bool is_partial = tile.partial != GemmTile::kWhole;
    const OutputTile output = {.out = is_partial
                                          ? partial_view(p, tile)
                                          : tile_view(matmul.out, matmul.out_type, tile, false),
                               .bias = {},
                               .outer = tile.columns,
                               .inner = tile.rows,
                               .row_major = false,
                               .epilogue = {matmul.epilogue.accumulate && !is_partial}};
    const epilogue::VectorCoords coords = {.outer = token, .inner = row, .outer_step = 1};
    const auto add = [&](auto& values, const MatrixStack& stack, FloatType type) {
      epilogue::add<true>(values, output, tile_view(stack, type, tile, false), coords);
    };
    output.epilogue.apply(
        acc,
        [&](auto& values) {
          if (tile.biased && !is_partial && matmul.bias.data != nullptr)
            add(values, matmul.bias, matmul.bias_type);
        },
        [&](auto& values) { add(values, p.addend, matmul.out_type); });
    store_vectors<true>(acc, output, coords);
  }
};

}  // namespace wavefit
