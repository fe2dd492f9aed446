"""The generator's own random choices."""

import random


class Dice(random.Random):
    def chance(self, probability):
        return self.random() < probability

    def some(self, choices, least, most):
        """A few of the choices. A program that dwells on a few features finds more than one that has them all."""
        return self.sample(list(choices), self.randint(least, most))

    def insert(self, statements, statement, first=0):
        statements.insert(self.randint(first, len(statements)), statement)
