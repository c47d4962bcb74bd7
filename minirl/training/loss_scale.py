"""Loss scaling, which keeps small gradients from vanishing in fp16 (Micikevicius et al. 2018)."""

from dataclasses import dataclass

GROWTH_INTERVAL = 200  # updates without an overflow, after which the scale doubles
LARGEST = 2.0**24


@dataclass
class LossScale:
    """A power of two, so that scaling itself rounds nothing."""

    value: float = 2.0**16
    clean_updates: int = 0

    def lower(self) -> bool:
        """After an overflow. False if the scale is 1 already, and so was not the cause."""
        if self.value <= 1:
            return False
        self.value, self.clean_updates = self.value / 2, 0
        return True

    def count_update(self) -> None:
        self.clean_updates += 1
        if self.clean_updates >= GROWTH_INTERVAL:
            self.value, self.clean_updates = min(2 * self.value, LARGEST), 0
