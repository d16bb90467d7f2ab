"""Draws the results of the step suite, and prints each workload's share of the processor's peak.

make peak; run.py --json step.json; chart.py step.json --peak GFLOPS --chart speed.svg
"""

from __future__ import annotations

import argparse
import json
import math
from html import escape
from pathlib import Path

import torch
import workloads
from run import SUITES
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode, conv_flop_count

ROW, LEFT, WIDTH, TOP = 24, 120, 480, 40


def convolution_backward(gradient, image, weight, *settings, out_shape) -> int:
    """PyTorch's own count of this op overlooks groups."""
    return conv_flop_count(image, weight, gradient) * sum(settings[-1][:2])


def gigaflops(name: str) -> float:
    """In one step's products, attention and convolutions, as their definitions have them."""
    workload = workloads.build(name)
    counts = {torch.ops.aten.convolution_backward: convolution_backward}
    counter = FlopCounterMode(display=False, custom_mapping=counts)
    with sdpa_kernel(SDPBackend.MATH), counter:
        workload.loss(*workload.batch()).backward()
    return counter.get_total_flops() / 1e9


def bars(ratios: dict[str, float]) -> str:
    """On a logarithmic axis that starts at 1."""
    doublings = math.ceil(math.log2(max(2, *ratios.values())))
    bottom = TOP + ROW * len(ratios)

    def x(ratio: float) -> int:
        return round(LEFT + WIDTH * math.log2(max(ratio, 1)) / doublings)

    parts = ['<text x="10" y="22" font-weight="bold">Speed-up over the best PyTorch mode</text>']
    for tick in (2**power for power in range(doublings + 1)):
        parts.append(f'<path d="M{x(tick)} {TOP}V{bottom}" stroke="#ddd"/>')
        parts.append(f'<text x="{x(tick)}" y="{bottom + 16}" text-anchor="middle">{tick}x</text>')
    for row, (name, ratio) in enumerate(ratios.items()):
        y = TOP + ROW * row
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 16}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LEFT}" y="{y + 4}" width="{x(ratio) - LEFT}" height="16" fill="#c2410c"/>',
            f'<text x="{x(ratio) + 6}" y="{y + 16}">{ratio:.1f}x</text>',
        ]
    size = f'width="{LEFT + WIDTH + 60}" height="{bottom + 28}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" '
            'font-size="13">',
            f'<rect {size} fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--peak", type=float, required=True, help="in GFLOP/s")
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    rows = json.loads(args.results.read_text())["results"]
    over_best = SUITES["step"].ratios[0]
    ratios = {name: ratio for name, row in rows.items() if (ratio := over_best.of(row))}
    for name in ratios:
        if name in workloads.LARGE | workloads.FULL_SIZE:
            work = gigaflops(name)
            share = work / (rows[name]["stoker"] / 1e3) / args.peak
            print(f"{name}: {work:.1f} GFLOP a step, {share:.0%} of peak")
    if args.chart:
        args.chart.write_text(bars(ratios))


if __name__ == "__main__":
    main()
