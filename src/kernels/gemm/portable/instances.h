// The portable main loop's part of kernels/instances.h. In a name, the two letters are the
// contiguous axes of the left and right operands: d for the depth, l for the lines. A planner gets
// "ld" by swapping the operands of "dl".
#pragma once

// clang-format off
#define WF_PORTABLE(X, name, size, left, left_by_lines, right_by_lines, checked) \
  WF_FOR_16_BIT(X, gemm_##name, PortableGemm,                                    \
                PortableVariant{TileSize::size, LeftOperand::left, left_by_lines, right_by_lines, checked})

#define WF_PORTABLE_ALIGNED(X, name, size, left_by_lines, right_by_lines)        \
  WF_PORTABLE(X, name, size, kAligned, left_by_lines, right_by_lines, false)     \
  WF_PORTABLE(X, name##_checked, size, kAligned, left_by_lines, right_by_lines, true)

#define WF_PORTABLE_WIDE_KERNELS(X)                                              \
  WF_PORTABLE_ALIGNED(X, wide_dd, kWide, false, false)                           \
  WF_PORTABLE_ALIGNED(X, wide_dl, kWide, false, true)                            \
  WF_PORTABLE_ALIGNED(X, wide_ll, kWide, true, true)

#define WF_PORTABLE_SQUARE_KERNELS(X)                                            \
  WF_PORTABLE_ALIGNED(X, square_dd, kSquare, false, false)                       \
  WF_PORTABLE_ALIGNED(X, square_dl, kSquare, false, true)                        \
  WF_PORTABLE_ALIGNED(X, square_ll, kSquare, true, true)

#define WF_PORTABLE_NARROW_KERNELS(X)                                            \
  WF_PORTABLE_ALIGNED(X, narrow_dd, kNarrow, false, false)                       \
  WF_PORTABLE_ALIGNED(X, narrow_ld, kNarrow, true, false)                        \
  WF_PORTABLE(X, narrow_dd_realigning, kNarrow, kUnaligned, false, false, true)  \
  WF_PORTABLE(X, narrow_ld_realigning, kNarrow, kUnaligned, true, false, true)

#define WF_PORTABLE_4BIT_KERNELS(X)                                              \
  WF_PORTABLE(X, square_dd_4bit, kSquare, kFourBit, false, false, true)          \
  WF_PORTABLE(X, square_dl_4bit, kSquare, kFourBit, false, true, true)           \
  WF_PORTABLE(X, square_ld_4bit, kSquare, kFourBit, true, false, true)           \
  WF_PORTABLE(X, square_ll_4bit, kSquare, kFourBit, true, true, true)            \
  WF_PORTABLE(X, narrow_dd_4bit, kNarrow, kFourBit, false, false, true)          \
  WF_PORTABLE(X, narrow_ld_4bit, kNarrow, kFourBit, true, false, true)

#define WF_PORTABLE_GEMM_MODULES(Y)                    \
  Y(gemm_portable_wide, WF_PORTABLE_WIDE_KERNELS)      \
  Y(gemm_portable_square, WF_PORTABLE_SQUARE_KERNELS)  \
  Y(gemm_portable_narrow, WF_PORTABLE_NARROW_KERNELS)  \
  Y(gemm_portable_4bit, WF_PORTABLE_4BIT_KERNELS)
// clang-format on
