"""Models of the outcomes of many studies: the default one, and a user's own."""
