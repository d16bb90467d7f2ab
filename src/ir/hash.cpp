#include "ir/hash.h"

#include "ir/rules.h"

namespace stoker::ir {

// `Hasher` finds these by their arguments' namespace.
static void hash_append(Hasher& h, const Device& x) { h.add(x.type, x.index); }
void hash_append(Hasher& h, const Type& x) { h.add(x.dtype, x.sizes, x.strides, x.device); }
static void hash_append(Hasher& h, const Position& x) { h.add(x.index); }
static void hash_append(Hasher& h, const Number& x) { h.add(x.real, x.integer); }
static void hash_append(Hasher& h, const Bytes& x) { h.add(*x.data); }
static void hash_append(Hasher& h, const Window& x) { h.add(x.offset, x.strides); }
static void hash_append(Hasher& h, const Reduction& x) { h.add(x.combine, x.axes); }
static void hash_append(Hasher& h, const Along& x) { h.add(x.axis, x.combine); }
static void hash_append(Hasher& h, const Message& x) { h.add(x.text); }
static void hash_append(Hasher& h, const Argument::Operand& x) { h.add(x.index, x.is_number); }
static void hash_append(Hasher& h, const Argument::Opaque& x) { h.add(x.identity); }
static void hash_append(Hasher& h, const Argument& x) { h.add(x.value); }
static void hash_append(Hasher& h, const Return& x) { h.add(x.kind, x.expected); }
static void hash_append(Hasher& h, const Write& x) { h.add(x.input, x.value); }
static void hash_append(Hasher& h, const CallRef& x) { h.add(*x); }
static void hash_append(Hasher& h, const Subgraph& x) { h.add(*x); }
static void hash_append(Hasher& h, const Graph& x) { h.add(x.nodes(), x.outputs(), x.writes()); }

static void hash_append(Hasher& h, const CallSpec& spec) {
  h.add(spec.name, spec.overload, spec.arguments, spec.returns, spec.mutated, spec.results,
        spec.effect, spec.randomness, spec.exact, spec.defines);
}

static void hash_append(Hasher& h, const Node& node) {
  h.add(node.op, node.operands, node.attribute);
  if (has_value(node.op)) {
    h.add(node.type);
  }
}

Digest digest(const Graph& graph) { return digest_of(graph); }

Digest digest(const CallSpec& call) { return digest_of(call); }

uint64_t hash(const Node& node) { return hash_of(node); }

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
