"""What a physicist sees of plans and files, and decides on them."""
