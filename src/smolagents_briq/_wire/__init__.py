"""What both ends say to each other. Importing it needs only the standard library of Python 3.10."""
