// What every planner returns.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include "arch/arch.h"
#include "core/arithmetic.h"

namespace wavefit {

struct Extent {
  int x = 1;
  int y = 1;
  int z = 1;

  [[nodiscard]] int64_t count() const { return int64_t{x} * y * z; }
};

inline constexpr int kMaxGridY = 65535;

struct Launch {
  const char* kernel = nullptr;
  Extent grid;
  Extent threads;
  int shared_bytes = 0;
  int cluster = 1;  // neighbours along x that start together and can reach each other's memory
  int cluster_y = 1;
};

// Any address will do for a workspace, because its size includes room to align it to this.
inline constexpr int kWorkspaceAlignment = 16;

// Steps run in this order.
enum class Role : uint8_t { kPrepareA, kPrepareB, kPrepareOut, kMain, kFinish };

struct Step {
  Role role{};
  Launch launch;
  int64_t workspace_offset = 0;

  [[nodiscard]] void* memory(void* workspace) const {
    return static_cast<char*>(workspace) + workspace_offset;
  }
};

struct TuningRow;

// A short list of steps, each with its part of the workspace. Making one allocates nothing. A plan
// for the CPU has no steps.
class Plan {
 public:
  const TuningRow* tuned_by = nullptr;  // which lasts as long as the process

  void add(Role role, const Launch& launch, int64_t workspace_bytes = 0) {
    size_t place = count_++;
    for (; place > 0 && steps_[place - 1].role > role; --place)
      steps_.at(place) = steps_[place - 1];
    steps_.at(place) = {role, launch, reserve(workspace_bytes)};
  }

  // Gives the offset of that many more bytes of the workspace.
  int64_t reserve(int64_t bytes) { return (reserved_ += bytes) - bytes; }

  [[nodiscard]] int64_t workspace_bytes() const {
    return reserved_ == 0 ? 0 : reserved_ + kWorkspaceAlignment;
  }

  [[nodiscard]] std::span<const Step> steps() const { return {steps_.data(), count_}; }
  [[nodiscard]] bool has(Role role) const { return index_of(role) < count_; }
  [[nodiscard]] const Step& step(Role role) const { return steps_.at(index_of(role)); }
  [[nodiscard]] const Launch& main() const { return step(Role::kMain).launch; }
  [[nodiscard]] Launch& main() { return steps_.at(index_of(Role::kMain)).launch; }

 private:
  [[nodiscard]] size_t index_of(Role role) const {
    return std::ranges::find(steps(), role, &Step::role) - steps().begin();
  }

  std::array<Step, 4> steps_;
  size_t count_ = 0;
  int64_t reserved_ = 0;
};

}  // namespace wavefit
