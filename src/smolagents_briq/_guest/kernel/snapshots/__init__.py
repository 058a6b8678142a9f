"""Saving the code's variables, and loading them in another kernel. Importing the modules here needs cloudpickle."""
