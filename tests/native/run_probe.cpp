// Lets the Python tests simulate a probe kernel.
#include "backends/kernel_table.h"
#include "backends/sim/workgroup.h"
#include "core/error.h"
#include "probes.h"

using namespace wavefit;

// `launch` holds the workgroups, threads, shared bytes and argument. Returns a line "name=value"
// for each counter, or the fault.
extern "C" WAVEFIT_API const char* run_probe(const char* target, const char* kernel,
                                             const int* launch, wavefit_buffer in,
                                             wavefit_buffer out) {
  static std::string text;
  const auto range = [](wavefit_buffer buffer) {
    const auto begin = reinterpret_cast<uintptr_t>(buffer.data);
    return Footprint{"", begin, begin + buffer.bytes};
  };
  const Footprint read[] = {range(in)};
  const Footprint written[] = {range(out)};
  const Submission submission = {nullptr, read, written};
  const ProbeParams params = {static_cast<const uint8_t*>(in.data), static_cast<uint8_t*>(out.data),
                              launch[3]};
  const sim::KernelRun run = {kernel, {launch[0]}, {launch[1]}, launch[2], &params};
  sim::Report report;
  try {
    sim::Workgroup(find_arch(target, "target"), run, submission, report).run_all();
    text = concat("idle_lanes=", report.idle_lanes, "\nbank_conflicts=", report.bank_conflicts);
    for (const auto& [name, count] : report.instructions) text += concat("\n", name, "=", count);
  } catch (const StatusError& error) {
    text = error.what();
  }
  return text.c_str();
}

// Null past the last kernel of the table.
extern "C" WAVEFIT_API const char* kernel_name(size_t index) {
  return index < kernel_table().size() ? kernel_table()[index].name.data() : nullptr;
}
