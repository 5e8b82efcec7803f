// PyTorch's tensors as the library's operands.
#pragma once

#include <memory>
#include <span>

#include "shim.h"
#include "wavefit/wavefit.h"

namespace wavefit::torch {

// Owns a handle, or is absent.
class Tensor {
 public:
  Tensor() = default;
  explicit Tensor(AtenTensorHandle handle);

  // Contiguous, from PyTorch's allocator. It is absent if that fails.
  static Tensor empty(std::span<const int64_t> sizes, int32_t dtype, wavefit_device device);

  explicit operator bool() const { return handle_ != nullptr; }
  AtenTensorHandle release() { return handle_.release(); }

  // Null if it is absent. The library refuses the view of a tensor that it could not address, whose
  // dtype is 0. uint8 is WAVEFIT_BITS8.
  [[nodiscard]] const wavefit_tensor* view() const { return handle_ ? &view_ : nullptr; }
  [[nodiscard]] const wavefit_tensor* operator->() const { return &view_; }

  [[nodiscard]] bool is_contiguous() const;

  // Its bytes, if it is contiguous and on `device`. Else none, which the library refuses.
  [[nodiscard]] wavefit_buffer buffer(wavefit_device device) const;

 private:
  struct Deleter {
    void operator()(AtenTensorHandle handle) const { shim.aoti_torch_delete_tensor_object(handle); }
  };

  std::unique_ptr<AtenTensorOpaque, Deleter> handle_;
  wavefit_tensor view_{};
  int32_t torch_dtype_ = 0;
};

// False if PyTorch cannot tell.
bool find_current_stream(wavefit_device device, void** stream);

}  // namespace wavefit::torch
