"""What watching adds to distilgpt2's own training steps, in time and in peak memory.

Each measurement has a process of its own, since a process's peak memory never falls.
"""

import json
import resource
import subprocess
import sys
import time

SHAPES = [(2, 32), (4, 128), (4, 512)]
STEPS = 2


def measure(is_watched, rows, length):
    import torch
    import transformers

    from maskspec import watch

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    optimizer, passes = torch.optim.AdamW(model.parameters()), []

    def train():
        for _ in range(STEPS):
            tokens = torch.randint(50_000, (rows, length))
            mask = torch.arange(length) < torch.linspace(length // 2, length, rows)[:, None]
            start = time.perf_counter()
            labels = tokens.masked_fill(~mask, -100)
            model(tokens, attention_mask=mask.long(), labels=labels).loss.backward()
            passes.append(time.perf_counter() - start)
            optimizer.step()
            optimizer.zero_grad()

    start = time.perf_counter()
    watch(train, steps=STEPS, evaluation=False) if is_watched else train()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"seconds": time.perf_counter() - start, "pass": min(passes), "peak": peak}


def in_a_process(*arguments):
    command = [sys.executable, __file__, *map(str, arguments)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def cost(rows, length):
    """The seconds of one pass, the passes that watching adds to a step, and its ratio of memory."""
    plain, watched = (in_a_process(is_watched, rows, length) for is_watched in (0, 1))
    added = (watched["seconds"] - plain["seconds"]) / plain["pass"] / STEPS
    return plain["pass"], added, watched["peak"] / plain["peak"]


if __name__ == "__main__":
    print(json.dumps(measure(*map(int, sys.argv[1:]))))
