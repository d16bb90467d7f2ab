#include "support/hash.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <array>
#include <iomanip>

#include "support/check.h"

namespace stoker {

std::string Digest::text() const {
  return concat(std::hex, std::setfill('0'), std::setw(16), high, std::setw(16), low);
}

Digest Hasher::finish() {
  flush_words();
  return digest_;
}

void Hasher::append_bytes(std::span<const std::byte> bytes) {
  flush_words();
  absorb(bytes);
}

void Hasher::flush_words() {
  if (!words_.empty()) {
    absorb(std::as_bytes(std::span(words_.data(), words_.size())));
    words_.clear();
  }
}

void Hasher::absorb(std::span<const std::byte> bytes) {
  const std::array<XXH128_hash_t, 2> pair{
      {{digest_.low, digest_.high}, XXH3_128bits(bytes.data(), bytes.size())}};
  const XXH128_hash_t next = XXH3_128bits(pair.data(), sizeof pair);
  digest_ = {.low = next.low64, .high = next.high64};
}

uint64_t hash_bytes(const void* data, size_t size, uint64_t seed) {
  return XXH3_64bits_withSeed(data, size, seed);
}

uint64_t checksum_of(std::span<const std::span<const std::byte>> parts) {
  XXH3_state_t state;
  XXH3_INITSTATE(&state);
  XXH3_64bits_reset(&state);
  for (const std::span<const std::byte> part : parts) {
    if (!part.empty()) {
      XXH3_64bits_update(&state, part.data(), part.size());
    }
  }
  return XXH3_64bits_digest(&state);
}

}  // namespace stoker
