// Lets a workspace query take operands that have shapes but no data.
#pragma once

#include <forward_list>
#include <span>
#include <vector>

#include "api/boundary.h"

namespace wavefit {

// Gives an operand as it is or, if it has no data, a copy with an aligned address that nothing
// reads. So a query makes the same checks and the same plan as its call.
class Placeholders {
 public:
  const wavefit_tensor* operator()(const wavefit_tensor* tensors, size_t count = 1);
  const wavefit_weight_4bit* operator()(const wavefit_weight_4bit* weight);
  const wavefit_scaled_weight* operator()(const wavefit_scaled_weight* weight);

  [[nodiscard]] bool are_used() const { return are_used_; }

 private:
  void fill(wavefit_tensor& tensor);

  std::forward_list<std::vector<wavefit_tensor>> tensors_;
  wavefit_weight_4bit weight_4bit_{};
  wavefit_scaled_weight scaled_weight_{};
  bool are_used_ = false;
};

// `make_call` takes the Placeholders. With no data, the answer also covers every smaller M.
template <class MakeCall>
wavefit_status query_workspace(size_t* bytes, const MakeCall& make_call) {
  return guarded([&] {
    Placeholders shaped;
    const auto call = make_call(shaped);
    required(bytes, "bytes") = call.workspace_bytes();
    if constexpr (requires { call.workspace_bound(); }) {
      if (shaped.are_used()) *bytes = call.workspace_bound();
    }
  });
}

}  // namespace wavefit
