# The modules. Each is compiled, embedded and loaded as one, so a change rebuilds only its own.
#
# wavefit_module(NAME FOLDER LIST HEADERS... [NEEDS feature]) compiles the macro WF_KERNELS_<NAME>
# of FOLDER/LIST, whose classes are in FOLDER/device/HEADERS. cmake/Modules.cmake has the features.

wavefit_module(hopper_dense matmul/hopper instances/dense.h kernel.h NEEDS wgmma)
wavefit_module(hopper_realigned matmul/hopper instances/realigned.h kernel.h loader_realigned.h NEEDS wgmma)
wavefit_module(hopper_4bit matmul/hopper instances/4bit.h kernel.h loader_4bit.h NEEDS wgmma)
wavefit_module(hopper_shifted matmul/hopper instances/shifted.h kernel.h loader_shifted.h NEEDS wgmma)
wavefit_module(hopper_packed_int4 matmul/hopper instances/packed.h kernel.h loader_packed.h NEEDS wgmma)
wavefit_module(hopper_packed_int8 matmul/hopper instances/packed.h kernel.h loader_packed.h NEEDS wgmma)
wavefit_module(hopper_packed_fp4 matmul/hopper instances/packed.h kernel.h loader_packed.h NEEDS wgmma)
wavefit_module(hopper_8bit matmul/hopper instances/8bit.h kernel.h loader_scaled.h NEEDS wgmma)
wavefit_module(hopper_small matmul/hopper/small instances.h kernel.h NEEDS wgmma)
wavefit_module(hopper_chained matmul/hopper/small instances.h chained.h NEEDS wgmma)
wavefit_module(hopper_small_8bit matmul/hopper/small instances.h kernel.h NEEDS wgmma)
wavefit_module(hopper_small_decoding matmul/hopper/small instances.h kernel.h NEEDS wgmma)

wavefit_module(gemm_portable_wide matmul/portable instances/wide.h kernel.h NEEDS wide_tiles)
wavefit_module(gemm_portable_square matmul/portable instances/square.h kernel.h)
wavefit_module(gemm_portable_narrow matmul/portable instances/narrow.h kernel.h)
wavefit_module(gemm_portable_4bit matmul/portable instances/4bit.h kernel.h)
wavefit_module(gemm_scaled matmul/portable instances/scaled.h scaled/kernel.h)
wavefit_module(gemm_scaled_rare matmul/portable instances/scaled_rare.h scaled/kernel.h)
wavefit_module(gemm_scaled_preloads matmul/portable instances/scaled_preloads.h scaled/kernel.h NEEDS preloads)

wavefit_module(gemm4_wgmma matmul/gemm4 instances/wgmma.h wgmma.h NEEDS wgmma)
wavefit_module(gemm4_phased matmul/gemm4 instances/unaligned.h wgmma.h unaligned_helpers.h NEEDS wgmma)
wavefit_module(gemm4_mma matmul/gemm4 instances/mma.h mma.h reduce.h NEEDS nvidia)
wavefit_module(gemm4_simt matmul/gemm4 instances/simt.h simt.h untransposed.h)
wavefit_module(gemm4_simt_tall matmul/gemm4 instances/simt.h simt.h NEEDS nvidia)
wavefit_module(gemm4_merged_wgmma matmul/gemm4 instances/merged.h wgmma.h NEEDS wgmma)
wavefit_module(gemm4_merged_mma matmul/gemm4 instances/merged.h mma.h NEEDS nvidia)
wavefit_module(gemm4_merged_simt matmul/gemm4 instances/merged.h simt.h)

wavefit_module(packed_mma matmul/packed instances.h mma_loop.h NEEDS nvidia)
wavefit_module(packed_simt matmul/packed instances.h simt_loop.h gather.h)

wavefit_module(gemm8 matmul/gemm8 instances.h kernel.h NEEDS nvidia)
wavefit_module(gemm_fp32 matmul/fp32 instances.h kernel.h)
wavefit_module(gemm_helpers matmul/common instances.h decode_panel.h reduce.h repack.h upload.h)

wavefit_module(quantize quantize instances.h quantize4.h nest_scales.h dequantize4.h quantize8.h)
wavefit_module(pack pack instances.h kernel.h)
wavefit_module(norm norm instances.h kernel.h)
wavefit_module(attention attention instances.h simt_loop.h)
wavefit_module(attention_mma attention instances.h mma_loop.h NEEDS nvidia)
wavefit_module(transpose transpose instances.h packed.h gather.h)
wavefit_module(cast transpose instances.h cast.h)
wavefit_module(convert convert instances.h kernels.h)
wavefit_module(read read instances.h kernel.h)
