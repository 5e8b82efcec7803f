// The shipped gfx950 main loop with its wide tile, for each matrix instruction, kWidth, operand
// layout and LDS policy. The planner needs only a few of them.
#include "ops/matmul/portable/device/kernel.h"
#include "probes.h"

namespace wavefit {
namespace {

WF_HOST_DEVICE constexpr PortableShape shape_of(int mfma, int k_width, bool transposed,
                                                SharedPolicy policy) {
  PortableShape shape =
      portable_shape(kCdna4, {TileSize::kWide, OperandA::kAligned, transposed, transposed, false});
  shape.fragment.rows = mfma;
  shape.fragment.k_width = k_width;
  shape.variant.policy = policy;
  return shape;
}

#if defined(__HIP__)
template <PortableShape S>
using OneTile = portable::Gemm<Bf16, S>;
#else
// The input is mma_a and then mma_b, the argument is K, and the output is fp32. With K = 0, the
// output is the bytes of shared memory that the kernel needs.
template <PortableShape S>
struct OneTile {
  using Params = ProbeParams;

  static void run(const Params& p) {
    const int k = p.argument;
    if (k == 0) {
      isa::pdl_wait();
      return isa::store(p.out, S.shared_bytes());
    }
    const auto operand = [&](int first_row, int rows) {
      void* data = const_cast<uint8_t*>(p.in) + 2 * first_row * k;
      return S.variant.a_mn_major ? MatrixStack{data, 0, 1, rows} : MatrixStack{data, 0, k, 1};
    };
    GemmParams params = {};
    Matmul& matmul = params.matmul;
    matmul.mma_a = operand(0, kPortableTileM);
    matmul.mma_b = operand(kPortableTileM, S.tile_n);
    matmul.out = {p.out, 0, S.tile_n, 1};
    matmul.out_type = FloatType::kFp32;
    matmul.m = params.schedule.tile_m = kPortableTileM;
    matmul.n = params.schedule.tile_n = S.tile_n;
    matmul.k = k;
    GemmSchedule& schedule = params.schedule;
    schedule.tiles_m = schedule.tiles_n = schedule.raster_group = schedule.chiplets =
        schedule.whole_tiles = 1;
    portable::Gemm<Bf16, S>::run(params);
  }
};
#endif

}  // namespace

#define WF_LAYOUTS(name, mfma, k_width, policy)                                   \
  WF_DEFINE_KERNEL(name##_k_contiguous,                                           \
                   OneTile<shape_of(mfma, k_width, false, SharedPolicy::policy)>) \
  WF_DEFINE_KERNEL(name##_transposed, OneTile<shape_of(mfma, k_width, true, SharedPolicy::policy)>)
#define WF_VARIANTS(name, policy)        \
  WF_LAYOUTS(name##_16_8, 16, 8, policy) \
  WF_LAYOUTS(name##_16_4, 16, 4, policy) \
  WF_LAYOUTS(name##_32_8, 32, 8, policy) \
  WF_LAYOUTS(name##_32_4, 32, 4, policy)

WF_VARIANTS(padded, kBySize)
WF_VARIANTS(swizzled, kSwizzled)
#if !defined(__HIP__)
WF_LAYOUTS(unordered_16_8, 16, 8, kPaddedAlone)
#endif

}  // namespace wavefit
