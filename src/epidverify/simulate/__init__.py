"""The virtual linac. It shares no physics with the models that it tests."""
