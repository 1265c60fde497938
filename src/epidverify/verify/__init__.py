"""The stages of a verification, between reading the files and writing the report.

1. `match` gives each plan its deliveries.
2. `measure` converts a delivery's images to dose, and predicts that dose.
3. `delivery` runs the `checks` on the two doses and on the header.
4. `beam` and `plan` gather the checks into a `result`, and `verdict` decides.

Every stage takes the same `configuration`.
"""
