// What shows a plan's kernel in detail.
#include "api/boundary.h"
#include "backends/hip/hip.h"
#include "ops/matmul/portable/plan.h"
#include "ops/matmul/portable/tile_drawing.h"

using namespace wavefit;

wavefit_status wavefit_draw_tiles(const char* kernel, const char* arch, int32_t swap_ab,
                                  const char** text) {
  return guarded([&] {
    thread_local std::string drawing;
    const char*& result = required(text, "text");
    const PortableShape shape =
        portable_shape_of(&required(kernel, "kernel"), find_arch(&required(arch, "arch"), "arch"));
    drawing = draw_tile("a", swap_ab != 0 ? shape.mma_b() : shape.mma_a()) + "\n" +
              draw_tile("b", swap_ab != 0 ? shape.mma_a() : shape.mma_b());
    result = drawing.c_str();
  });
}

wavefit_status wavefit_code_object(const char* kernel, const char* arch, const void** image,
                                   size_t* bytes) {
  return guarded([&] {
    const void*& start = required(image, "image");
    size_t& size = required(bytes, "bytes");
    const Arch& found = find_arch(&required(arch, "arch"), "arch");
    if (found.device_type() != WAVEFIT_HIP) refuse("arch is ", found.name, ", but must be AMD's");
    const auto code = hip::code_object(&required(kernel, "kernel"), found.name);
    start = code.data();
    size = code.size();
  });
}
