# Compiles the kernel modules with nvcc and embeds them. Host code never sees nvcc or its runtime.

find_program(WAVEFIT_NVCC NAMES $ENV{CUDACXX} nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH
             PATHS /usr/local/cuda PATH_SUFFIXES bin)
set(WAVEFIT_CUDA_ARCHS "" CACHE STRING "Such as 80;90. Empty means this machine's cards, or else all")
wavefit_find_nvidia_cards(WAVEFIT_CUDA_CARDS)
wavefit_choose_targets(WAVEFIT_CUDA_ARCHS "${WAVEFIT_CUDA_CARDS}" "80;89;90;100;120")

set(WAVEFIT_OLDEST_NVCC 12.8)
set(WAVEFIT_NVCC_FLAGS -std=c++20 "-I${PROJECT_SOURCE_DIR}/src" -ccbin "${CMAKE_CXX_COMPILER}")

# Sets `result` to what keeps the CUDA back end from being built, or to nothing.
function(wavefit_cuda_obstacle result)
  set(${result} "" PARENT_SCOPE)
  if(NOT WAVEFIT_NVCC)
    set(${result} "nvcc was not found" PARENT_SCOPE)
    return()
  endif()
  execute_process(COMMAND "${WAVEFIT_NVCC}" --version OUTPUT_VARIABLE banner)
  string(REGEX MATCH "release ([0-9.]+)" _ "${banner}")
  if(NOT CMAKE_MATCH_1 VERSION_GREATER_EQUAL WAVEFIT_OLDEST_NVCC)
    set(${result} "${WAVEFIT_NVCC} is release ${CMAKE_MATCH_1}, older than ${WAVEFIT_OLDEST_NVCC}" PARENT_SCOPE)
    return()
  endif()
  set(WAVEFIT_NVCC_RELEASE ${CMAKE_MATCH_1} PARENT_SCOPE)

  # This shows whether nvcc accepts the host compiler, and where its own cuda.h is.
  file(WRITE "${PROJECT_BINARY_DIR}/probe.cu" "#include <cuda.h>\n")
  execute_process(COMMAND "${WAVEFIT_NVCC}" ${WAVEFIT_NVCC_FLAGS} -arch=sm_80 -M "${PROJECT_BINARY_DIR}/probe.cu"
                  RESULT_VARIABLE failed OUTPUT_VARIABLE headers ERROR_VARIABLE complaint)
  if(failed)
    string(REGEX MATCH "(error|fatal)[^\n]*" complaint "${complaint}")
    set(${result} "${WAVEFIT_NVCC} does not work with ${CMAKE_CXX_COMPILER} (${complaint}); set CXX or CUDACXX"
        PARENT_SCOPE)
    return()
  endif()
  string(REGEX MATCH "\n *([^\n]*)/cuda\\.h" _ "${headers}")
  string(REPLACE "\\ " " " folder "${CMAKE_MATCH_1}")
  set(WAVEFIT_CUDA_INCLUDE "${folder}" PARENT_SCOPE)
endfunction()

# Sets `result` to nvcc's flags for a module's targets. There are none if no target can run it.
function(wavefit_cuda_targets result module)
  list(TRANSFORM WAVEFIT_CUDA_ARCHS PREPEND sm_ OUTPUT_VARIABLE targets)
  wavefit_targets_of(targets ${module} ${targets})
  list(TRANSFORM targets REPLACE "sm_(.+)" "-gencode=arch=compute_\\1,code=sm_\\1" OUTPUT_VARIABLE flags)
  if(WAVEFIT_NEEDS_${module} STREQUAL wgmma)
    list(TRANSFORM flags REPLACE "_90" "_90a")
  else()  # later chips compile the PTX when they load it
    list(TRANSFORM flags REPLACE "code=sm_90$" "code=[sm_90,compute_90]")
  endif()
  set(${result} ${flags} PARENT_SCOPE)
endfunction()

function(wavefit_add_cuda target)
  if(NOT WAVEFIT_CUDA_ARCHS MATCHES "^((8[0-9]|90|1[0-9][0-9])(;|$))+$")
    message(FATAL_ERROR "wavefit: WAVEFIT_CUDA_ARCHS is '${WAVEFIT_CUDA_ARCHS}', but must be like 80;90")
  endif()
  message(STATUS "wavefit: NVIDIA architectures: ${WAVEFIT_CUDA_ARCHS}")
  set(flags ${WAVEFIT_NVCC_FLAGS} -O3 --fmad=false -Xfatbin=-compress-all)
  # Release 12.8 keeps two registers of one kernel on the stack, outside its main loop.
  if(WAVEFIT_NVCC_RELEASE VERSION_GREATER_EQUAL 13)
    list(APPEND flags -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
  endif()
  if(WAVEFIT_STRICT)
    list(APPEND flags --Werror=all-warnings -Xptxas=--warning-as-error)
  endif()

  set(folder "${PROJECT_BINARY_DIR}/cuda")
  set(listing "")
  foreach(module IN LISTS WAVEFIT_MODULES)
    set(source "${WAVEFIT_MODULE_FOLDER}/${module}.cu")
    wavefit_cuda_targets(targets ${module})
    if(NOT targets)
      continue()
    endif()
    set(own_flags ${flags})
    # Only sm_80 and sm_90 are held to no spills, and sm_90 emulates FP8's mma.sync with more
    # registers. A test checks that module on sm_89.
    if(WAVEFIT_NEEDS_${module} STREQUAL fp8_mma OR targets MATCHES "compute_(8[1-9]|1[0-9][0-9])")
      list(FILTER own_flags EXCLUDE REGEX "^-Xptxas")
      list(APPEND own_flags -Xptxas=--disable-warnings)
    endif()
    set(image "${folder}/${module}.fatbin")
    add_custom_command(
      OUTPUT "${image}"
      COMMAND bash "${PROJECT_SOURCE_DIR}/cmake/run_nvcc" "${WAVEFIT_NVCC}" ${own_flags} ${targets}
              -fatbin "${source}" -o "${image}" -MD -MF "${image}.d"
      DEPENDS "${source}"
      DEPFILE "${image}.d"
      COMMENT "Compiling CUDA module ${module}"
      VERBATIM)
    string(APPEND listing "WF_FATBIN(${module}, \"${WAVEFIT_NEEDS_${module}}\", \"${image}\")\n")
    list(APPEND images "${image}")
  endforeach()
  file(CONFIGURE OUTPUT "${folder}/cuda_fatbins.inc" CONTENT "${listing}")

  string(REPLACE ";" "," archs "${WAVEFIT_CUDA_ARCHS}")
  target_sources(${target} PRIVATE src/backends/cuda/device.cpp src/backends/cuda/driver.cpp ${images})
  set_source_files_properties(src/backends/cuda/device.cpp PROPERTIES
    OBJECT_DEPENDS "${images}" COMPILE_DEFINITIONS "WF_CUDA_ARCHS=${archs}" INCLUDE_DIRECTORIES "${folder}")
  target_include_directories(${target} SYSTEM PUBLIC "${WAVEFIT_CUDA_INCLUDE}")
endfunction()
