#include "ir/hash.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <bit>
#include <type_traits>

#include "ir/rules.h"

namespace stoker::ir {
namespace {

/// Spells a structure out as words, with the length before every sequence, so that two structures
/// never have one spelling.
class Speller {
 public:
  template <class... Parts>
  void operator()(const Parts&... parts) {
    (spell(parts), ...);
  }

  Digest digest() const {
    const XXH128_hash_t hash = XXH3_128bits(words_.data(), words_.size_in_bytes());
    return {hash.low64, hash.high64};
  }

 private:
  template <class T>
    requires std::is_integral_v<T> || std::is_enum_v<T>
  void spell(T number) {
    words_.push_back(static_cast<uint64_t>(number));
  }
  template <class Sequence>
    requires requires(const Sequence& items) { items.begin(); }
  void spell(const Sequence& items) {
    spell(items.size());
    if constexpr (sizeof(*items.data()) == 1) {
      const XXH128_hash_t hash = XXH3_128bits(items.data(), items.size());
      (*this)(hash.low64, hash.high64);
    } else {
      for (const auto& item : items) {
        spell(item);
      }
    }
  }
  template <class... Kinds>
  void spell(const std::variant<Kinds...>& variant) {
    spell(variant.index());
    std::visit(*this, variant);
  }
  template <class T>
  void spell(const std::shared_ptr<const T>& shared) {
    spell(*shared);
  }

  void spell(std::monostate /*nothing*/) {}
  void spell(double number) { spell(std::bit_cast<uint64_t>(number)); }
  void spell(const std::complex<double>& number) { (*this)(number.real(), number.imag()); }
  void spell(const Type& type) { (*this)(type.dtype, type.sizes, type.strides, type.device); }
  void spell(const Position& position) { spell(position.index); }
  void spell(const Number& number) { (*this)(number.real, number.integer); }
  void spell(const Bytes& bytes) { spell(*bytes.data); }
  void spell(const Window& window) { (*this)(window.offset, window.strides); }
  void spell(const Reduction& reduction) { (*this)(reduction.combine, reduction.axes); }
  void spell(const Along& along) { (*this)(along.axis, along.combine); }
  void spell(const Message& message) { spell(message.text); }
  void spell(const Argument& argument) { spell(argument.value); }
  void spell(const Argument::Operand& operand) { spell(operand.index); }
  void spell(const Argument::Opaque& opaque) { spell(std::bit_cast<uintptr_t>(opaque.identity)); }
  void spell(const Return& leaf) { (*this)(leaf.kind, leaf.expected); }
  void spell(const CallSpec& spec) {
    (*this)(spec.name, spec.overload, spec.arguments, spec.returns, spec.mutated, spec.results,
            spec.effect, spec.randomness, spec.exact);
  }
  void spell(const Node& node) {
    (*this)(node.op, node.operands, node.attribute);
    if (has_value(node.op)) {
      spell(node.type);
    }
  }
  void spell(const Write& write) { (*this)(write.input, write.value); }
  void spell(const Graph& graph) { (*this)(graph.nodes(), graph.outputs(), graph.writes()); }

  c10::SmallVector<uint64_t, 32> words_;
};

template <class T>
Digest digest_of(const T& structure) {
  Speller speller;
  speller(structure);
  return speller.digest();
}

}  // namespace

Digest digest(const Graph& graph) { return digest_of(graph); }
Digest digest(const CallSpec& call) { return digest_of(call); }

uint64_t hash(const Node& node) { return digest_of(node).low; }

bool equivalent(const Node& a, const Node& b) {
  if (a.op != b.op || a.operands != b.operands || (has_value(a.op) && a.type != b.type)) {
    return false;
  }
  if (a.attribute == b.attribute) {
    return true;
  }
  return (a.op == Op::Call && a.call() == b.call()) ||
         (a.op == Op::Group && digest(*a.get<Subgraph>()) == digest(*b.get<Subgraph>()));
}

}  // namespace stoker::ir
