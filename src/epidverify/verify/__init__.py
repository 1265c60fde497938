"""The stages of a verification, between reading the files and writing the report.

1. `match` gives each plan its deliveries. The rules are in the package `match`; this adds the machine.
2. `measure` converts a delivery's images to dose, and predicts that dose.
3. `delivery` runs the `checks` on the two doses and on the header.
4. `beam` adds the checks of matching and of earlier deliveries, and `plan` those over all beams.
5. `verdict` decides, for each beam and then for the plan.

Every stage takes the same `configuration`.
"""
