#include "tuning/tuning.h"

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>
#include <tuple>
#include <utility>

#include "core/error.h"

namespace wavefit {
namespace {

thread_local Trial* selected_trial = nullptr;

void warn(const std::string& warning) {
  std::fprintf(stderr, "wavefit: warning: %s; the default choice stands\n", warning.c_str());
}

// The table that WAVEFIT_TUNING names. It is read once, so that a workspace query and its call
// agree.
const TuningTable& user_table() {
  static const TuningTable table = [] {
    const char* path = std::getenv("WAVEFIT_TUNING");
    TuningTable read = path == nullptr || *path == '\0' ? TuningTable() : read_table_file(path);
    for (const std::string& warning : read.warnings) warn(warning);
    return read;
  }();
  return table;
}

// The top of the range that M lies in: steps of 8 up to 64, and then four steps to each doubling.
int64_t bucket_of(int64_t m) {
  const auto below = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(m - 1)));
  return round_up(m, max(below / 4, 8));
}

bool is_for(const TuningKey& row, const TuningKey& key) {
  return row.arch == key.arch && row.op == key.op && (row.units == 0 || row.units == key.units) &&
         (row.dtype.empty() || row.dtype == key.dtype);
}

// A row never serves a greater M than its own, which might take another wave of its tiles.
bool serves_shape(const TuningKey& row, const TuningKey& key) {
  if (row.shape.size() != key.shape.size() || key.shape.empty() || row.detail != key.detail)
    return false;
  if (key.op == "transpose") return row.shape == key.shape;
  return row.shape[1] == key.shape[1] && row.shape[2] == key.shape[2] &&
         row.shape[0] >= key.shape[0] && bucket_of(row.shape[0]) == bucket_of(key.shape[0]);
}

// The rows that apply, best first. The user's come before the shipped ones. Then the nearest M
// wins, and then the last row.
template <class Applies>
std::vector<const TuningRow*> find_rows(const TuningKey& key, const Applies& applies) {
  std::vector<const TuningRow*> found;
  for (const TuningTable* table : {&user_table(), &shipped_table()}) {
    const auto first = std::ssize(found);
    for (const TuningRow& row : table->rows) {
      if (applies(row) && is_for(row.key, key)) found.push_back(&row);
    }
    std::sort(found.begin() + first, found.end(), [](const TuningRow* a, const TuningRow* b) {
      return std::tie(a->key.shape, b) < std::tie(b->key.shape, a);
    });
  }
  return found;
}

std::optional<int64_t> setting_of(const OfferedPlan& offer, std::string_view name) {
  const auto found = std::ranges::find(offer.settings, name, &wavefit_parameter::name);
  return found == offer.settings.end() ? std::nullopt : std::optional(found->value);
}

std::vector<Setting> tile_of(const OfferedPlan& offer) {
  std::vector<Setting> tile;
  for (const char* name : {"tile_m", "tile_n", "tile_k"})
    tile.push_back({name, setting_of(offer, name).value_or(0)});
  return tile;
}

std::string no_candidate(const Selection& selection) {
  const std::string settings = text_of(selection.settings);
  return concat("this problem has no candidate '", selection.kernel,
                selection.kernel.empty() || settings.empty() ? "" : " ", settings, "'");
}

void warn_once(const TuningRow& row) {
  static std::mutex mutex;
  static std::set<const TuningRow*> warned;
  const std::scoped_lock lock(mutex);
  if (warned.size() < kMaxWarnings && warned.insert(&row).second)
    warn(concat(row.place, ": ", no_candidate(row.selection)));
}

// The estimates choose the tile, and that tile's row chooses among its candidates.
Decision decide_by_tile(const TuningKey& key, const std::vector<OfferedPlan>& offers) {
  const size_t estimated = cheapest(offers);
  const std::vector<Setting> tile = tile_of(offers[estimated]);
  const auto has_tile = [&](const TuningRow& row) {
    return std::ranges::equal(row.tile, tile, {}, {}, &Setting::value);
  };
  for (const TuningRow* row : find_rows(key, has_tile)) {
    Selection selection = row->selection;
    selection.settings.insert(selection.settings.end(), tile.begin(), tile.end());
    if (const std::optional<size_t> index = select(offers, selection)) return {*index, row};
    // A value that only some problems can take is no mistake, but a name that none has is.
    const auto is_known = [&](const Setting& own) {
      return setting_of(offers[estimated], own.name).has_value();
    };
    if (!std::ranges::all_of(selection.settings, is_known)) warn_once(*row);
  }
  return {estimated, nullptr};
}

