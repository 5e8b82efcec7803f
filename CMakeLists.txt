cmake_minimum_required(VERSION 3.22)
file(STRINGS include/wavefit/wavefit.h version REGEX "^#define WAVEFIT_VERSION_")
list(TRANSFORM version REPLACE ".* " "")
list(JOIN version . version)
project(wavefit VERSION ${version} LANGUAGES CXX)

option(WAVEFIT_STRICT "Fail on any warning, and on any register spill" OFF)
option(WAVEFIT_TESTS "Build the programs that tests/native holds" OFF)
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(PROJECT_IS_TOP_LEVEL)
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
endif()

include(GNUInstallDirs)
include(cmake/Cards.cmake)
include(cmake/Modules.cmake)
include(cmake/Cuda.cmake)
include(cmake/Hip.cmake)
include(cmake/Simulator.cmake)
include(cmake/Tuning.cmake)

file(GLOB sources CONFIGURE_DEPENDS src/backends/*.cpp src/backends/cpu/*.cpp)
file(GLOB_RECURSE others CONFIGURE_DEPENDS
     src/api/*.cpp src/arch/*.cpp src/formats/*.cpp src/ops/*.cpp src/tuning/*.cpp)
list(FILTER sources EXCLUDE REGEX "simd_loops.cpp$")

# The native tests link these objects too, to reach what the library hides.
add_library(wavefit_objects OBJECT ${sources} ${others} "${WAVEFIT_MODULE_FOLDER}/table.cpp")
target_include_directories(wavefit_objects PUBLIC src include)
target_compile_definitions(wavefit_objects PRIVATE WF_VERSION="${PROJECT_VERSION}")
# Fusing a product into a sum would change the bits of a decoded scale.
target_compile_options(wavefit_objects PUBLIC -ffp-contract=off -Wall -Wextra -Wshadow
  -fstack-clash-protection $<$<BOOL:${WAVEFIT_STRICT}>:-Werror>)
# A parent project may have no build type, and the CPU back end is useless without optimisation.
target_compile_options(wavefit_objects PRIVATE $<$<CONFIG:>:-O3>)
wavefit_add_tuning_tables()
find_package(Threads REQUIRED)
target_link_libraries(wavefit_objects PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(wavefit_objects PUBLIC OpenMP::OpenMP_CXX)
else()
  message(WARNING "wavefit: OpenMP was not found, so the CPU back end will use one thread")
  target_compile_options(wavefit_objects PRIVATE -Wno-unknown-pragmas)
endif()

find_path(WAVEFIT_HIGHWAY_INCLUDE hwy/detect_compiler_arch.h)
if(WAVEFIT_HIGHWAY_INCLUDE)
  target_sources(wavefit_objects PRIVATE src/backends/cpu/simd_loops.cpp)
  target_include_directories(wavefit_objects SYSTEM PRIVATE "${WAVEFIT_HIGHWAY_INCLUDE}")
  target_compile_definitions(wavefit_objects PRIVATE WF_HAVE_HIGHWAY)
else()
  message(WARNING "wavefit: Highway (libhwy-dev) was not found, so the CPU back end will be slower")
endif()

# Adds a back end if WAVEFIT_<NAME> and its tools allow, or else a stand-in that says it is absent.
# Sets WAVEFIT_HAVE_<NAME>.
function(wavefit_back_end name folder remedy)
  string(TOUPPER ${name} upper)
  set(WAVEFIT_${upper} AUTO CACHE STRING "Build this back end: ON, OFF or AUTO")
  set(cards "${WAVEFIT_${upper}_CARDS}")
  if(NOT WAVEFIT_${upper})
    set(obstacle "WAVEFIT_${upper} is off")
  elseif(WAVEFIT_${upper} STREQUAL "AUTO" AND NOT cards AND NOT name STREQUAL simulator
         AND (WAVEFIT_CUDA_CARDS OR WAVEFIT_HIP_CARDS))
    set(obstacle "this machine's cards are of the other vendor")
  else()
    cmake_language(CALL wavefit_${name}_obstacle obstacle)
    if(obstacle AND NOT WAVEFIT_${upper} STREQUAL "AUTO")
      message(FATAL_ERROR "wavefit: WAVEFIT_${upper} is on, but ${obstacle}. ${remedy}")
    elseif(obstacle AND cards AND NOT WAVEFIT_HAVE_CUDA)  # beside NVIDIA's, AMD's is mostly integrated
      message(FATAL_ERROR "wavefit: this machine has a GPU (${cards}), but ${obstacle}. ${remedy} To build "
                          "without the GPU, set CMAKE_ARGS=-DWAVEFIT_${upper}=OFF for pip, or pass that flag to cmake.")
    endif()
  endif()
  if(obstacle)
    message(STATUS "wavefit: building without the ${name} back end, because ${obstacle}")
    target_sources(wavefit_objects PRIVATE src/backends/${folder}/absent.cpp)
  else()
    message(STATUS "wavefit: building the ${name} back end")
    cmake_language(CALL wavefit_add_${name} wavefit_objects)
    set(WAVEFIT_HAVE_${upper} ON PARENT_SCOPE)
  endif()
endfunction()

wavefit_back_end(cuda cuda "Install the CUDA toolkit, ${WAVEFIT_OLDEST_NVCC} or later, and put nvcc on PATH or set CUDACXX.")
wavefit_back_end(hip hip "Install clang 22 with lld (clang-22 and lld-22) or ROCm 7, and libzstd.")
wavefit_back_end(simulator sim "Install it.")

add_library(wavefit SHARED)
add_library(wavefit::wavefit ALIAS wavefit)
target_link_libraries(wavefit PRIVATE $<BUILD_INTERFACE:wavefit_objects>)
target_include_directories(wavefit INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# The C interface only grows, so this rises only if a program must be compiled again.
set_target_properties(wavefit PROPERTIES SOVERSION 0)
target_link_options(wavefit PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map"
  LINKER:--no-undefined LINKER:-z,noexecstack)

# For wavefit.hpp. The C header asks for no standard.
add_library(wavefit_cpp INTERFACE)
add_library(wavefit::cpp ALIAS wavefit_cpp)
set_target_properties(wavefit_cpp PROPERTIES EXPORT_NAME cpp)
target_link_libraries(wavefit_cpp INTERFACE wavefit)
target_compile_features(wavefit_cpp INTERFACE cxx_std_20)

if(WAVEFIT_TESTS)
  add_subdirectory(tests/native)
endif()
include(cmake/Torch.cmake)
include(cmake/Install.cmake)
