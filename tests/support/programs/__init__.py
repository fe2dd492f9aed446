"""Seeded training programs, each of which must end the same whether or not it is stopped on the way.

`grammar.generate` makes a program's source text from a seed, and `judge.judge` launches it. To try many, or see one:

    PYTHONPATH=tests python -m support.programs FIRST COUNT [--torch] [--jobs N]
    PYTHONPATH=tests python -m support.programs --show SEED [--torch]
"""
