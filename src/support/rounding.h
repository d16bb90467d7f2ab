#pragma once

#include <cstdint>
#include <type_traits>

namespace stoker {

template <class T>
constexpr auto widened(T number) {
  return static_cast<std::conditional_t<std::is_class_v<T>, T, int64_t>>(number);
}

/// For integers and for symbolic sizes.
template <class Count, class Unit>
constexpr auto divide_up(Count count, Unit unit) {
  return (widened(count) + widened(unit) - 1) / widened(unit);
}
template <class Count, class Unit>
constexpr auto round_up(Count count, Unit unit) {
  return divide_up(count, unit) * widened(unit);
}

}  // namespace stoker
