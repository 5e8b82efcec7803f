#include "backends/hip/code_objects.h"

#include <algorithm>
#include <memory>

#include "backends/embed.h"
#include "backends/lazy.h"
#include "core/error.h"

// Systems have libzstd, but seldom its header.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" size_t ZSTD_decompress(void* out, size_t capacity, const void* from, size_t bytes);

// The build writes this list.
#define WF_CODE_OBJECT(symbol, module, target, path, compressed_bytes, bytes) WF_EMBED(symbol, path)
#include "hip_code_objects.inc"
#undef WF_CODE_OBJECT

namespace wavefit::hip {
namespace {

struct CodeObject {
  std::string_view module;
  std::string_view target;
  const unsigned char* compressed;
  size_t compressed_bytes;
  size_t bytes;
};

constexpr CodeObject kCodeObjects[] = {
#define WF_CODE_OBJECT(symbol, module, target, path, compressed_bytes, bytes) \
  {#module, target, symbol, compressed_bytes, bytes},
#include "hip_code_objects.inc"
#undef WF_CODE_OBJECT
};

const CodeObject* find(std::string_view module, std::string_view target) {
  return std::ranges::find_if(kCodeObjects, [&](const CodeObject& object) {
    return object.module == module && object.target == target;
  });
}

const unsigned char* decompress(const CodeObject& object) {
  auto image = std::make_unique<unsigned char[]>(object.bytes);
  if (ZSTD_decompress(image.get(), object.bytes, object.compressed, object.compressed_bytes) !=
      object.bytes)
    fail(WAVEFIT_INTERNAL_ERROR, "the code of ", object.module, " for ", object.target,
         " is damaged");
  return image.release();
}

}  // namespace

bool is_built(std::string_view target) {
  return std::ranges::count(kCodeObjects, target, &CodeObject::target) > 0;
}

bool is_built(std::string_view module, std::string_view target) {
  return find(module, target) != std::end(kCodeObjects);
}

std::span<const unsigned char> image_of(std::string_view module, std::string_view target) {
  const CodeObject* object = find(module, target);
  if (object == std::end(kCodeObjects))
    fail(WAVEFIT_INTERNAL_ERROR, "this build has no ", module, " for ", target);
  // The runtime may read an image long after loading it.
  static auto* const images = new LazyTable<const unsigned char*>(std::ssize(kCodeObjects));
  const auto index = static_cast<int>(object - kCodeObjects);
  return {images->get(index, [&] { return decompress(*object); }), object->bytes};
}

}  // namespace wavefit::hip
