// What device code is compiled for. Kernels test a trait, never the target's name.
#pragma once

#include <cstdint>

#include "core/annotations.h"

namespace wavefit {

// The matrix instructions, and with them the layout of their fragments.
enum class MatrixUnit : uint8_t { kNone, kMma, kMfma, kRdna3Wmma, kRdna4Wmma };

// Which lanes shared memory serves together in a 16-byte read.
enum class LaneOrder : uint8_t { kConsecutive, kQuadsOf8, kQuadsOf16 };

struct Target {
  MatrixUnit unit = MatrixUnit::kNone;
  int wave_size = 32;

  // The K of one instruction on 16 rows. Where it is 0, FP8 is widened to fp16.
  int k_16_bit = 16;
  int k_int8 = 32;
  int k_fp8 = 0;
  bool has_fnuz = false;  // its FP8 types are the fnuz ones, not OCP's
  bool has_dot2 = false;  // for both 16-bit types, and with subnormal numbers

  // The widest copy from global to shared memory that needs no register, in bytes for each lane.
  int async_copy_bytes = 0;
  bool copies_by_wave = false;  // to one address for the wave, and waits count instructions

  int min_shared_kib = 64;  // that a workgroup may take, on any chip that runs this code
  int banks = 32;
  LaneOrder read_order = LaneOrder::kConsecutive;
  bool has_transposing_read = false;  // ds_read_b64_tr_b16

  bool has_few_registers = false;  // for each lane, so other waves must hide a wave's reads
  bool has_preload_table = false;  // tuned preload counts, for the scaled main loop

  constexpr bool operator==(const Target&) const = default;

  // mma.sync, and with it ldmatrix and cp.async.
  [[nodiscard]] WF_HOST_DEVICE constexpr bool has_mma() const { return unit == MatrixUnit::kMma; }

  // Whether both halves of a wave hold the same A and B.
  [[nodiscard]] WF_HOST_DEVICE constexpr bool repeats_operands() const {
    return unit == MatrixUnit::kRdna3Wmma;
  }
};

inline constexpr Target kAmpere = {
    .unit = MatrixUnit::kMma, .async_copy_bytes = 16, .min_shared_kib = 99};

inline constexpr Target kCdna3 = {.unit = MatrixUnit::kMfma,
                                  .wave_size = 64,
                                  .k_fp8 = 32,
                                  .has_fnuz = true,
                                  .async_copy_bytes = 4,
                                  .copies_by_wave = true,
                                  .read_order = LaneOrder::kQuadsOf8};

inline constexpr Target kCdna4 = {.unit = MatrixUnit::kMfma,
                                  .wave_size = 64,
                                  .k_16_bit = 32,
                                  .k_int8 = 64,
                                  .k_fp8 = 128,
                                  .async_copy_bytes = 16,
                                  .copies_by_wave = true,
                                  .min_shared_kib = 160,
                                  .banks = 64,
                                  .read_order = LaneOrder::kQuadsOf16,
                                  .has_transposing_read = true,
                                  .has_preload_table = true};

inline constexpr Target kRdna3 = {.unit = MatrixUnit::kRdna3Wmma,
                                  .k_int8 = 16,
                                  .has_dot2 = true,
                                  .read_order = LaneOrder::kQuadsOf8,
                                  .has_few_registers = true};

inline constexpr Target kRdna4 = {.unit = MatrixUnit::kRdna4Wmma,
                                  .k_int8 = 16,
                                  .k_fp8 = 16,
                                  .has_dot2 = true,
                                  .has_few_registers = true};

// The simulator compiles the portable kernels for each.
inline constexpr Target kTargets[] = {kAmpere, kCdna3, kCdna4, kRdna3, kRdna4};

}  // namespace wavefit
