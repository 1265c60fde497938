"""The Python library: the work of the commands, on objects in memory. Its names are those of `epidverify`."""
