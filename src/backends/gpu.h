// What the operations need from a device that runs kernels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "arch/tensor_map.h"
#include "backends/plan.h"
#include "core/error.h"
#include "core/footprint.h"

namespace wavefit {

// Batches of rows of bytes, and how many of them one TMA copy moves.
struct TmaShape {
  const void* data;
  int64_t rows;
  int64_t row_bytes;
  int64_t stride_bytes;
  int box_rows;
  int box_row_bytes = kBoxRowBytes;  // or a half or a quarter; longer rows are not swizzled
  int element_bytes = 1;             // what a position in a row counts
  int64_t batches = 1;
  int64_t batch_stride_bytes = 16;
  int box_batches = 1;
  bool reads_ahead = false;  // L2 fetches 256 bytes at a time
  bool swizzled = true;
};

// Where a call's kernels go, and the memory that they may touch, which the simulator holds them to.
struct Submission {
  void* stream;
  std::span<const Footprint> read;
  std::span<const Footprint> written;
};

class Gpu {
 public:
  Gpu() = default;
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  virtual ~Gpu() = default;

  [[nodiscard]] virtual const std::string& name() const = 0;
  [[nodiscard]] virtual const Arch& arch() const = 0;
  virtual void load_kernels() = 0;

  // Waits for `stream`, and copies device memory to the host. While the stream is being captured
  // there is nothing to read yet, and this gives false.
  virtual bool read_back(void* to, const void* from, size_t bytes, void* stream) = 0;

  // Only where arch().has_wgmma.
  virtual TensorMap map_tensor(const TmaShape& /*tensor*/) {
    fail(WAVEFIT_INTERNAL_ERROR, name(), " has no TMA");
  }

  // Every kernel takes one struct, which is copied before this returns.
  template <class Params>
  void launch(const Launch& launch, const Params& params, const Submission& submission) {
    launch_bytes(launch, &params, sizeof(params), submission);
  }

 private:
  virtual void launch_bytes(const Launch& launch, const void* params, size_t bytes,
                            const Submission& submission) = 0;
};

// The launch's grid may be only a slice of the workgroups.
template <class Params, class SetFirst>
void launch_slices(Gpu& gpu, Launch launch, int64_t workgroups, Params params,
                   const Submission& submission, const SetFirst& set_first) {
  for (int64_t first = 0; first < workgroups; first += launch.grid.x) {
    launch.grid.x = static_cast<int>(min(workgroups - first, launch.grid.x));
    set_first(params, first);
    gpu.launch(launch, params, submission);
  }
}

}  // namespace wavefit
