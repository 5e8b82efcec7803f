// Tuning tables and trials, for a tuner.
#include "tuning/tuning.h"

#include <atomic>
#include <deque>
#include <memory>

#include "api/boundary.h"

using namespace wavefit;

namespace {

// The public struct, with the text that it points into.
class OwnedTable : public wavefit_tuning_table {
 public:
  OwnedTable() : wavefit_tuning_table() {}

  void add(const TuningRow& row, double estimate) {
    const TuningKey& key = row.key;
    const Selection& selection = row.selection;
    rows_.push_back({.arch = kept(key.arch),
                     .units = kept(key.units == 0 ? "" : std::to_string(key.units)),
                     .op = kept(key.op),
                     .dtype = kept(key.dtype),
                     .shape = kept(text_of(key.shape)),
                     .tile = kept(text_of(row.tile)),
                     .detail = kept(key.detail),
                     .kernel = kept(selection.is_empty() ? "default" : selection.kernel),
                     .settings = kept(text_of(selection.settings)),
                     .microseconds = kept(row.microseconds),
                     .default_microseconds = kept(row.default_microseconds),
                     .source = kept(row.source),
                     .place = kept(row.place),
                     .estimate = estimate});
    rows = rows_.data();
    row_count = rows_.size();
  }

  void add_warning(const std::string& warning) {
    warnings_.push_back(kept(warning));
    warnings = warnings_.data();
    warning_count = warnings_.size();
  }

 private:
  const char* kept(const std::string& text) { return texts_.emplace_back(text).c_str(); }

  std::deque<std::string> texts_;
  std::vector<wavefit_tuning_row> rows_;
  std::vector<const char*> warnings_;
};

void add_candidates(OwnedTable& table, const Trial& trial) {
  const auto add = [&](const OfferedPlan& offer) {
    TuningRow row = {};
    row.key = trial.key;
    row.selection.kernel = offer.kernel;
    for (const auto& [name, value] : offer.settings)
      row.selection.settings.push_back({name, value});
    table.add(row, offer.microseconds);
  };
  add(trial.offers[trial.taken]);
  for (size_t i = 0; i < trial.offers.size(); ++i) {
    if (i != trial.taken) add(trial.offers[i]);
  }
}

}  // namespace

struct wavefit_trial : Trial {};

wavefit_status wavefit_tuning_table_read(const char* path, const wavefit_tuning_table** table) {
  return guarded([&] {
    const wavefit_tuning_table*& result = required(table, "table");
    const TuningTable read = path == nullptr ? shipped_table() : read_table_file(path);
    auto made = std::make_unique<OwnedTable>();
    for (const TuningRow& row : read.rows) made->add(row, 0);
    for (const std::string& warning : read.warnings) made->add_warning(warning);
    result = made.release();
  });
}

void wavefit_tuning_table_destroy(const wavefit_tuning_table* table) {
  delete static_cast<const OwnedTable*>(table);
}

wavefit_status wavefit_trial_create(const char* kernel, const char* settings,
                                    wavefit_trial** trial) {
  return guarded([&] {
    static std::atomic<uint64_t> serial = 0;
    wavefit_trial*& result = required(trial, "trial");
    auto made = std::make_unique<wavefit_trial>();
    made->selection =
        parse_selection(kernel == nullptr ? "" : kernel, settings == nullptr ? "" : settings);
    made->serial = ++serial;
    result = made.release();
  });
}

wavefit_trial* wavefit_trial_select(wavefit_trial* trial) {
  return static_cast<wavefit_trial*>(select_trial(trial));
}

wavefit_status wavefit_trial_candidates(const wavefit_trial* trial,
                                        const wavefit_tuning_table** table) {
  return guarded([&] {
    const wavefit_tuning_table*& result = required(table, "table");
    auto made = std::make_unique<OwnedTable>();
    if (required(trial, "trial").problems == 1 && !trial->key.shape.empty())
      add_candidates(*made, *trial);
    result = made.release();
  });
}

void wavefit_trial_destroy(wavefit_trial* trial) {
  if (trial != nullptr && trial->serial == trial_serial()) select_trial(nullptr);
  delete trial;
}
