#include "capture/shape_signature.h"

#include <algorithm>
#include <cctype>
#include <list>
#include <map>

namespace stoker::capture {
namespace {

using ir::Size;
using ir::Sizes;
using Words = std::vector<std::string_view>;

Words separated(std::string_view text, std::string_view separator) {
  Words parts;
  for (size_t end = 0; end != std::string_view::npos;) {
    end = text.find(separator);
    parts.push_back(text.substr(0, end));
    text.remove_prefix(std::min(parts.back().size() + separator.size(), text.size()));
  }
  return parts;
}

Words words_in(std::string_view pattern) {
  Words words = separated(pattern, " ");
  std::erase(words, "");
  return words;
}

/// One alternative of a signature, set against a call. It leaves no guard until all of it fits.
class SignatureMatch {
 public:
  explicit SignatureMatch(ShapeCall& call) : call_(call) {}

  /// Such as "self: ~ m n".
  bool fits(std::string_view argument) {
    const size_t colon = argument.find(':');
    const std::string_view name = words_in(argument.substr(0, colon)).front();
    if (!call_.has(name)) {
      return true;
    }
    const std::vector<Sizes*> tensors = call_.sizes_in(name);
    if (tensors.empty() && !call_.has_integers(name)) {
      return false;
    }
    Sizes& sizes = tensors.empty() ? kept_.emplace_back(call_.list(name)) : *tensors.front();
    const Words words = words_in(argument.substr(colon + 1));
    return !words.empty() && words.front() == "~" ? is_broadcast(sizes, std::span(words).subspan(1))
                                                  : is_matched(sizes, words);
  }

  std::vector<Sizes> results(std::string_view returns) {
    // The second round gives the early arguments what the later ones have settled.
    for (int round = 0; round < 2; ++round) {
      for (const auto& [a, b] : equalities_) {
        call_.unify(*a, *b);
      }
    }
    const Words patterns = separated(returns, ",");
    std::vector<Sizes> all;
    for (size_t i = 0; i < patterns.size() && all.size() < call_.results(); ++i) {
      if (call_.gives(i)) {
        all.push_back(result(patterns[i], call_.real_sizes(all.size())));
      }
    }
    return all;
  }

 private:
  using Axes = std::vector<Size*>;

  /// Empty for a letter that is new.
  std::optional<Axes> axes_of(std::string_view word) {
    if (const auto found = letters_.find(word.front()); found != letters_.end()) {
      return word.size() == 1 ? found->second : constants(found->second.size(), 1);
    }
    return std::isdigit(word.front()) != 0 ? std::optional(constants(1, word.front() - '0'))
                                           : std::nullopt;
  }

  Axes constants(size_t count, Size value) {
    return Axes(count, kept_.emplace_back(Sizes{value}).data());
  }

  /// Empty for the letter that takes what the others leave.
  std::optional<int64_t> length_of(std::string_view word, int64_t rank) {
    if (const std::optional<Axes> known = axes_of(word)) {
      return std::ssize(*known);
    }
    if (word == "L") {
      return call_.axis("dim", rank);
    }
    return std::islower(word.front()) != 0 ? std::optional<int64_t>(1) : std::nullopt;
  }

  bool equate(Size& a, Size& b) {
    equalities_.emplace_back(&a, &b);
    return a.hint() == b.hint();
  }

  bool is_matched(Sizes& sizes, std::span<const std::string_view> words) {
    const int64_t rank = std::ssize(sizes);
    int64_t spare = rank;
    for (const std::string_view word : words) {
      spare -= length_of(word, rank).value_or(0);
    }
    Size* next = sizes.begin();
    for (size_t i = 0; i < words.size() && spare >= 0; ++i) {
      Axes found(length_of(words[i], rank).value_or(spare));
      std::ranges::generate(found, [&] { return next++; });
      const std::optional<Axes> known = axes_of(words[i]);
      if (!known) {
        letters_[words[i].front()] = found;
      } else if (!std::ranges::equal(*known, found,
                                     [&](Size* a, Size* b) { return equate(*a, *b); })) {
        return false;
      }
    }
    return spare >= 0 && next == sizes.end();
  }

  bool is_broadcast(Sizes& sizes, std::span<const std::string_view> words) {
    Axes target;
    for (const std::string_view word : words) {
      std::ranges::copy(axes_of(word).value(), std::back_inserter(target));
    }
    for (size_t back = 1; back <= sizes.size(); ++back) {
      Size& size = sizes[sizes.size() - back];
      if (size != 1 && (back > target.size() || !equate(*target[target.size() - back], size))) {
        return false;
      }
    }
    return true;
  }

  Sizes result(std::string_view pattern, const ir::Dims& real) {
    Sizes sizes;
    for (const std::string_view word : words_in(pattern)) {
      if (word == "?" && sizes.size() < real.size()) {
        sizes.push_back(call_.count(real[sizes.size()]));
      }
      for (const Size* size : axes_of(word).value_or(Axes())) {
        sizes.push_back(*size);
      }
    }
    return sizes;
  }

  ShapeCall& call_;
  /// The sizes that are no tensor's.
  std::list<Sizes> kept_;
  std::map<char, Axes> letters_;
  std::vector<std::pair<Size*, Size*>> equalities_;
};

}  // namespace

Shapes apply_signature(std::string_view signature, ShapeCall& call) {
  for (const std::string_view alternative : separated(signature, "|")) {
    const Words sides = separated(alternative, "->");
    SignatureMatch match(call);
    if (std::ranges::all_of(separated(sides[0], ","), [&](std::string_view argument) {
          return words_in(argument).empty() || match.fits(argument);
        })) {
      return match.results(sides[1]);
    }
  }
  return std::nullopt;
}

}  // namespace stoker::capture
