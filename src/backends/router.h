#pragma once

#include <stoker/backend.h>

#include <functional>
#include <memory>

namespace stoker::backends {

/// A backend that hands each device's part of a graph to a backend for that device. It calls `make`
/// at once for the CPU, and for any other device when a graph first uses it.
///
/// It compiles graphs with symbols whatever those backends know of them. But it asks for symbols
/// only once it has a backend for a device of the type `home`, and while all of its backends do.
std::unique_ptr<Backend> make_router(std::function<std::unique_ptr<Backend>(ir::Device)> make,
                                     c10::DeviceType home);

}  // namespace stoker::backends
