#include "ops/matmul/common/launch.h"
#include <cstring>

namespace wavefit {

MatrixStack repack(Gpu& gpu, const Step& step, const OperandForm& form, const MatrixStack& operand,
                   int rows, int k, void* workspace, const Submission& submission) {
  const bool mn_major = form.mn_major();
  const int outer = mn_major ? k : rows;
  const int64_t stride = copy_stride(form, rows, k);
  const MatrixStack to = {step.memory(workspace), form.batches > 1 ? outer * stride : 0, stride, 1};
  gpu.launch(step.launch,
             RepackParams{mn_major ? operand.transposed() : operand, to, outer, mn_major ? rows : k,
                          copy_bytes(form, rows, k) / 16, size_of(form.type)},
             submission);
  return mn_major ? to.transposed() : to;
}

void upload(Gpu& gpu, std::span<const std::byte> bytes, void* to, const Submission& submission) {
  UploadParams params = {static_cast<uint64_t*>(to), 0, {}};
  while (!bytes.empty()) {
    const size_t size = min(bytes.size(), sizeof(params.words));
    std::memcpy(params.words, bytes.data(), size);
    params.count = static_cast<int64_t>(size / sizeof(uint64_t));
    gpu.launch({"gemm_upload", {}, {kStridingThreads}}, params, submission);
    params.to += params.count;
    bytes = bytes.subspan(size);
  }
}

}  // namespace wavefit
