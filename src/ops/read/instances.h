#pragma once

#include "ops/common/instances.h"

// clang-format off
#define WF_KERNELS_read(X) X(read_memory, ReadMemory)
// clang-format on
