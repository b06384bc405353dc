"""Episodes and the datasets that they are read from."""
