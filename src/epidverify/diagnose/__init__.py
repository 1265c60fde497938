"""The fit of a delivery: what differed from the plan, in the machine's own units.

Read it in this order. `diagnosis.diagnose` runs the whole.

1. `fit_data`: the measured dose on a coarse grid, and the weight of each point.
2. `causes` and `effects`: what can go wrong, and what one unit of each does to the dose.
3. `regression`: the equations that give each size and its sigma.
4. `selection`, `events`, `motion` and `search`: which causes the measurement calls for.
5. `residual` and `account`: which of those explain what was seen, and may be named.
6. `findings` and `wording`: the sentences, and the tolerances.
"""
