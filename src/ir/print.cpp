#include <stoker/ir/text.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <limits>
#include <utility>

#include "ir/rules.h"
#include "ir/spelling.h"
#include "support/check.h"

namespace stoker::ir {
namespace {

constexpr std::string_view kHexDigits = "0123456789abcdef";

std::string hexadecimal(unsigned char byte) {
  return {kHexDigits[byte >> 4], kHexDigits[byte & 15]};
}

struct Name {
  Value value;
};

class Printer {
 public:
  explicit Printer(Origins origins) : origins_(origins) {}

  template <class... Parts>
  void operator()(const Parts&... parts) {
    (put(parts), ...);
  }

  std::string take() && { return std::move(text_); }

 private:
  template <class T, class... Format>
  static std::string digits(T number, Format... format) {
    std::array<char, 32> buffer{};
    return {buffer.data(), std::to_chars(buffer.begin(), buffer.end(), number, format...).ptr};
  }

  template <class Items>
  void list(const char* open, const Items& items, const char* separator, const char* close) {
    put(open);
    for (const char* lead = ""; const auto& item : items) {
      (*this)(std::exchange(lead, separator), item);
    }
    put(close);
  }

  void names(std::span<const Value> values) {
    for (const char* lead = " "; const Value value : values) {
      (*this)(std::exchange(lead, ", "), Name{value});
    }
  }

  void put(const char* text) { text_ += text; }
  void put(std::string_view text) { text_ += text; }
  void put(int number) { text_ += digits(number); }
  void put(int64_t number) { text_ += digits(number); }
  void put(Size size) { text_ += size.is_constant() ? digits(size.at({})) : concat(size); }
  void put(Name name) { (*this)("%", digits(name.value)); }
  void put(Combine combine) { put(kCombineNames[static_cast<size_t>(combine)]); }
  void put(const Dims& dims) { list("[", dims, ",", "]"); }
  void put(const Sizes& sizes) { list("[", sizes, ",", "]"); }

  void put(std::byte byte) { text_ += hexadecimal(std::to_integer<unsigned char>(byte)); }

  /// Never looks like an integer, and keeps every bit.
  void real(double number, bool single = false) {
    const auto bits = std::bit_cast<uint64_t>(number);
    if (std::isnan(number)) {
      const bool plain = bits == std::bit_cast<uint64_t>(std::numeric_limits<double>::quiet_NaN());
      put(plain ? "nan" : "nan." + digits(bits, 16));
      return;
    }
    std::string text = single ? digits(static_cast<float>(number)) : digits(number);
    // The parser rounds twice, to double and then to float, which spoils a few short spellings.
    double reread = 0;
    std::from_chars(text.data(), text.data() + text.size(), reread);
    if (single && static_cast<float>(reread) != number) {
      text = digits(number);
    }
    (*this)(text, text.find_first_of(".en") == std::string::npos ? ".0" : "");
  }

  void put(const Type& type) {
    (*this)(name_of(type.dtype), type.sizes);
    if (type.strides != Type::contiguous(type.dtype, type.sizes).strides) {
      list("{", type.strides, ",", "}");
    }
    if (!type.device.is_cpu()) {
      put(" ");
      leaf(type.device);
    }
  }

  void leaf(std::monostate /*nothing*/) { put("none"); }
  void leaf(bool flag) { put(flag ? "true" : "false"); }
  void leaf(int64_t number) { put(number); }
  void leaf(Size size) { put(size); }
  void leaf(double number) { real(number); }
  void leaf(const std::string& text) { put(quote(text)); }
  void leaf(Device device) { (*this)(device.is_cpu() ? "" : "on ", c10::Device(device).str()); }
  void leaf(Argument::Operand operand) {
    (*this)(operand.is_number ? "number $" : "$", operand.index);
  }
  void leaf(const Argument::Opaque& /*opaque*/) { put("opaque"); }
  void leaf(const Argument::List& items) { list("[", items, ", ", "]"); }
  void leaf(std::complex<double> number) {
    put("complex(");
    real(number.real());
    put(", ");
    real(number.imag());
    put(")");
  }
  void put(const Argument& argument) {
    std::visit([this](const auto& value) { this->leaf(value); }, argument.value);
  }

  void put(const Return& leaf) {
    put(kReturnNames[static_cast<size_t>(leaf.kind)]);
    if (leaf.kind == Return::Kind::Expected) {
      (*this)(" ", leaf.expected);
    }
  }

