cmake_minimum_required(VERSION 3.22)
project(wavefit VERSION 0.1.0 LANGUAGES CXX)

set(WAVEFIT_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO if nvcc is found")
option(WAVEFIT_STRICT "Fail on any warning, and on any register spill" OFF)
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
include(cmake/Cuda.cmake)

file(GLOB WAVEFIT_MODULES CONFIGURE_DEPENDS src/kernels/modules/*.cu)
file(GLOB sources CONFIGURE_DEPENDS
     src/api/*.cpp src/layout/*.cpp src/plan/*.cpp src/backends/*.cpp src/backends/cpu/*.cpp)
list(FILTER sources EXCLUDE REGEX "simd_loops.cpp$")

add_library(wavefit SHARED ${sources})
add_library(wavefit::wavefit ALIAS wavefit)
set_target_properties(wavefit PROPERTIES
  CXX_STANDARD 20 CXX_STANDARD_REQUIRED ON CXX_EXTENSIONS OFF CXX_SCAN_FOR_MODULES OFF
  CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON EXPORT_COMPILE_COMMANDS ON)
target_include_directories(wavefit PRIVATE src PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(wavefit INTERFACE cxx_std_20)
target_compile_definitions(wavefit PRIVATE WF_VERSION="${PROJECT_VERSION}")
# Fusing a product into a sum would change the bits of a decoded scale.
target_compile_options(wavefit PRIVATE -ffp-contract=off -Wall -Wextra -Wshadow
  $<$<BOOL:${WAVEFIT_STRICT}>:-Werror>)
target_link_options(wavefit PRIVATE
  "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map" LINKER:--no-undefined)
find_package(Threads REQUIRED)
target_link_libraries(wavefit PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(wavefit PRIVATE OpenMP::OpenMP_CXX)
else()
  message(WARNING "wavefit: OpenMP was not found, so the CPU back end will use one thread")
  target_compile_options(wavefit PRIVATE -Wno-unknown-pragmas)
endif()

find_path(WAVEFIT_HIGHWAY_INCLUDE hwy/detect_compiler_arch.h)
if(WAVEFIT_HIGHWAY_INCLUDE)
  target_sources(wavefit PRIVATE src/backends/cpu/simd_loops.cpp)
  target_include_directories(wavefit SYSTEM PRIVATE "${WAVEFIT_HIGHWAY_INCLUDE}")
  target_compile_definitions(wavefit PRIVATE WF_HAVE_HIGHWAY)
else()
  message(WARNING "wavefit: Highway (libhwy-dev) was not found, so the CPU back end will be slower")
endif()

wavefit_cuda_obstacle(obstacle)
if(NOT WAVEFIT_CUDA)
  set(obstacle "WAVEFIT_CUDA is off")
elseif(obstacle AND NOT WAVEFIT_CUDA STREQUAL "AUTO")
  message(FATAL_ERROR "wavefit: WAVEFIT_CUDA is on, but ${obstacle}")
endif()
if(obstacle)
  message(STATUS "wavefit: building without the CUDA back end, because ${obstacle}")
  target_sources(wavefit PRIVATE src/backends/cuda/absent.cpp)
else()
  message(STATUS "wavefit: building the CUDA back end with ${WAVEFIT_NVCC}")
  wavefit_add_cuda(wavefit)
endif()

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/wavefit")
write_basic_package_version_file(wavefitConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS wavefit EXPORT wavefitTargets)
install(DIRECTORY include/wavefit TYPE INCLUDE)
install(EXPORT wavefitTargets NAMESPACE wavefit:: DESTINATION "${package_folder}")
install(FILES cmake/wavefitConfig.cmake "${PROJECT_BINARY_DIR}/wavefitConfigVersion.cmake"
        DESTINATION "${package_folder}")
