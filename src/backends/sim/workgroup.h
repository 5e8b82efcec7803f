// Runs a launch's workgroups one after another, with a fiber for each lane.
#pragma once

#include <boost/context/fiber.hpp>
#include <deque>
#include <memory>
#include <span>

#include "backends/gpu.h"
#include "backends/sim/shared_memory.h"
#include "backends/sim/trace.h"

namespace wavefit::sim {

struct Lane {
  struct Copy {
    int address;
    int bytes;
    int group;
  };

  Position position;
  boost::context::fiber fiber;
  Site site;  // of its latest operation
  bool before_pdl_wait = true;
  bool touched_memory = false;
  std::deque<Copy> copies;  // in flight
  int committed_groups = 0;
};

// Lanes that wait for each other. The last to arrive acts for all, on their values.
struct Rendezvous {
  Site site;
  std::vector<Lane*> waiting;
  std::vector<void*> values;
  int expected = 0;
};

struct KernelRun {
  const char* name;
  Extent grid;
  Extent threads;
  int shared_bytes;
  const void* params;
};

class Workgroup {
 public:
  Workgroup(const Arch& target, const KernelRun& run, const Submission& submission,
            Report& counters);

  // Throws with the kernel, workgroup, lane and source line of the first fault.
  void run_all();

  // That of the lane that is running.
  static Workgroup& current();

  // Notes where the running lane is, for a fault's message.
  Lane& at(Site site);
  [[nodiscard]] Lane& lane() const { return *running_; }

  // Waits for all `lanes` of the running lane's warp or wave. The last to arrive gets every lane's
  // value. The rest get nothing, and resume only after it has acted.
  std::span<void* const> rendezvous(int lanes, void* value);
  void barrier(int team, int threads);

  const Arch& arch;
  const Submission& memory;
  Report& report;
  SharedMemory shared;
  Trace trace;
  bool stored = false;

 private:
  void run_one(Extent workgroup);
  void start(Lane& lane, Extent workgroup, int index);
  bool arrive(Rendezvous& point, int expected);
  void check_nobody_waits();

  const KernelRun& run_;
  Registration::Entry entry_;
  std::unique_ptr<char[]> stacks_;
  std::vector<Rendezvous> warps_;
  std::vector<Rendezvous> waves_;
  std::array<Rendezvous, 16> teams_;  // the whole workgroup's is the first
  std::deque<Lane*> ready_;
  Lane* running_ = nullptr;
  boost::context::fiber* scheduler_ = nullptr;
  std::exception_ptr failure_;
  std::vector<Lane> lanes_;  // last, so that unfinished fibers unwind while all else is there
};

}  // namespace wavefit::sim
