# The native PyTorch operators, which only the Python package loads. They need no PyTorch to build.
if(NOT PROJECT_IS_TOP_LEVEL)
  return()
endif()

file(GLOB torch_sources CONFIGURE_DEPENDS bindings/torch/*.cpp)
add_library(wavefit_torch MODULE ${torch_sources})
target_link_libraries(wavefit_torch PRIVATE wavefit ${CMAKE_DL_LIBS})
target_compile_options(wavefit_torch PRIVATE -Wall -Wextra -Wshadow -fstack-clash-protection
  $<$<BOOL:${WAVEFIT_STRICT}>:-Werror>)
target_link_options(wavefit_torch PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map"
  LINKER:--no-undefined LINKER:-z,noexecstack)
if(SKBUILD)
  set_target_properties(wavefit_torch PROPERTIES INSTALL_RPATH "$ORIGIN")
  install(TARGETS wavefit_torch LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}")
endif()
