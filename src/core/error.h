// The one exception inside the library. The C interface turns it into a status and a message.
#pragma once

#include <locale>
#include <sstream>
#include <stdexcept>
#include <string>

#include "wavefit/wavefit.h"

namespace wavefit {

class StatusError : public std::runtime_error {
 public:
  StatusError(wavefit_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  [[nodiscard]] wavefit_status status() const { return status_; }

 private:
  wavefit_status status_;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn, gnu::cold]] void fail(wavefit_status status, const Parts&... parts) {
  throw StatusError(status, concat(parts...));
}

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  fail(WAVEFIT_INVALID_VALUE, parts...);
}

}  // namespace wavefit
