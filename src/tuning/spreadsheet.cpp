#include "tuning/spreadsheet.h"

#include <algorithm>

namespace wavefit {
namespace {

std::string trimmed(std::string_view text) {
  constexpr std::string_view kNoBreakSpace = "\xC2\xA0";
  std::string cell;
  while (!text.empty()) {
    const bool is_space = text.starts_with(kNoBreakSpace);
    cell += is_space ? ' ' : text.front();
    text.remove_prefix(is_space ? kNoBreakSpace.size() : 1);
  }
  cell.erase(cell.find_last_not_of(" \t\r\n") + 1);
  return cell.erase(0, cell.find_first_not_of(" \t\r\n"));
}

class Splitter {
 public:
  Splitter(std::string_view text, char delimiter) : text_(text), delimiter_(delimiter) {}

  std::vector<SheetRow> rows() {
    std::vector<SheetRow> rows;
    while (!text_.empty()) {
      // A quote in a comment opens nothing.
      if (text_.starts_with('#'))
        text_.remove_prefix(std::min(text_.find_first_of("\r\n"), text_.size()));
      SheetRow row = {line_, {}};
      do {
        row.cells.push_back(trimmed(cell(row)));
      } while (!text_.empty() && take() == delimiter_);
      const bool blank = std::ranges::all_of(row.cells, &std::string::empty);
      if (!blank && !row.cells[0].starts_with('#')) rows.push_back(std::move(row));
    }
    return rows;
  }

 private:
  // Every kind of line end comes as one '\n'.
  char take() {
    const char next = text_.front();
    text_.remove_prefix(text_.starts_with("\r\n") ? 2 : 1);
    if (next != '\r' && next != '\n') return next;
    ++line_;
    return '\n';
  }

  std::string cell(SheetRow& row) {
    while (text_.starts_with(' ')) take();
    std::string cell;
    // A quote that never ends spoils its own row, and not the rest of the file.
    if (text_.starts_with('"') && !take_quoted(cell)) row.closed = false;
    while (!text_.empty() && text_[0] != delimiter_ && text_[0] != '\r' && text_[0] != '\n')
      cell += take();
    return cell;
  }

  bool take_quoted(std::string& cell) {
    size_t end = text_.find('"', 1);
    while (end != std::string_view::npos && text_.substr(end).starts_with("\"\""))
      end = text_.find('"', end + 2);
    if (end == std::string_view::npos) return false;
    const size_t after = text_.size() - end;
    take();
    while (text_.size() > after) {
      cell += take();
      if (cell.back() == '"') take();
    }
    take();
    return true;
  }

  std::string_view text_;
  char delimiter_;
  int line_ = 1;
};

}  // namespace

std::string lowercase(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return lower;
}

std::vector<SheetRow> read_sheet(std::string_view text, std::string_view column) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  for (const char delimiter : {',', ';', '\t'}) {
    std::vector<SheetRow> rows = Splitter(text, delimiter).rows();
    const auto header = std::ranges::find_if(rows, [&](const SheetRow& row) {
      return std::ranges::count(row.cells, column, lowercase) > 0;
    });
    if (header == rows.end()) continue;
    rows.erase(rows.begin(), header);
    return rows;
  }
  return {};
}

}  // namespace wavefit
