# Run with -P. Compresses the code object IMAGE, and writes its line for code_objects.cpp.
file(ARCHIVE_CREATE OUTPUT "${IMAGE}.zst" PATHS "${IMAGE}" FORMAT raw COMPRESSION Zstd COMPRESSION_LEVEL 9)
file(SIZE "${IMAGE}" bytes)
file(SIZE "${IMAGE}.zst" compressed_bytes)
string(MAKE_C_IDENTIFIER "hip_${MODULE}_${AMD_TARGET}" symbol)
file(WRITE "${IMAGE}.h"
     "WF_CODE_OBJECT(${symbol}, ${MODULE}, \"${AMD_TARGET}\", \"${IMAGE}.zst\", ${compressed_bytes}, ${bytes})\n")
