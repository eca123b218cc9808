"""The engine from a script, without Ray."""

import braid

prompts = ["The capital of France is", "def fibonacci(n):"]
with braid.Engine("HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
    completions = engine.generate(prompts, braid.Sampling(temperature=0), max_tokens=16)
for prompt, completion in zip(prompts, completions, strict=True):
    print(repr(prompt), "->", repr(completion.text))
