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
  foreach(target IN LISTS WAVEFIT_HIP_TARGETS)
    set(image "${CMAKE_CURRENT_BINARY_DIR}/amd_instructions.${target}.hsaco")
    wavefit_compile_for_amd("${CMAKE_CURRENT_SOURCE_DIR}/amd_instructions.cu" ${target} "${image}")
    list(APPEND images "${image}")
  endforeach()
  set(image "${CMAKE_CURRENT_BINARY_DIR}/lds_layouts.gfx950.hsaco")
  wavefit_compile_for_amd("${CMAKE_CURRENT_SOURCE_DIR}/lds_layouts.cu" gfx950 "${image}")
  list(APPEND images "${image}")
endif()

if(WAVEFIT_HAVE_CUDA)
  add_library(listing_cuda SHARED listing_cuda.cpp)
  set_target_properties(listing_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
  target_include_directories(listing_cuda PRIVATE $<TARGET_PROPERTY:wavefit_objects,INTERFACE_INCLUDE_DIRECTORIES>)
  add_custom_command(
    OUTPUT banks.fatbin
    COMMAND "${WAVEFIT_NVCC}" ${WAVEFIT_NVCC_FLAGS}
            -arch=sm_80 -fatbin "${CMAKE_CURRENT_SOURCE_DIR}/banks.cu" -o banks.fatbin
    DEPENDS banks.cu "${PROJECT_SOURCE_DIR}/src/isa/nvidia.h"
    VERBATIM)
  list(APPEND images banks.fatbin)
endif()

add_custom_target(probe_images ALL DEPENDS ${images})
