#pragma once

#include <new>

namespace stoker {

/// A program could not allocate its working memory. Thrown before it has written anything.
class OutOfMemory : public std::bad_alloc {
 public:
  const char* what() const noexcept override {
    return "stoker could not get the working memory for a compiled program. The call has changed "
           "nothing; explain() shows how much it needs.";
  }
};

}  // namespace stoker
