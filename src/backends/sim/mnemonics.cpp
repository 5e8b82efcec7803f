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
constexpr NamedMatrix kCdna3Mfmas[] = {WF_CDNA3_MATRIX_INSTRUCTIONS(WF_NAMED)};
constexpr NamedMatrix kCdna4Mfmas[] = {WF_CDNA3_MATRIX_INSTRUCTIONS(
    WF_NAMED) WF_CDNA4_MATRIX_INSTRUCTIONS(WF_NAMED) WF_CDNA4_F8F6F4_INSTRUCTIONS(WF_NAMED)};
constexpr NamedMatrix kRdna3Wmmas[] = {WF_RDNA3_MATRIX_INSTRUCTIONS(WF_NAMED)};
constexpr NamedMatrix kRdna4Wmmas[] = {WF_RDNA4_MATRIX_INSTRUCTIONS(WF_NAMED)};
#undef WF_NAMED

std::span<const NamedMatrix> matrices_of(const Target& target) {
  if (target.unit == MatrixUnit::kRdna3Wmma) return kRdna3Wmmas;
  if (target.unit == MatrixUnit::kRdna4Wmma) return kRdna4Wmmas;
  if (target.unit != MatrixUnit::kMfma) return {};
  return target.k_16_bit == 32 ? std::span<const NamedMatrix>(kCdna4Mfmas) : kCdna3Mfmas;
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
      if (detail == static_cast<int>(MatrixType::kFp8)) return "QMMA.16832.F32.E4M3.E4M3";
      return detail == static_cast<int>(MatrixType::kBf16) ? "HMMA.16816.F32.BF16"
                                                           : "HMMA.16816.F32";
  }
}

std::string amd_mnemonic(const Target& target, Op op, int detail) {
  constexpr Widths kLoads = {"u8", "u16", "b32", "b64", "b128"};
  constexpr Widths kStores = {"b8", "b16", "b32", "b64", "b128"};
  constexpr Widths kCdnaLoads = {"ubyte", "ushort", "dword", "dwordx2", "dwordx4"};
  constexpr Widths kCdnaStores = {"byte", "short", "dword", "dwordx2", "dwordx4"};
  const bool cdna = target.unit == MatrixUnit::kMfma;
  switch (op) {
    case Op::kLoadGlobal: return sized("global_load_", cdna ? kCdnaLoads : kLoads, detail);
    case Op::kStoreGlobal: return sized("global_store_", cdna ? kCdnaStores : kStores, detail);
    case Op::kAtomicMax: return cdna ? "global_atomic_umax" : "global_atomic_max_u32";
    case Op::kLoadShared: return sized(cdna ? "ds_read_" : "ds_load_", kLoads, detail);
    case Op::kStoreShared: return sized(cdna ? "ds_write_" : "ds_store_", kStores, detail);
    case Op::kLoadSharedTransposed: return "ds_read_b64_tr_b16";
    case Op::kCopyAsync: return sized("global_load_lds_", kCdnaLoads, detail);
    case Op::kWaitForCopies: return concat("s_waitcnt vmcnt(", detail, ")");
    case Op::kBarrier:
      return target.unit == MatrixUnit::kRdna4Wmma ? "s_barrier_wait" : "s_barrier";
    case Op::kShuffle: return "ds_bpermute_b32";
    case Op::kPermute: return "v_perm_b32";
    case Op::kDot2Bf16: return "v_dot2_f32_bf16";
    case Op::kDot2Fp16: return "v_dot2_f32_f16";
    default: return matrices_of(target)[detail].name;
  }
}

}  // namespace

std::string mnemonic(const Target& target, Op op, int detail) {
  return target.has_mma() ? nvidia_mnemonic(op, detail) : amd_mnemonic(target, op, detail);
}

int matrix_detail(const Target& target, MatrixInstruction instruction) {
  int index = 0;
  for (const NamedMatrix& named : matrices_of(target)) {
    if (named.instruction == instruction) return index;
    ++index;
  }
  return -1;
}

}  // namespace wavefit::sim
