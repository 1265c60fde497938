"""The service's machines: their names, models, criteria and constancy."""
