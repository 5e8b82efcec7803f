include("${CMAKE_CURRENT_LIST_DIR}/wavefitTargets.cmake")
