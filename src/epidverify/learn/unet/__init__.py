"""The default model: a small U-net that corrects the analytic dose."""
