#include "tuning/table.h"

#include <algorithm>
#include <charconv>
#include <fstream>
#include <map>
#include <optional>
#include <span>

#include "arch/arch.h"
#include "backends/kernel_table.h"
#include "core/error.h"
#include "tuning/spreadsheet.h"

namespace wavefit {
namespace {

constexpr int kFormatVersion = 1;
constexpr size_t kMaxFileBytes = size_t{16} << 20;
constexpr size_t kMaxCellBytes = 512;

constexpr const char* kOps[] = {"gemm", "grouped", "scaled", "gemm4", "transpose"};
constexpr const char* kDtypes[] = {"bf16",     "fp16",   "e4m3fn", "e5m2",  "e4m3fnuz",
                                   "e5m2fnuz", "int8",   "bits4",  "bits8", "bits16",
                                   "bits32",   "bits64", "bits128"};

// Those that end in = take a value.
constexpr const char* kDetailWords[] = {
    "nn",     "tn",           "tt",    "batches=",    "groups=",   "ragged=", "4bit",
    "block=", "untransposed", "plain", "preshuffled", "blockwise", "b=",      "fast_accum",
    "perm=",  "strided",      "out=",  "unaligned=",  "streamed",  "merged",  "swiglu"};

std::vector<std::string> split(std::string_view text, std::string_view separators) {
  std::vector<std::string> parts;
  while (!text.empty()) {
    const size_t length = std::min(text.find_first_of(separators), text.size());
    if (length > 0) parts.emplace_back(text.substr(0, length));
    text.remove_prefix(std::min(length + 1, text.size()));
  }
  return parts;
}

std::vector<std::string> words_of(std::string_view text) { return split(text, " \t\n"); }

std::optional<int64_t> whole_number(std::string_view text) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  // A spreadsheet may show a number with a decimal or two.
  const std::string_view rest(end, text.end());
  const bool whole = rest.empty() || rest == ".0" || rest == ",0" || rest == ".00" || rest == ",00";
  return error == std::errc() && whole && value >= 0 ? std::optional(value) : std::nullopt;
}

void require_one_of(const char* name, std::string_view value, std::span<const char* const> known) {
  if (std::ranges::count(known, value) > 0) return;
  std::string list;
  for (const char* word : known) list += concat(list.empty() ? "" : ", ", word);
  refuse(name, " is '", value, "', but must be one of ", list);
}

using Columns = std::map<std::string, size_t>;

Columns columns_of(const SheetRow& header) {
  Columns columns;
  for (size_t i = 0; i < header.cells.size(); ++i) {
    std::string name = lowercase(header.cells[i]);
    std::ranges::replace(name, ' ', '_');
    columns.emplace(name, i);
  }
  return columns;
}

// One row's cells, by their columns' names.
class RowReader {
 public:
  RowReader(const Columns& columns, size_t width, const SheetRow& row)
      : columns_(columns), row_(row) {
    if (!row.closed) refuse("a quote is never closed");
    for (size_t i = width; i < row.cells.size(); ++i) {
      if (!row.cells[i].empty())
        refuse("the row has ", row.cells.size(), " cells, but the header has ", width);
    }
  }

  [[nodiscard]] TuningRow read() const {
    if (count("version").value_or(kFormatVersion) != kFormatVersion)
      refuse("version is ", text("version"), ", but this wavefit reads ", kFormatVersion);
    const Arch& arch = find_arch(word("arch"), "arch");
    TuningRow row = {.key = {.arch = arch.name,
                             .units = count("units").value_or(0),
                             .op = word("op"),
                             .dtype = word("dtype"),
                             .shape = sizes("shape"),
                             .detail = detail()},
                     .tile = sizes("tile"),
                     .selection = parse_selection(word("kernel"), word("settings")),
                     .source = text("source"),
                     .microseconds = text("microseconds"),
                     .default_microseconds = text("default_microseconds"),
                     .place = {}};
    TuningKey& key = row.key;
    require_one_of("op", key.op, kOps);
    if (key.dtype == "fp8") key.dtype = arch.target.has_fnuz ? "e4m3fnuz" : "e4m3fn";
    if (row.tile.empty() || !key.dtype.empty()) require_one_of("dtype", key.dtype, kDtypes);
    if (key.shape.empty() == row.tile.empty())
      refuse("a row needs a shape or a tile, and not both");
    if (key.op != "transpose" && key.shape.size() + row.tile.size() != 3)
      refuse("'", text("shape"), text("tile"), "' must be three sizes, as in MxNxK");
    if (!row.tile.empty() && !key.detail.empty()) refuse("a row for a tile takes no detail");
    if (row.selection.is_empty() && word("kernel") != "default")
      refuse("a row needs a kernel, settings, or 'default' as its kernel");
    require_built_preloads(row, arch);
    return row;
  }

