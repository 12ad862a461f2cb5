"""What a converted checkpoint and its original are found to differ in."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Difference:
    """`subject` is a weight, or a setting such as `config.sliding_window`. `how` completes a sentence about it."""

    subject: str
    how: str
    fault: bool = True
    """False if it may be meant and the examples show its effect, as with a norm that was folded into a matrix."""

    @classmethod
    def of(cls, subject: str, own: object, wanted: object) -> "Difference":
        return cls(subject, f"is {own!r:.120} and not {wanted!r:.120}")
