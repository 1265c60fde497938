"""The service's machines: adding, naming and commissioning them, and their criteria."""
