// The CPU back end. Its calls return when their work is done.
#pragma once

#include <string>

namespace wavefit::cpu {

// Such as "CPU with AVX2".
const std::string& name();

int thread_count();

}  // namespace wavefit::cpu
