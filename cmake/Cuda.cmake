# Compiles the kernel modules with nvcc and embeds them. Host code never sees nvcc or its runtime.

find_program(WAVEFIT_NVCC NAMES $ENV{CUDACXX} nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH
             PATHS /usr/local/cuda PATH_SUFFIXES bin)

# Sets `result` to what keeps the CUDA back end from being built, or to nothing.
function(wavefit_cuda_obstacle result)
  set(${result} "" PARENT_SCOPE)
  if(NOT WAVEFIT_NVCC)
    set(${result} "nvcc was not found" PARENT_SCOPE)
    return()
  endif()
  execute_process(COMMAND "${WAVEFIT_NVCC}" --version OUTPUT_VARIABLE banner)
  string(REGEX MATCH "release ([0-9.]+)" _ "${banner}")
  if(NOT CMAKE_MATCH_1 VERSION_GREATER_EQUAL 12.4)
    set(${result} "${WAVEFIT_NVCC} is release ${CMAKE_MATCH_1}, older than 12.4" PARENT_SCOPE)
  endif()
endfunction()

function(wavefit_add_cuda target)
  file(REAL_PATH "${WAVEFIT_NVCC}" nvcc)
  cmake_path(GET nvcc PARENT_PATH nvcc_bin)
  find_path(WAVEFIT_CUDA_INCLUDE cuda.h HINTS "${nvcc_bin}/../include" REQUIRED)

  set(flags -std=c++20 -O3 --fmad=false "-I${PROJECT_SOURCE_DIR}/src" -ccbin "${CMAKE_CXX_COMPILER}"
            -Xfatbin=-compress-all -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
  if(WAVEFIT_STRICT)
    list(APPEND flags --Werror=all-warnings -Xptxas=--warning-as-error)
  endif()

  set(folder "${PROJECT_BINARY_DIR}/cuda")
  file(MAKE_DIRECTORY "${folder}")
  foreach(source IN LISTS WAVEFIT_MODULES)
    cmake_path(GET source STEM module)
    if(module MATCHES "wgmma")
      set(targets -gencode=arch=compute_90a,code=sm_90a)
    else()
      # Chips after Hopper compile the PTX when they load it.
      set(targets -gencode=arch=compute_80,code=sm_80 "-gencode=arch=compute_90,code=[sm_90,compute_90]")
    endif()
    set(image "${folder}/${module}.fatbin")
    add_custom_command(
      OUTPUT "${image}"
      COMMAND "${WAVEFIT_NVCC}" ${flags} ${targets} -fatbin "${source}" -o "${image}" -MD -MF "${image}.d"
      DEPENDS "${source}"
      DEPFILE "${image}.d"
      COMMENT "Compiling CUDA module ${module}"
      VERBATIM)
    list(APPEND images "${image}")
  endforeach()

  target_sources(${target} PRIVATE src/backends/cuda/device.cpp src/backends/cuda/driver.cpp ${images})
  set_source_files_properties(src/backends/cuda/device.cpp PROPERTIES
    OBJECT_DEPENDS "${images}" COMPILE_DEFINITIONS "WF_CUDA_MODULES=\"${folder}\"")
  target_include_directories(${target} SYSTEM PRIVATE "${WAVEFIT_CUDA_INCLUDE}")
endfunction()
