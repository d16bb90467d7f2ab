#pragma once

#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace stoker::runtime {

/// In its scope, this thread's ops go straight to their kernels, whatever modes the caller has
/// entered: no autograd, autocast, version counting, Python mode or recording.
class PlainDispatch {
 public:
  PlainDispatch() : keys_(c10::DispatchKeySet(c10::DispatchKey::BackendSelect), kExcluded) {}

 private:
  static constexpr c10::DispatchKeySet kExcluded =
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView;

  c10::impl::ForceDispatchKeyGuard keys_;
  c10::AutoGradMode no_grad_{false};
};

}  // namespace stoker::runtime
