# Compiles the kernel modules once more, as host code on the simulated instruction wrappers.

# Sets `result` to what keeps the simulator from being built, or to nothing.
function(wavefit_simulator_obstacle result)
  # The static library, so that a wheel needs no Boost where it is installed.
  find_path(WAVEFIT_BOOST_INCLUDE boost/context/fiber.hpp)
  find_library(WAVEFIT_BOOST_CONTEXT libboost_context.a)
  set(${result} "" PARENT_SCOPE)
  if(NOT WAVEFIT_BOOST_INCLUDE OR NOT WAVEFIT_BOOST_CONTEXT)
    set(${result} "Boost.Context (libboost-context-dev) was not found" PARENT_SCOPE)
  endif()
endfunction()

function(wavefit_add_simulator library)
  file(GLOB sources CONFIGURE_DEPENDS src/backends/sim/*.cpp)
  list(FILTER sources EXCLUDE REGEX "absent.cpp$")
  set(modules "")
  foreach(module IN LISTS WAVEFIT_MODULES)
    wavefit_targets_of(simulated ${module} simulator)
    if(simulated)
      list(APPEND modules "${WAVEFIT_MODULE_FOLDER}/${module}.cu")
    endif()
  endforeach()
  set_source_files_properties(${modules} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -O2)
  # These are compiled for five families, and spend their time in the simulator, not in their own code.
  set(fivefold ${modules})
  list(FILTER fivefold INCLUDE REGEX "(gemm_portable|gemm_scaled|packed_wave|moe_wave)[^/]*$")
  set_source_files_properties(${fivefold} PROPERTIES COMPILE_OPTIONS -Og)
  target_sources(${library} PRIVATE ${sources} ${modules})
  target_include_directories(${library} SYSTEM PUBLIC "${WAVEFIT_BOOST_INCLUDE}")
  target_link_libraries(${library} PUBLIC "${WAVEFIT_BOOST_CONTEXT}")
endfunction()
