// What both GPU back ends need in order to open devices and load kernels on first use.
#pragma once

#include <atomic>
#include <mutex>
#include <variant>
#include <vector>

#include <algorithm>
#include "backends/kernel_table.h"
#include "core/error.h"

namespace wavefit {

// What `Open` gave the first time, or the same StatusError. It takes no lock, which a forked child
// might find held, so threads that race may each call `Open`.
template <auto Open>
const auto& opened_driver() {
  using Outcome = std::variant<decltype(Open()), StatusError>;
  static std::atomic<const Outcome*> known = nullptr;
  const Outcome* outcome = known;
  if (outcome == nullptr) {
    try {
      outcome = new Outcome(Open());
    } catch (const StatusError& error) {
      outcome = new Outcome(error);
    }
    known = outcome;
  }
  if (const auto* error = std::get_if<StatusError>(outcome)) throw *error;
  return std::get<0>(*outcome);
}

// Pointers that are each made once, by whichever thread first asks.
template <class Pointer>
class LazyTable {
 public:
  explicit LazyTable(int size) : slots_(size) {}

  template <class Make>
  Pointer get(int index, const Make& make) {
    std::atomic<Pointer>& slot = slots_[index];
    if (Pointer known = slot.load(std::memory_order_acquire)) return known;
    const std::scoped_lock lock(mutex_);
    if (slot.load() == nullptr) slot.store(make());
    return slot.load();
  }

 private:
  std::vector<std::atomic<Pointer>> slots_;
  std::mutex mutex_;
};

// A device's kernels, each of which is loaded with its module on first use.
template <class Module, class Function>
class LazyKernels {
 public:
  // `load` takes a module's name, and `find` the loaded module.
  template <class Load, class Find>
  Function get(std::string_view name, const Load& load, const Find& find) {
    const int index = find_kernel(name);
    if (index < 0) fail(WAVEFIT_INTERNAL_ERROR, "there is no kernel ", name);
    return functions_.get(index, [&] {
      const std::span<const KernelEntry> table = kernel_table();
      const std::string_view module = table[index].module;
      const auto first = std::ranges::find(table, module, &KernelEntry::module);
      return find(modules_.get(first - table.begin(), [&] { return load(module); }));
    });
  }

 private:
  LazyTable<Module> modules_{static_cast<int>(kernel_table().size())};  // at their first kernels
  LazyTable<Function> functions_{static_cast<int>(kernel_table().size())};
};

// Devices are never closed: other threads may still be launching while the process exits.
template <class Device>
Device& open_once(int index, int count) {
  static auto* const devices = new LazyTable<Device*>(count);
  return *devices->get(index, [index] { return new Device(index); });
}

// Lets a first call load its kernel while some stream is being captured.
template <class Status, class Mode>
class RelaxedCapture {
 public:
  RelaxedCapture(Status (*exchange)(Mode*), Mode relaxed) : exchange_(exchange), mode_(relaxed) {
    exchange_(&mode_);
  }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { exchange_(&mode_); }

 private:
  Status (*exchange_)(Mode*);
  Mode mode_;
};

}  // namespace wavefit
