"""Random numbers that do not depend on the rank count, in the place of the program's."""
