#include <array>
#include <cstdio>

#include "api/boundary.h"

namespace wavefit {
namespace {

thread_local std::array<char, 1024> last_error;

}  // namespace

wavefit_status record_failure(wavefit_status status, const char* message) noexcept {
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  return status;
}

}  // namespace wavefit

const char* wavefit_version() { return WF_VERSION; }

const char* wavefit_last_error() { return wavefit::last_error.data(); }

const char* wavefit_status_name(wavefit_status status) {
  switch (status) {
    case WAVEFIT_OK: return "ok";
    case WAVEFIT_INVALID_VALUE: return "invalid value";
    case WAVEFIT_INVALID_TYPE: return "invalid type";
    case WAVEFIT_SHORT_WORKSPACE: return "short workspace";
    case WAVEFIT_UNAVAILABLE: return "unavailable";
    case WAVEFIT_DEVICE_ERROR: return "device error";
    case WAVEFIT_INTERNAL_ERROR: return "internal error";
  }
  return "unknown status";
}
