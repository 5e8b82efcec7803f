# Finds this machine's GPUs, so that a default build is for them alone. A card that wavefit has no
# kernels for does not count.

set(WAVEFIT_KFD_NODES /sys/class/kfd/kfd/topology/nodes CACHE PATH "Where AMD's driver describes its GPUs")
find_program(WAVEFIT_NVIDIA_SMI nvidia-smi PATHS /usr/lib/wsl/lib)

# Sets `result` to their architectures, such as 90.
function(wavefit_find_nvidia_cards result)
  execute_process(COMMAND "${WAVEFIT_NVIDIA_SMI}" --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE listing ERROR_QUIET TIMEOUT 60)
  string(REGEX REPLACE "\\.|\r" "" listing "${listing}")
  string(REPLACE "\n" ";" cards "${listing}")
  list(FILTER cards INCLUDE REGEX "^(8[0-9]|90|1[0-9][0-9])$")
  list(REMOVE_DUPLICATES cards)
  set(${result} "${cards}" PARENT_SCOPE)
endfunction()

# Sets `result` to those of the targets after it that they run.
function(wavefit_find_amd_cards result)
  set(cards "")
  file(GLOB nodes "${WAVEFIT_KFD_NODES}/*/properties")
  foreach(node IN LISTS nodes)
    # In a container, the nodes of cards that were not passed in cannot be read.
    execute_process(COMMAND "${CMAKE_COMMAND}" -E cat "${node}" OUTPUT_VARIABLE properties ERROR_QUIET)
    if(NOT properties MATCHES "gfx_target_version ([0-9]+)0([0-9])0([0-9])")  # 90402 is gfx942
      continue()
    endif()
    foreach(target gfx${CMAKE_MATCH_1}${CMAKE_MATCH_2}${CMAKE_MATCH_3} gfx${CMAKE_MATCH_1}-generic)
      if(target IN_LIST ARGN)
        list(APPEND cards ${target})
        break()
      endif()
    endforeach()
  endforeach()
  list(REMOVE_DUPLICATES cards)
  set(${result} "${cards}" PARENT_SCOPE)
endfunction()

# Leaves the cache entry empty, so that a later run looks at the cards again.
macro(wavefit_choose_targets variable cards all)
  if(NOT ${variable})
    set(${variable} "${cards}")
  endif()
  if(NOT ${variable})
    set(${variable} "${all}")
  endif()
endmacro()
