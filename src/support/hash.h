#pragma once

// Hashing, by XXH3. Unless an address goes in, the results are the same in every process.

#include <c10/util/SmallVector.h>

#include <bit>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <variant>

namespace stoker {

/// 128 bits, so that equal digests can be taken to mean equal inputs.
struct Digest {
  uint64_t low = 0;
  uint64_t high = 0;

  /// 32 hexadecimal digits.
  std::string text() const;
  auto operator<=>(const Digest&) const = default;
};

/// Hashes numbers, addresses, strings, sequences, optionals and variants. Any other type needs a
/// `hash_append(Hasher&, const T&)` in its namespace. Where each sequence ends counts too, so two
/// different values of the same types never give it the same input.
class Hasher {
 public:
  template <class... Parts>
  void add(const Parts&... parts) {
    (append(parts), ...);
  }

  Digest finish();

 private:
  template <class T>
  void append(const T& part) {
    if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
      words_.push_back(static_cast<uint64_t>(part));
    } else if constexpr (std::is_floating_point_v<T>) {
      words_.push_back(std::bit_cast<uint64_t>(static_cast<double>(part)));
    } else if constexpr (std::is_convertible_v<T, std::string_view>) {
      append_bytes(std::as_bytes(std::span(std::string_view(part))));
    } else if constexpr (std::is_pointer_v<T>) {
      words_.push_back(std::bit_cast<uintptr_t>(part));
    } else if constexpr (std::is_convertible_v<const T&, std::span<const std::byte>>) {
      append_bytes(part);
    } else if constexpr (requires { part.begin(); }) {
      append(part.size());
      for (const auto& item : part) {
        append(item);
      }
    } else if constexpr (requires { part.imag(); }) {
      add(part.real(), part.imag());
    } else if constexpr (!std::is_same_v<T, std::monostate>) {
      hash_append(*this, part);
    }
  }

  template <class T>
  void append(const std::optional<T>& part) {
    append(part.has_value());
    if (part) {
      append(*part);
    }
  }

  template <class... Kinds>
  void append(const std::variant<Kinds...>& part) {
    append(part.index());
    std::visit([this](const auto& held) { this->append(held); }, part);
  }

  void append_bytes(std::span<const std::byte> bytes);
  void flush_words();
  void absorb(std::span<const std::byte> bytes);

  /// Those that `digest_` does not cover yet.
  c10::SmallVector<uint64_t, 32> words_;
  Digest digest_;
};

inline void hash_append(Hasher& hasher, const Digest& digest) {
  hasher.add(digest.low, digest.high);
}

template <class... Parts>
Digest digest_of(const Parts&... parts) {
  Hasher hasher;
  hasher.add(parts...);
  return hasher.finish();
}

template <class... Parts>
uint64_t hash_of(const Parts&... parts) {
  return digest_of(parts...).low;
}

/// For memory, such as a tensor's.
uint64_t hash_bytes(const void* data, size_t size, uint64_t seed = 0);
/// `hash_bytes` of the parts, joined. Exported files hold it, so it must never change.
uint64_t checksum_of(std::span<const std::span<const std::byte>> parts);

}  // namespace stoker
