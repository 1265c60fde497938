"""Training the learned converters. Nothing else imports torch."""
