# Writes a source file for each module of src/ops/modules.cmake, and the table of all their kernels.

# The targets that have each feature. The simulator runs all but sm_90.
set(WAVEFIT_HAS_wgmma "^sm_90$")
set(WAVEFIT_HAS_nvidia "^sm_|simulator")
set(WAVEFIT_HAS_fp8_mma "^sm_(89|90|12.)$|simulator")
set(WAVEFIT_HAS_amd "^gfx|simulator")
set(WAVEFIT_HAS_mfma "^gfx9|simulator")
set(WAVEFIT_HAS_padding "^gfx950$|simulator")
set(WAVEFIT_HAS_wide_tiles "^sm_|^gfx9|simulator")  # RDNA has too few registers
set(WAVEFIT_HAS_preloads "^gfx950$|simulator")
set(WAVEFIT_HAS_ ".")

set(WAVEFIT_MODULE_FOLDER "${PROJECT_BINARY_DIR}/modules")

macro(wavefit_module name folder list)
  cmake_parse_arguments(module "" NEEDS "" ${ARGN})
  list(TRANSFORM module_UNPARSED_ARGUMENTS REPLACE ".+" "#include \"ops/${folder}/device/\\0\"\n")
  string(JOIN "" includes ${module_UNPARSED_ARGUMENTS} "#include \"ops/${folder}/${list}\"\n")
  file(CONFIGURE OUTPUT "${WAVEFIT_MODULE_FOLDER}/${name}.cu"
       CONTENT "${includes}namespace wavefit {\nWF_KERNELS_${name}(WF_INSTANTIATE)\n}\n")
  list(APPEND WAVEFIT_MODULES ${name})
  set(WAVEFIT_NEEDS_${name} "${module_NEEDS}")
  string(APPEND lists "#include \"ops/${folder}/${list}\"\n")
  string(APPEND entries "#define WF_ENTRY(name, ...) {#name, \"${name}\"},\n"
                        "WF_KERNELS_${name}(WF_ENTRY)\n#undef WF_ENTRY\n")
endmacro()

set(WAVEFIT_MODULES "")
set(lists "")
set(entries "")
include(src/ops/modules.cmake)
file(CONFIGURE OUTPUT "${WAVEFIT_MODULE_FOLDER}/table.cpp" CONTENT [[
#include "backends/kernel_table.h"
@lists@
std::span<const wavefit::KernelEntry> wavefit::kernel_table() {
  static constexpr KernelEntry kTable[] = {
@entries@  };
  return kTable;
}
]] @ONLY)

# Sets `result` to those of the targets after `module` that can run it.
function(wavefit_targets_of result module)
  set(targets ${ARGN})
  list(FILTER targets INCLUDE REGEX "${WAVEFIT_HAS_${WAVEFIT_NEEDS_${module}}}")
  set(${result} ${targets} PARENT_SCOPE)
endfunction()
