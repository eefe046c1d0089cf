"""Hands out the numbers of a pool's pages or slots."""


class FreeList:
    """Numbers that were used before go out first, as the others cost no memory yet."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._returned: list[int] = []
        self._untouched = 0  # those from here up were never used

    def __len__(self) -> int:
        return len(self._returned) + self._count - self._untouched

    def take(self) -> int:
        if self._returned:
            return self._returned.pop()
        assert self._untouched < self._count
        self._untouched += 1
        return self._untouched - 1

    def give_back(self, number: int) -> None:
        self._returned.append(number)

    def check_complement(self, in_use: list[int]) -> None:
        """Assert that each number is either free or in this list, once."""
        assert sorted(in_use + self._returned) == list(range(self._untouched))
