# A parent project gets only the library that its programs load, unless it asks for the rest.
option(WAVEFIT_INSTALL "Install the headers and the CMake and pkg-config files" ${PROJECT_IS_TOP_LEVEL})

install(TARGETS wavefit wavefit_cpp EXPORT wavefitTargets LIBRARY NAMELINK_SKIP)
if(NOT WAVEFIT_INSTALL)
  return()
endif()

if(SKBUILD)
  # A wheel has no symbolic links, so this is a linker script.
  file(CONFIGURE OUTPUT wheel/libwavefit.so CONTENT "INPUT(libwavefit.so.0)\n")
  install(FILES "${PROJECT_BINARY_DIR}/wheel/libwavefit.so" TYPE LIB)
  # A machine with no compiler may lack libgomp. It keeps its name, so that a process which also has
  # PyTorch's copy loads only one, with one pool of threads.
  if(OpenMP_gomp_LIBRARY)
    file(REAL_PATH "${OpenMP_gomp_LIBRARY}" libgomp)
    install(FILES "${libgomp}" TYPE LIB RENAME libgomp.so.1)
    set_target_properties(wavefit PROPERTIES INSTALL_RPATH "$ORIGIN")
  endif()
else()
  install(TARGETS wavefit LIBRARY NAMELINK_ONLY)
endif()
install(DIRECTORY include/wavefit TYPE INCLUDE)

include(CMakePackageConfigHelpers)
set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/wavefit")
write_basic_package_version_file(wavefitConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT wavefitTargets NAMESPACE wavefit:: DESTINATION "${package_folder}" FILE wavefitConfig.cmake)
install(FILES "${PROJECT_BINARY_DIR}/wavefitConfigVersion.cmake" DESTINATION "${package_folder}")

# Its paths are relative, so that the installed tree can move.
file(RELATIVE_PATH headers "${CMAKE_INSTALL_FULL_LIBDIR}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
file(CONFIGURE OUTPUT wavefit.pc @ONLY CONTENT [[
libdir=${pcfiledir}/..
includedir=${libdir}/@headers@

Name: wavefit
Description: GPU kernels for low-precision language models
Version: @PROJECT_VERSION@
Libs: -L${libdir} -lwavefit
Cflags: -I${includedir}
]])
install(FILES "${PROJECT_BINARY_DIR}/wavefit.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
