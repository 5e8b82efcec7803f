#include "api/boundary.h"
#include "ops/matmul/portable/plan.h"
#include "ops/matmul/portable/tile_drawing.h"

using namespace wavefit;

wavefit_status wavefit_draw_tiles(const char* kernel, const char* arch, int32_t swapped,
                                  const char** text) {
  return guarded([&] {
    thread_local std::string drawing;
    const char*& result = required(text, "text");
    const PortableShape shape =
        portable_shape_of(&required(kernel, "kernel"), find_arch(&required(arch, "arch"), "arch"));
    drawing = draw_tile("a", swapped != 0 ? shape.right() : shape.left()) + "\n" +
              draw_tile("b", swapped != 0 ? shape.left() : shape.right());
    result = drawing.c_str();
  });
}
