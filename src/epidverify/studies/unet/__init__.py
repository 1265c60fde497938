"""The evaluation of Dal Bosco et al. 2023, repeated on any data set."""
