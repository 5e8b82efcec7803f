// Tuning tables, in the format of docs/tuning.md.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>
#include "core/error.h"

namespace wavefit {

// All that a row and a call must agree in. Only tuning_key() makes a call's.
struct TuningKey {
  std::string arch;
  int units = 0;  // compute units; 0 in a row that is for any count
  std::string op;
  std::string dtype;  // empty in a row that is for a tile of any type
  std::vector<int64_t> shape;
  std::string detail;  // words in alphabetical order

  bool operator==(const TuningKey&) const = default;
};

struct Setting {
  std::string name;
  int64_t value;
};

// Which of a planner's candidates will do. What it leaves out may be anything.
struct Selection {
  std::string kernel;
  std::vector<Setting> settings;

  [[nodiscard]] bool is_empty() const { return kernel.empty() && settings.empty(); }
};

struct TuningRow {
  TuningKey key;
  std::vector<int64_t> tile;  // M, N and K, in place of the key's shape and detail
  Selection selection;        // empty where the planner's own choice stands
  std::string source;
  std::string microseconds;  // these two are notes for people
  std::string default_microseconds;
  std::string place;  // its file and line
};

inline constexpr int kMaxWarnings = 20;  // about rows, which a bad file has without end

struct TuningTable {
  std::vector<TuningRow> rows;
  std::vector<std::string> warnings;  // about the rows that were left out, with their places
};

TuningTable read_table_file(const std::string& path);

// The rows of all files in tuning/, as they were when the library was built.
const TuningTable& shipped_table();

// Refuses a kernel that no target has, and settings that are not name=integer.
Selection parse_selection(std::string_view kernel, std::string_view settings);

struct Arch;

// Refuses a row with preloads that no kernel was built with. The scaled planner defines it.
void require_built_preloads(const TuningRow& row, const Arch& arch);

std::string sorted_words(std::vector<std::string> words);
std::string text_of(const std::vector<int64_t>& shape);
std::string text_of(const std::vector<Setting>& settings);

// The words that set a problem apart from the usual one of its operation.
class Detail {
 public:
  template <class... Parts>
  void add_if(bool holds, const Parts&... parts) {
    if (holds) words_.push_back(concat(parts...));
  }

  [[nodiscard]] std::string text() const { return sorted_words(words_); }

 private:
  std::vector<std::string> words_;
};

}  // namespace wavefit
