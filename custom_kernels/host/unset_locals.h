// Notes which local variables a kernel reads before it has set them. Part of scheduler.h.
//
// Such a read is often harmless: a copy of a half-filled vector, or a value that simd_broadcast discards.
// So it only makes the variable a suspect, and the scheduler runs again with other contents to see if they matter.
#pragma once

#include <bitset>

namespace msl::detail {

class UnsetLocals {
 public:
  // The translator numbers a kernel's variables from 1.
  using Set = std::bitset<256>;

  struct Variable {
    const char* name;
    int line;
  };

  Set suspects;
  Variable variables[256] = {};

  // From now on the `chosen` variables begin with this in every byte, and the others with zero.
  void begin_with(Set chosen, unsigned char byte) {
    varied = chosen;
    filling = byte;
  }

  // `marks` has a byte for each of the variable's: its number while that byte is unset, and then zero.
  void declare(char* address, unsigned char* marks, size_t bytes, int number, Variable variable) {
    variables[number] = variable;
    memset(address, varied[number] ? filling : 0, bytes);
    memset(marks, number, bytes);
  }

  void access(const char* address, unsigned char* marks, size_t bytes, Access kind) {
    for (size_t i = 0; i < bytes; ++i) {
      if (!marks[i]) continue;
      if (kind == READ && !address[i] && variables[marks[i]].name) suspects.set(marks[i]);
      if (kind != READ) marks[i] = 0;
    }
  }

 private:
  Set varied;
  unsigned char filling = 0;
};

}  // namespace msl::detail
