// What a kernel can ask of the simulator. Each call acts for the lane that is running, and a fault
// ends the launch.
#pragma once

#include <cstdint>
#include <source_location>

#include "arch/matrix_fragments.h"
#include "backends/plan.h"

namespace wavefit::sim {

using Site = std::source_location;

enum class Op : uint8_t {
  kLoadGlobal,
  kStoreGlobal,
  kAtomicMax,
  kLoadShared,
  kStoreShared,
  kLoadMatrices,
  kLoadMatricesTransposed,
  kLoadSharedTransposed,
  kCopyAsync,
  kWaitForCopies,
  kBarrier,
  kShuffle,
  kPermute,
  kDot2Bf16,
  kDot2Fp16,
  kMatrix,
};

struct Position {
  Extent thread;
  Extent threads;
  Extent workgroup;
  Extent grid;
  int index;  // of the thread in its workgroup
};

// Makes a kernel known to the simulator by name.
struct Registration {
  using Entry = void (*)(const void* params);

  Registration(const char* kernel_name, Entry kernel_entry) noexcept;
  static Entry find(const char* name);

  const char* name;
  Entry entry;
  const Registration* next;
};

template <class KernelClass>
void entry_of(const void* params) {
  KernelClass::run(*static_cast<const KernelClass::Params*>(params));
}

const Position& position();
const Arch& arch();
void count(Op op, Site site);
void count_bounds_check();
void pdl_wait();

inline constexpr int kWholeWorkgroup = -1;
inline constexpr int kOwnWarp = -2;
void barrier(int team, int threads, Site site);

void load_global(void* value, const void* address, int bytes, Site site);
void store_global(void* address, const void* value, int bytes, Site site);
void atomic_max(uint32_t* address, uint32_t value, Site site);

void load_shared(void* value, int address, int bytes, Site site);
void store_shared(int address, const void* value, int bytes, Site site);
void load_matrices(uint32_t* words, int address, bool transposed, Site site);
void load_shared_transposed(uint32_t* words, int address, Site site);

// What a load or a copy reads in place of memory that failed its bounds check.
alignas(16) inline constexpr uint8_t kZeros[16] = {};

void copy_async(int address, const void* source, Site site);
void copy_wave_async(int wave_address, const void* source, int bytes, Site site);
void commit_copies();
void wait_for_copies(int pending, Site site);

void shuffle(void* result, const void* value, int bytes, int lane, int lanes, Site site);
int require_uniform(int value, int lanes, Site site);

// One lane's registers.
struct Fragments {
  void* acc;
  const uint32_t* a;
  const uint32_t* b;
};

// One MMA of 16 x 8, over 32 bytes of K.
void mma_sync(MatrixType type, Fragments fragments, Site site);
void multiply_matrices(MatrixInstruction instruction, Fragments fragments, Site site);

}  // namespace wavefit::sim
