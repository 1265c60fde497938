"""What is recorded about a learned converter."""

from epidverify.core.criteria import Record


class Epoch(Record):
    """One pass over the training data, or one step of an optimiser that takes all of it at once."""

    stage: str = ""
    learning_rate: float | None = None
    training_loss: float
    validation_loss: float | None = None
    mean_gamma: float | None = None
    pass_rate_percent: float | None = None
