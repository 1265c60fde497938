"""The record-and-verify system: fetching a patient's files from it, and sending it decided reports."""
