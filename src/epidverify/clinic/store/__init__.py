"""The data folder: its layout, its database and their backup."""
