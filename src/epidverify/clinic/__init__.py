"""The clinic service: intake, analysis, approval and trends. docs/service.md describes it."""
