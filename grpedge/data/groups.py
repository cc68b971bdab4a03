"""Groups that grow by joining pairs."""

from collections import defaultdict
from collections.abc import Hashable, Iterable


class Groups:
    """A partition of 0 .. count - 1, which starts with everyone alone."""

    def __init__(self, count: int) -> None:
        self._leaders = list(range(count))

    def leader(self, member: int) -> int:
        leaders = self._leaders
        while leaders[member] != member:
            leaders[member] = leaders[leaders[member]]
            member = leaders[member]
        return member

    def join(self, first: int, second: int) -> None:
        self._leaders[self.leader(first)] = self.leader(second)

    def join_equal(self, keys: Iterable[Hashable | None]) -> None:
        """Join the members that have the same key, other than None."""
        first_with: dict[Hashable, int] = {}
        for member, key in enumerate(keys):
            if key is not None:
                self.join(member, first_with.setdefault(key, member))

    def all(self) -> list[list[int]]:
        members = defaultdict(list)
        for member in range(len(self._leaders)):
            members[self.leader(member)].append(member)
        return list(members.values())
