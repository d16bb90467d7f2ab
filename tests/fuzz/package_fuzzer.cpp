// Reads each input as an export file twice: as it is, and with its checksums put right, which no
// mutation would manage and any forger would.

#include <sstream>
#include <stdexcept>

#include "export/package.h"
#include "export/size_range.h"
#include "reseal.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string bytes(reinterpret_cast<const char*>(data), size);
  for (const std::string& file : {bytes, stoker::test::resealed(bytes)}) {
    std::istringstream stream(file);
    try {
      const stoker::exporting::Package package = stoker::exporting::read_package(stream);
      describe(package);
      stoker::exporting::overflow_limits(*package.graph, package.guards, package.hints);
    } catch (const std::invalid_argument&) {
      // The one way in which a file may be refused.
    }
  }
  return 0;
}
