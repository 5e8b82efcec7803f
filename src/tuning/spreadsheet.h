// Reads delimited text as spreadsheets save it: with commas, semicolons or tabs, quoted cells, any
// line ends, and perhaps a byte-order mark or a title.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace wavefit {

struct SheetRow {
  int line;
  std::vector<std::string> cells;  // without the space around them
  bool closed = true;              // it has no quote that never ends
};

// The header, which is the first row that has the cell `column` in any case, and the rows after it
// that are not blank or a # comment. Empty if there is no header.
std::vector<SheetRow> read_sheet(std::string_view text, std::string_view column);

std::string lowercase(std::string_view text);

}  // namespace wavefit
