// Plans the transpose, and the FP8 cast that is fused with it.
#pragma once

#include "ops/transpose/params.h"
#include "ops/transpose/permutation.h"
#include "tuning/tuning.h"

namespace wavefit {

// This keeps the count of tiles within 32 bits.
inline constexpr int64_t kMaxTransposeElements = int64_t{1} << 38;

// A packed tile's rows run through the output's first axes, and its columns through these.
struct PackedChoice {
  int row_rank;
  int column_rank;
  std::array<int, kMaxAxes> column_axes;
};

struct GatherChoice {
  int in_bytes;  // of a run
  int staged_bytes;
  bool inputs_first;      // consecutive tiles follow the input's runs, and not the output's
  bool avoids_conflicts;  // which takes long to plan, and changes no estimate
};

// The launch's grid is one slice of the tiles, which may be more than a grid can hold.
struct TransposePlan : Plan {
  std::optional<PackedTile> packed;
  int64_t tiles = 0;
  TileWalk walk{};
  PackedMatrix matrix{};  // if packed
  GatherTile gather{};    // if not
  GatherChoice choice{};  // that gave it
};

// Kernels count tiles in 32 bits, so more are refused.
uint32_t checked_tiles(int64_t tiles);

TransposePlan plan_transpose(const Permutation& permutation, const Arch& arch);
Explanation explain_transpose(const Permutation& permutation, const Arch& arch);

struct CastTransposeProblem {
  int64_t matrices;
  int64_t rows;
  int64_t columns;
  FloatType type;
  int plain_alignment;  // the smaller of the input's and the untransposed output's
  int transposed_alignment;
  int plain_lead = 0;  // the untransposed output's address, modulo kHaloBytes
};

struct CastTransposePlan : TransposePlan {
  int64_t share = 0;  // of the untransposed output, for each tile of a ragged cast
};

CastTransposePlan plan_cast_transpose(const CastTransposeProblem& problem, const Arch& arch);
Explanation explain_cast_transpose(const CastTransposeProblem& problem, const Arch& arch);

// Those whose tiles are at least half full.
std::vector<PackedChoice> packed_choices(const Permutation& permutation);

// Fills in the plan's tile, matrix and walk. Tiles follow the output's order, unless told to start
// with the columns.
void plan_packed(const Permutation& permutation, const PackedChoice& choice, bool columns_first,
                 TransposePlan& plan);

// Chooses the box of a gathered tile, and fills in the plan's walk and tile.
void plan_gather(const Permutation& permutation, const GatherChoice& choice, TransposePlan& plan);

inline const char* tuning_op(const Permutation& /*problem*/) { return "transpose"; }
TuningKey tuning_key(const Permutation& problem, const Arch& arch);

}  // namespace wavefit
