# A project of its own, as yours would be:
#   cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH="$(wavefit info --cmake-prefix)"
cmake_minimum_required(VERSION 3.22)
project(wavefit_examples LANGUAGES C CXX)

find_package(wavefit 0.1 REQUIRED)
find_package(CUDAToolkit QUIET)  # only to allocate and copy device memory
find_package(nlohmann_json QUIET)  # only to read a safetensors header

set(programs multiply_c operations_cpp)
add_executable(multiply_c multiply.c)
add_executable(operations_cpp operations.cpp)
target_link_libraries(multiply_c PRIVATE wavefit::wavefit m)
target_link_libraries(operations_cpp PRIVATE wavefit::cpp)
if(nlohmann_json_FOUND)
  foreach(name mlp gptq)
    add_executable(${name}_cpp ${name}.cpp)
    target_link_libraries(${name}_cpp PRIVATE wavefit::cpp nlohmann_json::nlohmann_json)
    list(APPEND programs ${name}_cpp)
  endforeach()
endif()
foreach(program IN LISTS programs)
  target_compile_options(${program} PRIVATE -Wall -Wextra -Wpedantic)
  if(CUDAToolkit_FOUND)
    target_link_libraries(${program} PRIVATE CUDA::cudart_static)
    target_compile_definitions(${program} PRIVATE HAVE_CUDA)
  endif()
endforeach()
