# A project of its own, as yours would be:
#   cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH="$(wavefit info --cmake-prefix)"
cmake_minimum_required(VERSION 3.22)
project(wavefit_examples LANGUAGES C CXX)

find_package(wavefit 0.1 REQUIRED)
find_package(CUDAToolkit QUIET)  # only to allocate and copy device memory

add_executable(multiply_c multiply.c)
add_executable(operations_cpp operations.cpp)
target_link_libraries(multiply_c PRIVATE wavefit::wavefit m)
target_link_libraries(operations_cpp PRIVATE wavefit::cpp)
foreach(program multiply_c operations_cpp)
  target_compile_options(${program} PRIVATE -Wall -Wextra -Wpedantic)
  if(CUDAToolkit_FOUND)
    target_link_libraries(${program} PRIVATE CUDA::cudart_static)
    target_compile_definitions(${program} PRIVATE HAVE_CUDA)
  endif()
endforeach()
