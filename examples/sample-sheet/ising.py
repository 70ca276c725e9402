"""Run one sample's Monte Carlo sweeps, going on from its checkpoint if it has one."""
# ruff: noqa: F821 (pwflow binds `t`)

import csv
import json
import math
import random
from pathlib import Path

side, temperature, sweeps = int(t.params.side), float(t.params.temperature), int(t.params.sweeps)
checkpoint = Path(t.checkpoint)
spins, order = json.loads(checkpoint.read_text()) if checkpoint.exists() else ([1] * side**2, [])
print(f"starting at sweep {len(order)}")

for sweep in range(len(order), min(len(order) + 300, sweeps)):
    chance = random.Random(sweep)  # so that the result does not depend on where the work was cut
    for site in range(side**2):
        row, column = divmod(site, side)
        around = [(row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)]
        cost = 2 * spins[site] * sum(spins[y % side * side + x % side] for y, x in around)
        if chance.random() < 1 / (1 + math.exp(cost / temperature)):
            spins[site] = -spins[site]
    order.append(abs(sum(spins)) / side**2)
    if len(order) % 50 == 0:  # written aside and renamed, since a kill must never leave half a checkpoint
        (new := checkpoint.with_suffix(".new")).write_text(json.dumps([spins, order]))
        new.replace(checkpoint)
if len(order) < sweeps:
    raise SystemExit(75)  # "run me again", as a real code does before its time is up

settled = order[sweeps // 2 :]
result = {**t.params, "magnetisation": round(sum(settled) / len(settled), 3)}
with open(t.output, "w", newline="") as out:
    csv.writer(out).writerows([result, result.values()])
