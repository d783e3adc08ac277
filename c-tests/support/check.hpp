// The test harness for C++: check.h, and checks for exceptions and for what must not compile.
#ifndef GPURDMA_TESTS_CHECK_HPP
#define GPURDMA_TESTS_CHECK_HPP

#include <gpurdma.hpp>

#include "check.h"

// The expression throws an Error with GPURDMA_ERROR_<code>, and with `words` in its message.
#define THROWS_WITH(expression, code, words) \
  try { \
    (void)(expression); \
    FAIL("%s did not throw", #expression); \
  } catch (const gpurdma::Error &error) { \
    if (error.status() != GPURDMA_ERROR_##code || !strstr(error.what(), words)) \
      FAIL("%s threw %s (%s)", #expression, error.status_name(), error.what()); \
  }

#define THROWS(expression, code) THROWS_WITH(expression, code, "")

// Defines trait<T>, which says whether the expression compiles for a `value` of that type.
#define COMPILES(trait, expression) \
  constexpr auto trait##_probe = [](auto &value) -> decltype(void(expression)) {}; \
  template <class T> \
  constexpr bool trait = std::is_invocable_v<decltype(trait##_probe), T &>

#endif
