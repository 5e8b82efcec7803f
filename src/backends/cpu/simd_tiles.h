// Multiplies a weight's tile, in any format. Few tokens take the values straight from the decoder's
// registers, and more share a copy in L1. Both ways do the same arithmetic in the same order.

HWY_BEFORE_NAMESPACE();
namespace wavefit::cpu::HWY_NAMESPACE {

constexpr int kFewTokens = kAccumulators / 6;

// The rows that pass over the activations together.
constexpr int kPassRows = kAccumulators / 3;

template <int Tokens, int Vectors>
HWY_INLINE void clear(Floats (&acc)[Tokens][Vectors]) {
  WF_UNROLL_SIMD
  for (int t = 0; t < Tokens; ++t) {
    WF_UNROLL_SIMD
    for (int i = 0; i < Vectors; ++i) acc[t][i] = hn::Zero(kFloats);
  }
}

// Each vector of `acc` gives one sum.
template <int Tokens, int Rows>
HWY_INLINE void add_across_lanes(const Floats (&acc)[Tokens][Rows], float* sums, ptrdiff_t pitch) {
  WF_UNROLL_SIMD
  for (int t = 0; t < Tokens; ++t) {
    WF_UNROLL_SIMD
    for (int r = 0; r < Rows; r += 4) add_four_sums(acc[t] + r, sums + t * pitch + r);
  }
}

// Each lane of `acc` gives one sum.
template <int Tokens, int Vectors>
HWY_INLINE void add_by_lanes(const Floats (&acc)[Tokens][Vectors], float* sums, ptrdiff_t pitch) {
  WF_UNROLL_SIMD
  for (int t = 0; t < Tokens; ++t, sums += pitch) {
    WF_UNROLL_SIMD
    for (int i = 0; i < Vectors; ++i)
      store(hn::Add(load(sums + i * kLanes), acc[t][i]), sums + i * kLanes);
  }
}

// Fills out[0] to out[rows - 1], in split order.
template <class Decoder>
HWY_NOINLINE void decode_rows(const Decoder& decoder, int first, int rows, int columns,
                              float (*HWY_RESTRICT out)[kTilePitch]) {
  for (int r = 0; r < rows; ++r) {
    const Decoder row = decoder.from(first + r);
    for (ptrdiff_t block = 0; block < columns / packed::kBlockK; ++block) {
      row.prefetch(0, block);
      WF_UNROLL_SIMD
      for (int chunk = 0; chunk < kBlockChunks; ++chunk) {
        float* to = out[r] + block * packed::kBlockK + chunk * kChunkElements;
        row.decode(0, block, chunk, [&](int offset, Floats even, Floats odd) HWY_ATTR {
          store(even, to + offset);
          store(odd, to + offset + kLanes);
        });
      }
    }
  }
}

// ---- a @ w.T: a vector holds neighbours along K ----

template <int Rows, int Tokens>
HWY_NOINLINE void dot_floats(const float* const* rows, int length, const TileProduct& product,
                             int token) {
  const float* activations = product.activations + token * product.activation_pitch;
  Floats acc[Tokens][Rows];
  clear(acc);
  ptrdiff_t k = 0;
  do {
    Floats x[Tokens];
    WF_UNROLL_SIMD
    for (int t = 0; t < Tokens; ++t)
      x[t] = load_once(activations + t * product.activation_pitch + k);
    WF_UNROLL_SIMD
    for (int r = 0; r < Rows; ++r) {
      const Floats weights = load_once(rows[r] + k);
      WF_UNROLL_SIMD
      for (int t = 0; t < Tokens; ++t) acc[t][r] = hn::MulAdd(weights, x[t], acc[t][r]);
    }
  } while ((k += kLanes) < length);
  add_across_lanes(acc, product.sums + token * product.sum_pitch, product.sum_pitch);
}

template <int Rows>
void dot_rows(const float* const* rows, int length, const TileProduct& product) {
  in_pieces<kAccumulators / Rows>(product.tokens, [&]<int Tokens>(int token) HWY_ATTR {
    dot_floats<Rows, Tokens>(rows, length, product, token);
  });
}

template <int Tokens, class Decoder>
HWY_NOINLINE void dot_codes(const Decoder& decoder, const WeightTile& tile,
                            const TileProduct& product) {
  constexpr int kRows = Tokens == 1 ? kPassRows : 4;
  ptrdiff_t step = 0;
  for (int first = 0; first < tile.rows; first += kRows) {
    const Decoder rows = decoder.from(first);
    Floats acc[Tokens][kRows];
    clear(acc);
    for (ptrdiff_t block = 0; block < tile.padded_columns() / packed::kBlockK; ++block) {
      WF_UNROLL_SIMD
      for (int chunk = 0; chunk < kBlockChunks; ++chunk) {
        const float* activations =
            product.activations + block * packed::kBlockK + chunk * kChunkElements;
        WF_UNROLL_SIMD
        for (int r = 0; r < kRows; ++r) {
          if (r * kBlockChunks / kRows == chunk) decoder.prefetch_in_order(step++);
          rows.decode(r, block, chunk, [&](int offset, Floats even, Floats odd) HWY_ATTR {
            WF_UNROLL_SIMD
            for (int t = 0; t < Tokens; ++t) {
              const float* x = activations + t * product.activation_pitch + offset;
              acc[t][r] = hn::MulAdd(odd, load(x + kLanes), hn::MulAdd(even, load(x), acc[t][r]));
            }
          });
        }
      }
    }
    add_across_lanes(acc, product.sums + first, product.sum_pitch);
  }
}

inline void multiply_rows(const WeightTile& tile, const TileProduct& product,
                          TileScratch& scratch) {
  with_decoder(tile, scratch, [&](const auto& decoder) HWY_ATTR {
    if (product.tokens <= kFewTokens) {
      return in_pieces<kFewTokens>(product.tokens, [&]<int Tokens>(int /*token*/) HWY_ATTR {
        dot_codes<Tokens>(decoder, tile, product);
      });
    }
    const float* rows[kPassRows];
    for (int r = 0; r < kPassRows; ++r) rows[r] = scratch.values[r];
    TileProduct pass = product;
    for (int first = 0; first < tile.rows; first += kPassRows, pass.sums += kPassRows) {
      decode_rows(decoder, first, kPassRows, tile.padded_columns(), scratch.values);
      dot_rows<kPassRows>(rows, tile.padded_columns(), pass);
    }
  });
}

// ---- a @ w: a vector holds neighbouring outputs ----

template <int Tokens>
HWY_NOINLINE void combine_floats(const TileScratch& scratch, const WeightTile& tile,
                                 const TileProduct& product, int token) {
  constexpr int kVectors = kAccumulators / 6;
  const float* activations = product.activations + token * product.activation_pitch;
  for (int column = 0; column < tile.padded_columns(); column += kVectors * kLanes) {
    Floats acc[Tokens][kVectors];
    clear(acc);
    ptrdiff_t row = 0;
    do {
      WF_UNROLL_SIMD
      for (int t = 0; t < Tokens; ++t) {
        const Floats x = broadcast(activations[t * product.activation_pitch + row]);
        WF_UNROLL_SIMD
        for (int i = 0; i < kVectors; ++i)
          acc[t][i] =
              hn::MulAdd(load_once(scratch.values[row] + column + i * kLanes), x, acc[t][i]);
      }
    } while (++row < tile.rows);
    add_by_lanes(acc, product.sums + token * product.sum_pitch + column, product.sum_pitch);
  }
}

// For one token.
template <class Decoder>
HWY_NOINLINE void combine_codes(const Decoder& decoder, const WeightTile& tile,
                                const TileProduct& product) {
  constexpr int kVectors = 8;
  constexpr int kChunks = kVectors * kLanes / kChunkElements;
  for (ptrdiff_t block = 0; block < tile.padded_columns() / packed::kBlockK; ++block) {
    WF_UNROLL_SIMD
    for (int first = 0; first < kBlockChunks; first += kChunks) {
      Floats acc[1][kVectors];
      clear(acc);
      for (int row = 0; row < tile.rows; ++row) {
        const Decoder own_row = decoder.from(row);
        if (first == 0) own_row.prefetch(0, block);
        const Floats x = broadcast(product.activations[row]);
        WF_UNROLL_SIMD
        for (int chunk = 0; chunk < kChunks; ++chunk) {
          own_row.decode(0, block, first + chunk,
                         [&](int offset, Floats even, Floats odd) HWY_ATTR {
                           Floats* own = acc[0] + (chunk * kChunkElements + offset) / kLanes;
                           own[0] = hn::MulAdd(even, x, own[0]);
                           own[1] = hn::MulAdd(odd, x, own[1]);
                         });
        }
      }
      add_by_lanes(acc, product.sums + block * packed::kBlockK + first * kChunkElements, 0);
    }
  }
}

inline void multiply_columns(const WeightTile& tile, const TileProduct& product,
                             TileScratch& scratch) {
  with_decoder(tile, scratch, [&](const auto& decoder) HWY_ATTR {
    if (product.tokens == 1) return combine_codes(decoder, tile, product);
    decode_rows(decoder, 0, tile.rows, tile.padded_columns(), scratch.values);
    in_pieces<6>(product.tokens, [&]<int Tokens>(int token) HWY_ATTR {
      combine_floats<Tokens>(scratch, tile, product, token);
    });
  });
}

// ---- Split order, and dequantising ----

inline void split(float* values, int64_t count) {
  for (int64_t i = 0; i < count; i += 2 * kLanes) {
    const Floats low = load(values + i);
    const Floats high = load(values + i + kLanes);
    store(hn::ConcatEven(kFloats, high, low), values + i);
    store(hn::ConcatOdd(kFloats, high, low), values + i + kLanes);
  }
}

inline void join(float* values, int64_t count) {
  for (int64_t i = 0; i < count; i += 2 * kLanes)
    hn::StoreInterleaved2(load(values + i), load(values + i + kLanes), kFloats, values + i);
}

inline void dequantize(const WeightTile& tile, TileScratch& scratch) {
  const int columns = tile.padded_columns();
  with_decoder(tile, scratch, [&](const auto& decoder) HWY_ATTR {
    decode_rows(decoder, 0, tile.rows, columns, scratch.values);
  });
  for (int row = 0; row < tile.rows; ++row) join(scratch.values[row], columns);
}

}  // namespace wavefit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