 private:
  [[nodiscard]] std::string text(const char* column) const {
    const auto found = columns_.find(column);
    if (found == columns_.end() || found->second >= row_.cells.size()) return "";
    const std::string& cell = row_.cells[found->second];
    if (cell.size() > kMaxCellBytes)
      refuse(column, " has ", cell.size(), " bytes, but the limit is ", kMaxCellBytes);
    return cell;
  }

  [[nodiscard]] std::string word(const char* column) const { return lowercase(text(column)); }

  [[nodiscard]] std::optional<int> count(const char* column) const {
    constexpr int kMost = 1 << 20;
    if (text(column).empty()) return std::nullopt;
    const std::optional<int64_t> value = whole_number(text(column));
    if (!value || *value > kMost)
      refuse(column, " is '", text(column), "', but must be a whole number up to ", kMost);
    return static_cast<int>(*value);
  }

  [[nodiscard]] std::vector<int64_t> sizes(const char* column) const {
    constexpr int64_t kMost = int64_t{1} << 48;
    std::vector<int64_t> sizes;
    for (const std::string& part : split(word(column), "x ")) {
      sizes.push_back(whole_number(part).value_or(0));
      if (sizes.back() == 0 || sizes.back() > kMost)
        refuse(column, " is '", text(column), "', but must be sizes such as 64x128x256");
    }
    return sizes;
  }

  [[nodiscard]] std::string detail() const {
    std::vector<std::string> words = words_of(word("detail"));
    std::erase_if(words, [](const std::string& word) { return word == "nt" || word == "rowwise"; });
    for (const std::string& word : words)
      require_one_of("a word of detail", word.substr(0, std::min(word.find('='), word.size()) + 1),
                     kDetailWords);
    return sorted_words(words);
  }

  const Columns& columns_;
  const SheetRow& row_;
};

void add_rows(TuningTable& table, std::string_view text, std::string_view file) {
  const std::vector<SheetRow> sheet = read_sheet(text, "arch");
  if (sheet.empty()) {
    table.warnings.push_back(concat(file, ":1: ",
                                    text.find('\0') == std::string_view::npos
                                        ? "there is no header with the column 'arch'"
                                        : "this is not UTF-8 text; save it as CSV"));
    return;
  }
  const Columns columns = columns_of(sheet[0]);
  int broken = 0;
  for (size_t i = 1; i < sheet.size(); ++i) {
    if (sheet[i].cells == sheet[0].cells) continue;  // where two tables were joined
    const auto place = [&] { return concat(file, ":", sheet[i].line); };
    try {
      table.rows.push_back(RowReader(columns, sheet[0].cells.size(), sheet[i]).read());
      table.rows.back().place = place();
    } catch (const StatusError& error) {
      if (++broken <= kMaxWarnings) table.warnings.push_back(concat(place(), ": ", error.what()));
    }
  }
  if (broken > kMaxWarnings)
    table.warnings.push_back(concat(file, ": ", broken - kMaxWarnings, " more rows are broken"));
}

}  // namespace

TuningTable read_table_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text;
  char part[4096];
  while (text.size() <= kMaxFileBytes && file.read(part, sizeof(part)).gcount() > 0)
    text.append(part, file.gcount());
  TuningTable table;
  if (text.size() > kMaxFileBytes) {
    table.warnings.push_back(concat(path, ": the limit for a table is 16 MiB"));
  } else if (!file.eof()) {
    table.warnings.push_back(concat(path, ": this is not a file that can be read"));
  } else {
    add_rows(table, text, path);
  }
  return table;
}

const TuningTable& shipped_table() {
  struct File {
    const char* name;
    const char* text;
  };
  static constexpr File kFiles[] = {
#include "shipped_tables.inc"
  };
  static const TuningTable table = [] {
    TuningTable all;
    for (const File& file : kFiles) add_rows(all, file.text, file.name);
    return all;
  }();
  return table;
}

Selection parse_selection(std::string_view kernel, std::string_view settings) {
  Selection selection = {std::string(kernel == "default" ? "" : kernel), {}};
  if (!selection.kernel.empty() && find_kernel(kernel) < 0)
    refuse("kernel is '", kernel, "', but this build has none of that name");
  for (const std::string& word : words_of(settings)) {
    const size_t equals = std::min(word.find('='), word.size() - 1);
    const std::optional<int64_t> value = whole_number(word.substr(equals + 1));
    if (equals == 0 || !value) refuse("settings has '", word, "', but each must be name=integer");
    selection.settings.push_back({word.substr(0, equals), *value});
  }
  return selection;
}

std::string sorted_words(std::vector<std::string> words) {
  std::ranges::sort(words);
  std::string text;
  for (const std::string& word : words) text += concat(text.empty() ? "" : " ", word);
  return text;
}

std::string text_of(const std::vector<int64_t>& shape) {
  std::string text;
  for (const int64_t size : shape) text += concat(text.empty() ? "" : "x", size);
  return text;
}

std::string text_of(const std::vector<Setting>& settings) {
  std::string text;
  for (const auto& [name, value] : settings)
    text += concat(text.empty() ? "" : " ", name, "=", value);
  return text;
}

}  // namespace wavefit
