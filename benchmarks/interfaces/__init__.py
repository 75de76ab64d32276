"""Every public function, method and command, and exported C, beside what a user would pick instead.

`names` finds what is public. Each name needs a case, which NumPy's namesakes get by themselves, or
a reason in `names.REASONS`. The tables end with any that has neither.
"""

from . import arrays, bridges, commands, exported, files, layouts, names, pictures, tables, weights
from .case import measure

__all__ = ["CASES", "markdown", "measure"]

TOPICS = arrays, layouts, files, pictures, weights, bridges, commands, exported
CASES = [case for topic in TOPICS for case in topic.CASES]


def markdown(results):
    return tables.markdown(results[1], names.forgotten(CASES))