Decision decide_for_trial(Trial& trial, const TuningKey& key,
                          const std::vector<OfferedPlan>& offers) {
  const std::optional<size_t> index = trial.selection.is_empty() ? decide_by_tile(key, offers).index
                                                                 : select(offers, trial.selection);
  if (!index) refuse("in a trial, ", no_candidate(trial.selection));
  trial.problems += trial.key == key ? 0 : 1;
  trial.key = key;
  trial.offers = offers;
  trial.taken = *index;
  return {*index, nullptr};
}

}  // namespace

Trial* select_trial(Trial* trial) { return std::exchange(selected_trial, trial); }

uint64_t trial_serial() { return selected_trial == nullptr ? 0 : selected_trial->serial; }

bool may_be_tuned(std::string_view op, const Arch& arch) {
  using Pair = std::pair<std::string_view, std::string_view>;
  static const std::set<Pair> with_rows = [] {
    std::set<Pair> pairs;
    for (const TuningTable* table : {&user_table(), &shipped_table()}) {
      for (const TuningRow& row : table->rows) pairs.emplace(row.key.op, row.key.arch);
    }
    return pairs;
  }();
  return selected_trial != nullptr || with_rows.contains({op, arch.name});
}

bool may_be_tuned(const TuningKey& key) {
  const auto applies = [&](const TuningRow& row) {
    return !row.tile.empty() || serves_shape(row.key, key);
  };
  return selected_trial != nullptr || !find_rows(key, applies).empty();
}

std::optional<size_t> select(const std::vector<OfferedPlan>& offers, const Selection& selection) {
  std::optional<size_t> best;
  for (size_t i = 0; i < offers.size(); ++i) {
    const OfferedPlan& offer = offers[i];
    if (best && offer.microseconds >= offers[*best].microseconds) continue;
    const auto has = [&](const Setting& own) { return setting_of(offer, own.name) == own.value; };
    if ((selection.kernel.empty() || selection.kernel == offer.kernel) &&
        std::ranges::all_of(selection.settings, has))
      best = i;
  }
  return best;
}

size_t cheapest(const std::vector<OfferedPlan>& offers) { return select(offers, {}).value_or(0); }

Decision decide(const TuningKey& key, const std::vector<OfferedPlan>& offers) {
  if (selected_trial != nullptr) return decide_for_trial(*selected_trial, key, offers);
  const auto has_shape = [&](const TuningRow& row) { return serves_shape(row.key, key); };
  for (const TuningRow* row : find_rows(key, has_shape)) {
    if (row->selection.is_empty()) return {decide_by_tile(key, offers).index, row};
    if (const std::optional<size_t> index = select(offers, row->selection)) return {*index, row};
    // A neighbouring M may well lack the candidate, which is no fault of the row.
    if (row->key.shape == key.shape) warn_once(*row);
  }
  return decide_by_tile(key, offers);
}

Explanation outline(const Plan& plan, const Arch& arch, const char* op) {
  Explanation text = {{}, plan.workspace_bytes(), "none", {}, {}};
  if (plan.has(Role::kMain)) {
    text.main = plan.main();
    text.kernel = text.main.kernel;
  } else if (arch.is_gpu()) {
    text.reasons = {"there is nothing to compute"};
  } else {
    text.kernel = concat(op, "_cpu");
    text.reasons = {"the CPU has one kernel for every shape"};
  }
  if (const TuningRow* row = plan.tuned_by) {
    text.reasons = {concat(
        "the tuning row at ", row->place, row->source.empty() ? "" : concat(" (", row->source, ")"),
        row->selection.is_empty() ? " keeps the planner's choice" : " selects this candidate")};
  }
  return text;
}

}  // namespace wavefit
