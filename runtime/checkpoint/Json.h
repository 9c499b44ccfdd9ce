/// \file
/// JSON from a file that may be damaged.
#pragma once

#include <nlohmann/json.hpp>

namespace memopt::checkpoint {

using Json = nlohmann::json;

inline constexpr int kDeepestJson = 8;

/// Thrown by the functions here, for the caller to say which file is at fault.
struct Malformed : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline Json parseJson(const std::string &text, int deepest = kDeepestJson) {
  // Measured first, because nlohmann's parser takes quadratic time when it is given a callback.
  int depth = 0;
  bool quoted = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '"')
      quoted = !quoted;
    else if (quoted)
      at += letter == '\\' ? 1 : 0;
    else if (letter == ']' || letter == '}')
      --depth;
    else if ((letter == '[' || letter == '{') && ++depth > deepest)
      throw Malformed("it is nested too deeply");
  }
  Json value = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!value.is_object())
    throw Malformed("it has no valid JSON object");
  return value;
}

/// A whole number from 0 to `most`. nlohmann's own conversions accept, and wrap, any number.
inline int64_t countIn(const Json &value, int64_t most = int64_t{1} << 60) {
  if (!value.is_number_unsigned() || value.get<uint64_t>() > static_cast<uint64_t>(most))
    throw Malformed("a number is out of range");
  return value.get<int64_t>();
}

} // namespace memopt::checkpoint
