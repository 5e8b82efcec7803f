# Compiles the kernel modules for AMD's GPUs and embeds them. This needs clang and lld, not ROCm.

find_program(WAVEFIT_CLANG NAMES clang++-22 clang++-23 amdclang++ clang++ HINTS ENV ROCM_PATH
             PATHS /opt/rocm PATH_SUFFIXES bin llvm/bin)
find_library(WAVEFIT_ZSTD NAMES libzstd.so.1 zstd)

set(WAVEFIT_ALL_HIP_TARGETS gfx942 gfx950 gfx1100 gfx1201 gfx11-generic gfx12-generic)
set(WAVEFIT_HIP_TARGETS "" CACHE STRING "Such as gfx942;gfx950. Empty means this machine's cards, or else all")
wavefit_find_amd_cards(WAVEFIT_HIP_CARDS ${WAVEFIT_ALL_HIP_TARGETS})
wavefit_choose_targets(WAVEFIT_HIP_TARGETS "${WAVEFIT_HIP_CARDS}" "${WAVEFIT_ALL_HIP_TARGETS}")
set(WAVEFIT_HIP_FLAGS -x hip -std=c++20 -O3 -ffp-contract=off -nogpuinc -nogpulib
    --offload-device-only --no-gpu-bundle-output -Wall -Wextra -Wno-cuda-compat "-I${PROJECT_SOURCE_DIR}/src")

# Sets `result` to what keeps the HIP back end from being built, or to nothing.
function(wavefit_hip_obstacle result)
  set(${result} "" PARENT_SCOPE)
  if(NOT WAVEFIT_CLANG)
    set(${result} "clang was not found" PARENT_SCOPE)
    return()
  endif()
  if(NOT WAVEFIT_ZSTD)
    set(${result} "libzstd was not found" PARENT_SCOPE)
    return()
  endif()
  execute_process(COMMAND "${WAVEFIT_CLANG}" ${WAVEFIT_HIP_FLAGS} --offload-arch=gfx950
                          "${WAVEFIT_MODULE_FOLDER}/read.cu" -o "${PROJECT_BINARY_DIR}/probe.hsaco"
                  RESULT_VARIABLE failed OUTPUT_QUIET ERROR_QUIET)
  if(failed)
    set(${result} "${WAVEFIT_CLANG} cannot build for gfx950; clang 22 with lld can" PARENT_SCOPE)
  endif()
endfunction()

function(wavefit_compile_for_amd source target image)
  # Version 5 loads on every ROCm 6, but has no generic targets.
  set(version 5)
  if(target MATCHES generic)
    set(version 6)
  endif()
  # The driver drops -MD in this mode, so the compiler proper is asked.
  set(depend -Xclang -dependency-file -Xclang "${image}.d" -Xclang -MT -Xclang "${image}")
  add_custom_command(
    OUTPUT "${image}"
    COMMAND "${WAVEFIT_CLANG}" ${WAVEFIT_HIP_FLAGS} $<$<BOOL:${WAVEFIT_STRICT}>:-Werror> --offload-arch=${target}
            -mcode-object-version=${version} ${depend} "${source}" -o "${image}"
    DEPENDS "${source}"
    DEPFILE "${image}.d"
    COMMAND_EXPAND_LISTS VERBATIM)
endfunction()

function(wavefit_add_hip library)
  set(unknown ${WAVEFIT_HIP_TARGETS})
  list(REMOVE_ITEM unknown ${WAVEFIT_ALL_HIP_TARGETS})
  if(unknown OR NOT WAVEFIT_HIP_TARGETS)
    message(FATAL_ERROR "wavefit: WAVEFIT_HIP_TARGETS is '${WAVEFIT_HIP_TARGETS}', "
                        "but must be some of ${WAVEFIT_ALL_HIP_TARGETS}")
  endif()
  message(STATUS "wavefit: AMD targets: ${WAVEFIT_HIP_TARGETS}")
  set(folder "${PROJECT_BINARY_DIR}/hip")
  set(compress "${PROJECT_SOURCE_DIR}/cmake/compress_code_object.cmake")
  set(listing "")
  foreach(module IN LISTS WAVEFIT_MODULES)
    wavefit_targets_of(targets ${module} ${WAVEFIT_HIP_TARGETS})
    foreach(target IN LISTS targets)
      set(image "${folder}/${module}.${target}.hsaco")
      wavefit_compile_for_amd("${WAVEFIT_MODULE_FOLDER}/${module}.cu" ${target} "${image}")
      add_custom_command(
        OUTPUT "${image}.zst" "${image}.h"
        COMMAND "${CMAKE_COMMAND}" "-DIMAGE=${image}" -DMODULE=${module} -DAMD_TARGET=${target} -P "${compress}"
        DEPENDS "${image}" "${compress}"
        VERBATIM)
      string(APPEND listing "#include \"${image}.h\"\n")
      list(APPEND images "${image}.zst")
    endforeach()
  endforeach()
  file(CONFIGURE OUTPUT "${folder}/hip_code_objects.inc" CONTENT "${listing}")

  target_sources(${library} PRIVATE src/backends/hip/code_objects.cpp src/backends/hip/device.cpp
                 src/backends/hip/runtime.cpp ${images})
  set_source_files_properties(src/backends/hip/code_objects.cpp PROPERTIES OBJECT_DEPENDS "${images}")
  target_link_libraries(${library} PUBLIC "${WAVEFIT_ZSTD}")
  target_include_directories(${library} PRIVATE "${folder}")
endfunction()
