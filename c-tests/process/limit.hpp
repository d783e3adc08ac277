// Resource limits that last for a scope, and the sizes that they are set from.
#ifndef GPURDMA_TESTS_PROCESS_LIMIT_HPP
#define GPURDMA_TESTS_PROCESS_LIMIT_HPP

#include <sys/resource.h>

#include <fstream>
#include <string>

#include "check.hpp"

inline size_t status_bytes(const std::string &field) {
  std::ifstream file("/proc/self/status");
  for (std::string line; getline(file, line);)
    if (!line.rfind(field + ":", 0)) return std::stoul(line.substr(field.size() + 1)) << 10;
  FAIL("there is no %s", field.c_str());
}

class Limit {
 public:
  Limit(decltype(RLIMIT_AS) what, rlim_t bytes) : what_(what) {
    CHECK(!getrlimit(what, &usual_));
    rlimit low{bytes, usual_.rlim_max};
    CHECK(!setrlimit(what, &low));
  }
  ~Limit() { setrlimit(what_, &usual_); }

 private:
  decltype(RLIMIT_AS) what_;
  rlimit usual_;
};

#endif
