"""What the solver promises and `validate` checks, where `validate` can read it without torch."""

LARGEST_CORRECTION = 0.5
"""How far a weight may move to make up for earlier layers' errors, as a share of its own norm."""
