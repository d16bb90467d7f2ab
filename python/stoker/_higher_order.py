"""Lets torch's higher-order ops run while stoker's dispatch keys are on.

Those ops, which include a custom autograd function under `torch.func`, are dispatched in Python,
where each has its own set of keys to pass over. This relies on torch's private list of them.
"""

import torch

from stoker import _C

for _number in _C.DISPATCH_KEYS:
    _key = torch.DispatchKey(_number)
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_key)
    for _op in torch._ops._higher_order_ops.values():
        _op.fallthrough(_key)
