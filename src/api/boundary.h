// What every entry point of the C interface does on the way in and out.
#pragma once

#include <algorithm>
#include <cstring>
#include <exception>

#include "core/error.h"

namespace wavefit {

wavefit_status record_failure(wavefit_status status, const char* message) noexcept;

// Lets no exception out.
template <class Body>
wavefit_status guarded(const Body& body) noexcept {
  try {
    body();
    return WAVEFIT_OK;
  } catch (const StatusError& error) {
    return record_failure(error.status(), error.what());
  } catch (const std::exception& error) {
    return record_failure(WAVEFIT_INTERNAL_ERROR, error.what());
  }
}

template <class T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) refuse(name, " is null, but is required");
  return *pointer;
}

// Gives how many bytes of a struct that begins with `struct_size` both sides know.
template <class Struct>
size_t known_bytes(const Struct* given, const char* name) {
  constexpr size_t kMostBytes = 4096;
  const size_t bytes = required(given, name).struct_size;
  if (bytes < sizeof(size_t) || bytes > kMostBytes) {
    refuse(name, ".struct_size is ", bytes, ", but must be its sizeof, which is ", sizeof(Struct));
  }
  return std::min(bytes, sizeof(Struct));
}

// Reads such a struct. Fields that an older caller lacks are zero, and a newer caller's extra ones
// must be.
template <class Struct>
Struct read_sized(const Struct* given, const char* name) {
  Struct value{};
  const size_t known = known_bytes(given, name);
  std::memcpy(&value, given, known);
  const auto* bytes = reinterpret_cast<const char*>(given);
  if (std::any_of(bytes + known, bytes + given->struct_size, [](char byte) { return byte != 0; })) {
    refuse(name, " sets a field that wavefit ", wavefit_version(), " does not know");
  }
  return value;
}

template <class Options>
Options read_options(const Options* given) {
  return given == nullptr ? Options{} : read_sized(given, "options");
}

}  // namespace wavefit
