"""Draw docs/decode.svg from benchmarks/results/decode.jsonl. Braid's worst pass counts, and its peer's best."""

import json
from pathlib import Path

import matplotlib.pyplot as plt

ROOT = Path(__file__).parents[1]
ENGINES = {"braid": ("Braid", "#1f6feb", max), "vllm": ("vLLM 0.36", "#e08a1e", min)}
WIDTH = 0.38

rows = [json.loads(line) for line in (ROOT / "benchmarks/results/decode.jsonl").read_text().splitlines()]
cases = list(dict.fromkeys(row["case"] for row in rows))

plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "braid"})
figure, axes = plt.subplots(figsize=(7.5, 3.4), layout="constrained")
for number, (engine, (label, colour, pick)) in enumerate(ENGINES.items()):
    own = [row for row in rows if row["engine"].startswith(engine)]
    times = [pick(row["step_ms"] for row in own if row["case"] == case) for case in cases]
    places = [place + (number - 0.5) * WIDTH for place in range(len(cases))]
    axes.bar_label(axes.bar(places, times, WIDTH, label=label, color=colour), fmt="%.1f", fontsize=8)
names = [f"{case.split('x')[0]} x {int(case.split('x')[1]) // 1024}k" for case in cases]
axes.set(xticks=range(len(names)), xticklabels=names, xlabel="Requests x context", ylabel="ms a step (lower is better)")
axes.spines[["top", "right"]].set_visible(False)
axes.legend(frameon=False)
figure.savefig(ROOT / "docs/decode.svg", metadata={"Date": None, "Creator": None, "Type": None, "Format": None})
