#include "backends/sim/workgroup.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/arithmetic.h"
#include "core/error.h"

namespace wavefit::sim {
namespace {

constexpr size_t kStackBytes = 64 * 1024 + 320;  // the odd part spreads the stacks over the cache

thread_local Workgroup* running_workgroup = nullptr;
const Registration* latest_registration = nullptr;

// Every workgroup's fibers reuse the same stacks.
struct ReusedStack {
  char* bottom;

  [[nodiscard]] boost::context::stack_context allocate() const {
    boost::context::stack_context stack;
    stack.size = kStackBytes;
    stack.sp = bottom + kStackBytes;
    return stack;
  }
  void deallocate(boost::context::stack_context& /*stack*/) const {}
};

}  // namespace

Registration::Registration(const char* kernel_name, Entry kernel_entry) noexcept
    : name(kernel_name), entry(kernel_entry), next(std::exchange(latest_registration, this)) {}

Registration::Entry Registration::find(const char* name) {
  for (const Registration* known = latest_registration; known != nullptr; known = known->next) {
    if (std::strcmp(known->name, name) == 0) return known->entry;
  }
  fail(WAVEFIT_UNAVAILABLE, "the simulator has no kernel ", name);
}

Workgroup::Workgroup(const Arch& target, const KernelRun& run, const Submission& submission,
                     Report& counters)
    : arch(target),
      memory(submission),
      report(counters),
      shared(run.shared_bytes),
      trace(target, static_cast<int>(run.threads.count()), counters),
      run_(run),
      entry_(Registration::find(run.name)),
      stacks_(new char[run.threads.count() * kStackBytes]),
      warps_(ceil_div(run.threads.count(), 32)),
      waves_(ceil_div(run.threads.count(), 64)),
      lanes_(run.threads.count()) {}

Workgroup& Workgroup::current() { return *running_workgroup; }

void Workgroup::run_all() {
  running_workgroup = this;
  for (int64_t i = 0; i < run_.grid.count(); ++i) {
    const Extent workgroup = {static_cast<int>(i % run_.grid.x), static_cast<int>(i / run_.grid.x),
                              0};
    try {
      run_one(workgroup);
    } catch (const Fault& fault) {
      fail(WAVEFIT_DEVICE_ERROR, "simulated ", arch.name, " fault in kernel ", run_.name,
           ", workgroup (", workgroup.x, ", ", workgroup.y, "), lane ", running_->position.index,
           ", at ", describe(running_->site), ": ", fault.what());
    }
  }
  trace.finish();
}

void Workgroup::run_one(Extent workgroup) {
  shared.reset();
  stored = false;
  for (size_t i = 0; i < lanes_.size(); ++i) start(lanes_[i], workgroup, static_cast<int>(i));
  while (!ready_.empty()) {
    running_ = ready_.front();
    ready_.pop_front();
    running_->fiber = std::move(running_->fiber).resume();
    if (failure_) std::rethrow_exception(failure_);
  }
  check_nobody_waits();
  trace.flush();
  ++report.workgroups;
  if (stored) {
    report.idle_lanes += std::ranges::count(lanes_, false, &Lane::touched_memory);
  } else {
    ++report.idle_workgroups;
  }
}

void Workgroup::start(Lane& lane, Extent workgroup, int index) {
  const Extent threads = run_.threads;
  lane.position = {
      {index % threads.x, index / threads.x % threads.y, index / threads.x / threads.y},
      threads,
      workgroup,
      run_.grid,
      index};
  lane.before_pdl_wait = true;
  lane.touched_memory = false;
  lane.copies.clear();
  lane.fiber = {std::allocator_arg, ReusedStack{stacks_.get() + index * kStackBytes},
                [this](boost::context::fiber&& scheduler) {
                  scheduler_ = &scheduler;
                  try {
                    entry_(run_.params);
                  } catch (const std::exception&) {
                    failure_ = std::current_exception();
                  }
                  return std::move(scheduler);
                }};
  ready_.push_back(&lane);
}

Lane& Workgroup::at(Site site) {
  running_->site = site;
  return *running_;
}

// True for the last lane, which still finds the others in `waiting`.
bool Workgroup::arrive(Rendezvous& point, int expected) {
  const Site site = running_->site;
  if (point.waiting.empty()) {
    point.site = site;
    point.expected = expected;
  } else if (point.site.line() != site.line() ||
             std::strcmp(point.site.file_name(), site.file_name()) != 0) {
    throw Fault(concat("divergence: it never reaches ", describe(point.site), ", where lane ",
                       point.waiting[0]->position.index, " waits for it"));
  }
  if (std::ssize(point.waiting) + 1 == expected) {
    ready_.insert(ready_.begin(), point.waiting.begin(), point.waiting.end());
    return true;
  }
  point.waiting.push_back(running_);
  boost::context::fiber* scheduler = scheduler_;  // each fiber has its own handle to it
  *scheduler = std::move(*scheduler).resume();
  scheduler_ = scheduler;
  return false;
}

std::span<void* const> Workgroup::rendezvous(int lanes, void* value) {
  const int index = running_->position.index;
  Rendezvous& point = lanes == 32 ? warps_[index / 32] : waves_[index / 64];
  point.values.resize(lanes);
  point.values[index % lanes] = value;
  if (!arrive(point, lanes)) return {};
  point.waiting.clear();
  return point.values;
}

void Workgroup::barrier(int team, int threads) {
  const int warp = running_->position.index / 32;
  if (team >= std::ssize(teams_) - 1)
    throw Fault(concat("out of bounds: there is no barrier for team ", team));
  Rendezvous& point = team == kOwnWarp ? warps_[warp] : teams_[team + 1];
  if (!arrive(point, threads)) return;
  uint32_t warps = 1U << warp;
  for (const Lane* other : point.waiting) warps |= 1U << other->position.index / 32;
  point.waiting.clear();
  shared.order(warps);
  if (team == kWholeWorkgroup) trace.flush();
}

void Workgroup::check_nobody_waits() {
  for (const std::span<Rendezvous> points :
       {std::span(warps_), std::span(waves_), std::span<Rendezvous>(teams_)}) {
    for (const Rendezvous& point : points) {
      if (point.waiting.empty()) continue;
      running_ = point.waiting[0];
      throw Fault(concat("divergence: ", point.expected - std::ssize(point.waiting), " of the ",
                         point.expected, " lanes that it waits for never reach this line"));
    }
  }
}

}  // namespace wavefit::sim
