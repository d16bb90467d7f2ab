"""Samples whose values are not compared, because rounding alone breaks the accuracy rule there.
They must still replay with eager's dtypes, sizes and strides."""

import re

_CANCELLING_SUM = (
    "The weight's gradient is one number, in which three bfloat16 terms cancel. Eager rounds "
    "otherwise for a non-contiguous input than for a contiguous one."
)

# An entry, a pattern for the labels of its samples at seed 0, and the reason.
EXCLUSIONS = [
    ("native_batch_norm", "torch.bfloat16 sample 2 non-contiguous", _CANCELLING_SUM),
    ("_native_batch_norm_legit", "torch.bfloat16 sample 2 non-contiguous", _CANCELLING_SUM),
    ("nn.functional.batch_norm", "torch.bfloat16 sample 2 non-contiguous", _CANCELLING_SUM),
    (
        "nn.functional.normalize",
        "torch.bfloat16 sample 2( non-contiguous)?",
        "The gradient is zero, so all that either side gives is bfloat16's rounding.",
    ),
    (
        "nn.Transformer",
        "torch.float32 sample 45 training=True",
        "Layer norms over four features magnify rounding. One gradient is off by 1e-5 of its "
        "norm, which is five times eager's error.",
    ),
    (
        "nn.LinearCrossEntropyLoss",
        "torch.bfloat16 sample (197|282) training=True",
        "One gradient is off by about a unit of bfloat16, which is up to four times eager's error.",
    ),
    (
        "Muon",
        "torch.float64 {'weight_decay': 0.2}",
        "It orthogonalises in bfloat16 whatever the dtype, so float64's tolerance does not apply.",
    ),
]

# Eager trusts these operands, and reads or leaves stray memory where they do not fit each other.
NOT_RESIZED = {
    "_batch_norm_with_update",
    "_native_batch_norm_legit",
    "_segment_reduce.lengths",
    "_segment_reduce.offsets",
    "lu_unpack",
    "native_batch_norm",
    "nn.CTCLoss",
    "nn.functional.ctc_loss",
    "resize_",
    "resize_as_",
}
# At some sizes that eager accepts, it leaves their results uninitialised. Idioms cover the values.
UNSPECIFIED_WHEN_RESIZED = {
    "nn.MultiMarginLoss",
    "nn.functional.multi_margin_loss",
    "nn.functional.pad.circular",
}


def is_excluded(entry: str, label: str) -> bool:
    return any(entry == name and re.fullmatch(labels, label) for name, labels, _ in EXCLUSIONS)