  void put(const CallSpec& spec) {
    (*this)(spec.name, spec.overload.empty() ? "" : ".", spec.overload);
    list("(", spec.arguments, ", ", ")");
    list(" -> (", spec.results, ", ", ")");
    if (!spec.mutated.empty()) {
      list(" mutates [", spec.mutated, ",", "]");
    }
    if (std::ranges::count(spec.returns, Return::Kind::Fresh, &Return::kind) <
        std::ssize(spec.returns)) {
      list(" returns (", spec.returns, ", ", ")");
    }
    if (!spec.defines.empty()) {
      Sizes symbols;
      std::ranges::transform(spec.defines, std::back_inserter(symbols), Size::symbol);
      (*this)(" defines ", symbols);
    }
    if (spec.randomness != Randomness::None) {
      (*this)(" ", kRandomnessNames[static_cast<size_t>(spec.randomness)]);
    }
    (*this)(spec.exact ? " exact " : " ", kEffectNames[static_cast<size_t>(spec.effect)]);
  }

  void constant(DType dtype, Number number) {
    if (is_float(dtype)) {
      real(number.real, dtype != DType::F64);
    } else if (dtype == DType::Bool) {
      leaf(number.integer != 0);
    } else {
      put(number.integer);
    }
  }

  void attribute(const Node& node) {
    switch (node.op) {
      case Op::Constant:
        put(" ");
        return constant(node.type.dtype, node.get<Number>());
      case Op::Extent:
        return (*this)(" ", node.get<Size>());
      case Op::Data:
        return list(" \"", *node.get<Bytes>().data, "", "\"");
      case Op::View:
      case Op::Update:
        if (node.get<Window>().offset != 0) {
          (*this)(" offset ", node.get<Window>().offset);
        }
        if (node.op == Op::Update) {
          (*this)(" strides ", node.get<Window>().strides);
        }
        return;
      case Op::Reduce:
        return (*this)(" ", node.get<Reduction>().combine, " axes ", node.get<Reduction>().axes);
      case Op::Scan:
      case Op::Scatter:
        (*this)(" ", node.get<Along>().combine);
        [[fallthrough]];
      case Op::Gather:
        return (*this)(" axis ", node.get<Along>().axis);
      case Op::Check:
        return (*this)(" ", quote(node.get<Message>().text));
      case Op::Call:
        return (*this)(" ", node.call());
      case Op::Group:
        indent_ += "  ";
        (*this)(" {\n", *node.get<Subgraph>());
        indent_.resize(indent_.size() - 2);
        return (*this)(indent_, "}");
      case Op::Result:
        return (*this)(" ", node.get<Position>().index);
      default:
        return;
    }
  }

  void put(const Origin& origin) {
    (*this)("  @ ", quote(origin.file), ":", origin.line);
    if (!origin.op.empty()) {
      (*this)(" ", quote(origin.op));
    }
    if (!origin.autograd_node.empty()) {
      (*this)(" in ", quote(origin.autograd_node));
    }
  }

  void put(const Graph& graph) {
    for (Value value = 0; value < graph.size(); ++value) {
      const Node& node = graph[value];
      (*this)(indent_, Name{value});
      if (has_value(node.op)) {
        (*this)(": ", node.type);
      }
      (*this)(" = ", info(node.op).name);
      names(node.operands);
      attribute(node);
      if (node.origin && origins_ == Origins::Show) {
        put(*node.origin);
      }
      put("\n");
    }
    for (const auto [input, value] : graph.writes()) {
      (*this)(indent_, "write ", Name{graph.inputs()[input]}, " = ", Name{value}, "\n");
    }
    (*this)(indent_, "return");
    names(graph.outputs());
    put("\n");
  }

  Origins origins_;
  std::string indent_;
  std::string text_;
};

}  // namespace

std::string quote(std::string_view text) {
  std::string result = "\"";
  for (const char c : text) {
    const auto code = static_cast<unsigned char>(c);
    if (code < ' ' || code == 127 || c == '"' || c == '\\') {
      result += '\\' + hexadecimal(code);
    } else {
      result += c;
    }
  }
  return result + '"';
}

std::string to_text(const Graph& graph, Origins origins) {
  Printer print(origins);
  print(graph);
  return std::move(print).take();
}

std::string to_text(const Type& type) {
  Printer print(Origins::Hide);
  print(type);
  return std::move(print).take();
}

}  // namespace stoker::ir
