"""Draw docs/decode.svg from benchmarks/results/decode.jsonl. Braid's worst pass counts, and its peer's best."""

import json
from pathlib import Path

import matplotlib.pyplot as plt

ROOT = Path(__file__).parents[1]
FLOOR_MS = {"1x32768": 1.5, "4x32768": 3.5, "4x131072": 3.6, "16x32768": 7.3, "64x8192": 10.1}  # See the method.
ENGINES = {"braid": ("Braid", "#1f6feb", max), "vllm": ("vLLM 0.26", "#e08a1e", min)}
WIDTH = 0.27

rows = [json.loads(line) for line in (ROOT / "benchmarks/results/decode.jsonl").read_text().splitlines()]
bars = [("Bandwidth floor (arithmetic)", "#b8b8b8", list(FLOOR_MS.values()))]
for engine, (label, colour, pick) in ENGINES.items():
    own = [row for row in rows if row["engine"].startswith(engine)]
    bars.append((label, colour, [pick(row["step_ms"] for row in own if row["case"] == case) for case in FLOOR_MS]))

plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "braid"})
figure, axes = plt.subplots(figsize=(7.5, 3.4), layout="constrained")
for number, (label, colour, times) in enumerate(bars):
    places = [place + (number - 1) * WIDTH for place in range(len(times))]
    axes.bar_label(axes.bar(places, times, WIDTH, label=label, color=colour), fmt="%.1f", fontsize=8)
names = [f"{case.split('x')[0]} x {int(case.split('x')[1]) // 1024}k" for case in FLOOR_MS]
axes.set(xticks=range(len(names)), xticklabels=names, xlabel="Requests x context", ylabel="ms a step (lower is better)")
axes.spines[["top", "right"]].set_visible(False)
axes.legend(frameon=False)
figure.savefig(ROOT / "docs/decode.svg", metadata={"Date": None, "Creator": None, "Type": None, "Format": None})
