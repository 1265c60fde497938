"""The clinic service, in a folder for each job. docs/service.md describes it.

A file comes in through `intake`, `analysis` makes a version of its plan, and `review` takes the decision.
`exchange` sends it on. `web` shows them, `store` keeps them, and `service` starts it all.
"""
