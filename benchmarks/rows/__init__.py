"""The rows of `peers.py`. Each has `prepare(setup)`, which writes its inputs, and `lines(setup)`."""
