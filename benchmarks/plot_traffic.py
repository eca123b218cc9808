"""Draw docs/traffic.svg from benchmarks/results/traffic.jsonl, whose rows are reports of `traffic.py --json`."""

import json
from pathlib import Path

import matplotlib.pyplot as plt

from braid.config import TARGET_STEP_MS

ROOT = Path(__file__).parents[1]
LINES = {"user_tok_s_p50": ("Median user", "#1f6feb"), "user_tok_s_p10": ("Slowest tenth", "#e08a1e")}

reports = [json.loads(line) for line in (ROOT / "benchmarks/results/traffic.jsonl").read_text().splitlines()]
defaults = [row for row in reports if not row["skip"] and row["target_step_ms"] == TARGET_STEP_MS]
rows = sorted((row for row in defaults if row["agents"] <= 64), key=lambda row: row["agents"])
throughputs = [row["turns_per_min"] for row in rows]

plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "braid"})
figure, axes = plt.subplots(figsize=(7.5, 3.4), layout="constrained")
for name, (label, colour) in LINES.items():
    axes.plot(throughputs, [row[name] for row in rows], "o-", label=label, color=colour)
for row in rows:
    place = row["turns_per_min"], row["user_tok_s_p50"]
    axes.annotate(f"{row['agents']} agents", place, xytext=(5, 5), textcoords="offset points", fontsize=8)
axes.set(xlabel="Turns a minute (simulated)", ylabel="A user's tokens/s")
axes.set(xlim=(0, 1.12 * max(throughputs)), ylim=(0, 1.12 * rows[0]["user_tok_s_p50"]))
axes.spines[["top", "right"]].set_visible(False)
axes.legend(frameon=False)
figure.savefig(ROOT / "docs/traffic.svg", metadata={"Date": None, "Creator": None, "Type": None, "Format": None})
