#include "backends/sim/mnemonics.h"

#include <array>
#include <bit>
#include <span>

#include "core/error.h"

namespace wavefit::sim {
namespace {

struct NamedMatrix {
  const char* name;
  MatrixInstruction instruction;
};

#define WF_NAMED(name, unit, type, m, k, ...) {#name, WF_MATRIX_INSTRUCTION(unit, type, m, k)},
constexpr NamedMatrix kCdna3[] = {WF_CDNA3_MATRIX_INSTRUCTIONS(WF_NAMED)};
constexpr NamedMatrix kCdna4[] = {WF_CDNA3_MATRIX_INSTRUCTIONS(
    WF_NAMED) WF_CDNA4_MATRIX_INSTRUCTIONS(WF_NAMED) WF_CDNA4_DEEP_INSTRUCTIONS(WF_NAMED)};
constexpr NamedMatrix kRdna3[] = {WF_RDNA3_MATRIX_INSTRUCTIONS(WF_NAMED)};
constexpr NamedMatrix kRdna4[] = {WF_RDNA4_MATRIX_INSTRUCTIONS(WF_NAMED)};
#undef WF_NAMED

std::span<const NamedMatrix> matrices_of(Family family) {
  switch (family) {
    case Family::kCdna3: return kCdna3;
    case Family::kCdna4: return kCdna4;
    case Family::kRdna3: return kRdna3;
    case Family::kRdna4: return kRdna4;
    default: return {};
  }
}

// Suffixes for 1, 2, 4, 8 and 16 bytes.
using Widths = std::array<const char*, 5>;

std::string sized(const char* stem, const Widths& suffixes, int bytes) {
  return concat(stem, suffixes.at(std::countr_zero(static_cast<unsigned>(bytes))));
}

std::string nvidia_mnemonic(Op op, int detail) {
  constexpr Widths kWidths = {".U8", ".U16", "", ".64", ".128"};
  switch (op) {
    case Op::kLoadGlobal: return sized("LDG.E", kWidths, detail);
    case Op::kStoreGlobal: return sized("STG.E", kWidths, detail);
    case Op::kAtomicMax: return "RED.E.MAX";
    case Op::kLoadShared: return sized("LDS", kWidths, detail);
    case Op::kStoreShared: return sized("STS", kWidths, detail);
    case Op::kLoadMatrices: return "LDSM.16.M88.4";
    case Op::kLoadMatricesTransposed: return "LDSM.16.MT88.4";
    case Op::kCopyAsync: return "LDGSTS.E.BYPASS.128";
    case Op::kWaitForCopies: return concat("DEPBAR.LE ", detail);
    case Op::kBarrier: return "BAR.SYNC";
    case Op::kShuffle: return "SHFL";
    case Op::kPermute: return "PRMT";
    default:
      if (detail == static_cast<int>(MatrixType::kInt8)) return "IMMA.16832.S8.S8";
      return detail == static_cast<int>(MatrixType::kBf16) ? "HMMA.16816.F32.BF16"
                                                           : "HMMA.16816.F32";
  }
}

std::string amd_mnemonic(Family family, Op op, int detail) {
  constexpr Widths kLoads = {"u8", "u16", "b32", "b64", "b128"};
  constexpr Widths kStores = {"b8", "b16", "b32", "b64", "b128"};
  constexpr Widths kCdnaLoads = {"ubyte", "ushort", "dword", "dwordx2", "dwordx4"};
  constexpr Widths kCdnaStores = {"byte", "short", "dword", "dwordx2", "dwordx4"};
  const bool cdna = family == Family::kCdna3 || family == Family::kCdna4;
  switch (op) {
    case Op::kLoadGlobal: return sized("global_load_", cdna ? kCdnaLoads : kLoads, detail);
    case Op::kStoreGlobal: return sized("global_store_", cdna ? kCdnaStores : kStores, detail);
    case Op::kAtomicMax: return cdna ? "global_atomic_umax" : "global_atomic_max_u32";
    case Op::kLoadShared: return sized(cdna ? "ds_read_" : "ds_load_", kLoads, detail);
    case Op::kStoreShared: return sized(cdna ? "ds_write_" : "ds_store_", kStores, detail);
    case Op::kLoadSharedTransposed: return "ds_read_b64_tr_b16";
    case Op::kCopyAsync: return sized("global_load_lds_", kCdnaLoads, detail);
    case Op::kWaitForCopies: return concat("s_waitcnt vmcnt(", detail, ")");
    case Op::kBarrier: return family == Family::kRdna4 ? "s_barrier_wait" : "s_barrier";
    case Op::kShuffle: return "ds_bpermute_b32";
    case Op::kPermute: return "v_perm_b32";
    case Op::kDot2Bf16: return "v_dot2_f32_bf16";
    case Op::kDot2Fp16: return "v_dot2_f32_f16";
    default: return matrices_of(family)[detail].name;
  }
}

}  // namespace

std::string mnemonic(Family family, Op op, int detail) {
  return family == Family::kNvidia ? nvidia_mnemonic(op, detail) : amd_mnemonic(family, op, detail);
}

int matrix_detail(Family family, MatrixInstruction instruction) {
  int index = 0;
  for (const NamedMatrix& named : matrices_of(family)) {
    if (named.instruction == instruction) return index;
    ++index;
  }
  return -1;
}

}  // namespace wavefit::sim
