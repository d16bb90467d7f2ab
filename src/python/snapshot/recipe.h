#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <stdexcept>
#include <unordered_map>
#include <vector>

#include "python/snapshot/accessor.h"

namespace stoker::python {

/// How to build Python objects again around other tensors: the return value of a recorded call,
/// what it wrote to lasting objects and what it deferred. Objects are filled in directly, as `copy`
/// does, so none of the user's code runs.
class Recipe {
 public:
  using PieceId = int32_t;

  enum class Kind : uint8_t {
    /// `object` itself, which may be null.
    kConstant,
    // The next two are number `index` of their kind among what the caller supplies.
    kTensor,
    kValue,
    /// An instance of the class `object`, with `items` and then `places` put in.
    kInstance,
    /// What calling `object` with `items` returns, with `places` put in.
    kCall,
  };
  struct Piece {
    Kind kind = Kind::kConstant;
    PyObject* object = nullptr;
    int32_t index = 0;
    /// For a dictionary, keys and values in turn.
    std::vector<PieceId> items;
    std::vector<std::pair<Accessor, PieceId>> places;
  };

  /// Builds the pieces of one replay. What was shared in the recording is shared again.
  class Builder {
   public:
    using Supply = c10::function_ref<py::object(Kind, int32_t)>;
    Builder(const Recipe& recipe, Supply supply) : recipe_(recipe), supply_(supply) {}
    py::object build(PieceId id);

   private:
    py::tuple build_items(const Piece& piece);
    void fill(const Piece& piece, const py::object& object);

    const Recipe& recipe_;
    Supply supply_;
    std::vector<py::object> built_;
  };

  /// Thrown for an object that no piece can stand for. The message names its type.
  class Unbuildable : public std::runtime_error {
   public:
    using std::runtime_error::runtime_error;
  };

  /// Adds pieces to a recipe.
  class Writer {
   public:
    /// Says what to do with an object, or leaves it to be taken apart.
    using Leaf = std::function<std::optional<Piece>(PyObject*)>;
    /// The `kValue` in a place of an object, where the object there would not tell.
    using ValueAt = std::function<std::optional<int32_t>(PyObject*, const Accessor&)>;
    Writer(Recipe& recipe, KeepAlive& keep, Leaf leaf, ValueAt value_at = nullptr)
        : recipe_(recipe), keep_(keep), leaf_(std::move(leaf)), value_at_(std::move(value_at)) {}
    PieceId write(PyObject* object);
    bool has_written(PyObject* object) const { return written_.contains(object); }
    /// For `object`, which is in that place of `owner`.
    PieceId write(PyObject* object, PyObject* owner, const Accessor& accessor);

   private:
    Piece take_apart(PyObject* object);
    std::optional<Piece> take_apart_callable(PyObject* object);
    Piece call(PyObject* callable, std::initializer_list<PyObject*> arguments);
    void add_places(Piece& piece, PyObject* object, std::vector<Accessor> places);

    Recipe& recipe_;
    KeepAlive& keep_;
    Leaf leaf_;
    ValueAt value_at_;
    /// Holds what has been written, so that no address comes up twice.
    KeepAlive seen_;
    std::unordered_map<PyObject*, PieceId> written_;
    int depth_ = 0;
  };

  PieceId add_value(int32_t index);
  const Piece& operator[](PieceId id) const { return pieces_[id]; }
  /// Reports each `kTensor` and `kValue` that a piece holds, in order.
  void visit_leaves(PieceId id, c10::function_ref<void(const Piece&)> report) const;

  /// Whether an instance of the class can be made by filling it in.
  static bool can_rebuild(PyTypeObject* type);

  /// The reverse of building: goes through an object that has the shape of a piece, and reports
  /// what stands in the place of each `kTensor`, with its index.
  void match(PieceId id, PyObject* object,
             c10::function_ref<void(int32_t, PyObject*)> report) const;

  /// Covers the structure, the classes and the constants of a piece, whatever else the recipe
  /// holds.
  uint64_t hash(PieceId id) const;

 private:
  std::vector<Piece> pieces_;
};

}  // namespace stoker::python
