"""The pages, and the JSON API through which they make every change."""
