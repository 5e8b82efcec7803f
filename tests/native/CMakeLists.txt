# Helpers for the Python tests. Nothing here is installed.

add_library(recording_hip SHARED recording_hip.cpp)
set_target_properties(recording_hip PROPERTIES OUTPUT_NAME amdhip64 SOVERSION 7)

if(WAVEFIT_HAVE_SIMULATOR)
  set(kernels amd_instructions.cu banks.cu faults.cu groups.cu lds_layouts.cu)
  set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -O1)
  add_library(probes SHARED run_probe.cpp ${kernels})
  target_link_libraries(probes PRIVATE wavefit_objects)
endif()

if(WAVEFIT_HAVE_HIP)
  foreach(target gfx942 gfx950 gfx1100 gfx1201)
    set(image "${CMAKE_CURRENT_BINARY_DIR}/amd_instructions.${target}.hsaco")
    wavefit_compile_for_amd("${CMAKE_CURRENT_SOURCE_DIR}/amd_instructions.cu" ${target} "${image}")
    list(APPEND images "${image}")
  endforeach()
  set(image "${CMAKE_CURRENT_BINARY_DIR}/lds_layouts.gfx950.hsaco")
  wavefit_compile_for_amd("${CMAKE_CURRENT_SOURCE_DIR}/lds_layouts.cu" gfx950 "${image}")
  list(APPEND images "${image}")
endif()

if(WAVEFIT_HAVE_CUDA)
  add_custom_command(
    OUTPUT banks.fatbin
    COMMAND "${WAVEFIT_NVCC}" -std=c++20 "-I${PROJECT_SOURCE_DIR}/src" -ccbin "${CMAKE_CXX_COMPILER}"
            -arch=sm_80 -fatbin "${CMAKE_CURRENT_SOURCE_DIR}/banks.cu" -o banks.fatbin
    DEPENDS banks.cu "${PROJECT_SOURCE_DIR}/src/isa/nvidia.h"
    VERBATIM)
  list(APPEND images banks.fatbin)
endif()

add_custom_target(probe_images ALL DEPENDS ${images})
