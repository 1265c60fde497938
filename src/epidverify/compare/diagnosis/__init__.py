"""What the delivery did, in machine units. docs/diagnosis.md gives the method."""
