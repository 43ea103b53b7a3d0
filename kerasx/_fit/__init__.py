"""One running `fit`: its hooks, its clock and the calls of its train function."""
