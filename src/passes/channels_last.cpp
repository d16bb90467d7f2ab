#include "passes/channels_last.h"

#include <memory>

namespace stoker::passes {
namespace {

ir::Type channels_last(ir::Type type) {
  type.strides[1] = 1;
  ir::Size stride = type.sizes[1];
  for (int64_t axis = type.rank() - 1; axis > 1; --axis) {
    type.strides[axis] = stride;
    stride *= type.sizes[axis];
  }
  type.strides[0] = stride;
  return type;
}

}  // namespace

bool keep_channels_last(ir::Rewriter& rewriter, ir::Value old) {
  const ir::Node& node = rewriter.source()[old];
  const bool backward = node.call().name == "aten::convolution_backward";
  if ((!backward && node.call().name != "aten::convolution") || !node.call().overload.empty()) {
    return false;
  }
  // The images are the first operands, and the first result if that is wanted.
  const size_t images = backward ? 2 : 1;
  const ir::Type& image = rewriter.source().type(node.operands[0]);
  if (!ir::is_float(image.dtype) || image.rank() < 3 || image.numel() == 0) {
    return false;
  }
  ir::Builder& builder = rewriter.builder();
  std::vector<ir::Value> operands;
  for (const ir::Value operand : node.operands) {
    const ir::Type& type = rewriter.source().type(operand);
    operands.push_back(operands.size() < images
                           ? builder.with_type(rewriter(operand), channels_last(type))
                           : rewriter.exact(operand));
  }
  auto spec = std::make_shared<ir::CallSpec>(node.call());
  spec->effect = ir::Effect::None;
  if (spec->returns.front().kind == ir::Return::Kind::Fresh) {
    spec->results.front() = channels_last(spec->results.front());
  }
  rewriter.replace_results(old, builder.call(std::move(spec), operands));
  return true;
}

}  // namespace stoker::passes
