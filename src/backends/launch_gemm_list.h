// Turns the plan of a list of products into launches.
#pragma once

#include "backends/gpu.h"
#include "plan/gemm_list.h"

namespace wavefit {

// Puts host bytes, a multiple of 8, on the device in stream order. It neither allocates nor waits.
void upload(Gpu& gpu, std::span<const std::byte> bytes, void* to, const Submission& submission);

void launch_gemm_list(Gpu& gpu, const ListLaunch& launch, void* workspace,
                      const Submission& submission);

}  // namespace wavefit
